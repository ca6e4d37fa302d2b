"""Turns the arguments of `StoredRun.update` into an edit, and hands that to the store."""

import enum
from typing import Any, Protocol, runtime_checkable

from rollbook._base.arguments import check_text
from rollbook._base.errors import RollbookError
from rollbook._base.labels import check_notes, check_tags
from rollbook._reading.source import Source
from rollbook.v1 import runs_pb2, service_pb2


class Unchanged(enum.Enum):
    """The default of an argument for which None is a value."""

    UNCHANGED = enum.auto()

    def __repr__(self) -> str:
        return "unchanged"


UNCHANGED = Unchanged.UNCHANGED


@runtime_checkable
class Editable(Protocol):
    """The sources that `rollbook.open` gives. Those that a server makes for its dashboard only read."""

    def edit(self, request: service_pb2.EditRequest) -> None: ...


def edit_run(source: Source, run: runs_pb2.Run, name: Any, group: Any, tags: Any, notes: Any) -> None:
    """All four are checked before any is changed."""
    edit = runs_pb2.Edit(
        name=None if name is UNCHANGED else check_text(name, "name"),
        group=None if group is UNCHANGED else "" if group is None else check_text(group, "group"),
        tags=None if tags is UNCHANGED else runs_pb2.Tags(values=check_tags(tags)),
        notes=None if notes is UNCHANGED else check_notes(notes),
    )
    if not isinstance(source, Editable):
        raise RollbookError("this run was opened only for reading; find it with rollbook.open to edit it")
    if edit.ListFields():
        source.edit(service_pb2.EditRequest(run=service_pb2.RunKey(project=run.project, id=run.id), edit=edit))
