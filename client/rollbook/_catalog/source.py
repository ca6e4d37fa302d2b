"""A folder or a bucket as a `Source`: its runs come from the catalog, and their rows from the files."""

from functools import partial

from rollbook._base.errors import RollbookError
from rollbook._catalog.database import Database, with_database
from rollbook._catalog.refresh import Refresh
from rollbook._catalog.results import add_results
from rollbook._reading.folder import FolderSource
from rollbook._reading.source import Listing, asked_for
from rollbook._store.edits import write_edit
from rollbook._store.store import RunFolder, is_lost_name, name_for, path_name
from rollbook.v1 import runs_pb2
from rollbook.v1.service_pb2 import EditRequest, ListRunsRequest


class StoreSource(FolderSource):
    def runs(self, request: ListRunsRequest) -> Listing:
        projects = self._store.projects(request.project if request.HasField("project") else None)
        if request.ids or request.HasField("run"):
            runs, counts = self._by_id(projects, request), dict[str, int]()
        else:
            runs, counts = with_database(self._store, partial(self._listed, projects, request))
        for run in runs if request.HasField("project") else ():
            if run.damage:
                run.project = request.project
        runs = asked_for(runs, request)
        if request.HasField("scoring"):
            with_database(self._store, lambda database: add_results(self, database, runs, request.scoring))
        return Listing(runs, counts)

    def edit(self, request: EditRequest) -> None:
        try:
            write_edit(self._store, request)
        except RollbookError:
            raise
        except OSError as error:
            raise RollbookError(
                f"cannot write to {self._store.url} ({error}); check its permissions and room"
            ) from None

    def _by_id(self, projects: list[str], request: ListRunsRequest) -> list[runs_pb2.Run]:
        """An id tells where its records lie, so this needs no catalog."""
        ids = {path_name(id): id for id in ([request.run] if request.HasField("run") else request.ids)}
        folders, runs = [RunFolder(project, run) for project in projects for run in ids], []
        for folder, summary in zip(folders, self._store.files.map(self.summary, folders), strict=True):
            if summary is not None:
                runs.append(run := summary.run)
                if is_lost_name(run.id):
                    run.id = run.name = ids[folder.run]
                if not request.HasField("run"):
                    del run.writers[:]
        return runs

    def _listed(self, projects: list[str], request: ListRunsRequest, database: Database) -> Listing:
        journaled = self._unflushed.runs()
        refresh, listing = Refresh(self._store, self, database, journaled), Listing([], {})
        is_narrow = bool(request.names or request.only_running or request.newest)
        for project in projects:
            if not is_narrow:
                listing.runs.extend(refresh.sweep(project))
                continue
            refresh.catch_up(project)
            if request.names:
                for name in set(request.names):
                    listing.runs.extend(refresh.current(partial(database.named, project, name)))
            elif request.only_running:
                own = (folder for folder in journaled if folder.project == project)
                listing.runs.extend(refresh.current(partial(database.unsettled, project), own))
            elif runs := refresh.current(partial(database.newest, project, request.newest)):
                name = next((run.project for run in runs if not is_lost_name(run.project)), name_for(project))
                listing.runs.extend(runs)
                listing.run_counts[name] = database.count(project)
        # "There is no such run" is never said on the catalog's word alone.
        if set(request.names) - {run.name for run in listing.runs} and not all(map(refresh.has_swept, projects)):
            return Listing([run for project in projects for run in refresh.sweep(project)], {})
        return listing
