"""A run's name, group, tags and notes: what its writers gave, and what edits have made of that."""

from collections.abc import Mapping, Sequence

from rollbook.v1 import runs_pb2


def set_labels(run: runs_pb2.Run, edits: Mapping[str, runs_pb2.Edit]) -> None:
    """Fill them in from `run.writers`, and from the run's edits by field."""
    inits = {writer.parent or writer.id for writer in run.writers}
    # Any other edit was left by a deleted run of the same id.
    edits = {field: edit for field, edit in edits.items() if not inits.isdisjoint(edit.inits)}
    names = [edits["name"].name] if "name" in edits else [writer.name for writer in run.writers]
    groups = [edits["group"].group] if "group" in edits else [writer.group for writer in run.writers]
    run.name = next(filter(None, names), run.id)
    if group := next(filter(None, groups), None):
        run.group = group
    edit = edits.get("tags", runs_pb2.Edit())
    run.tags[:] = list(dict.fromkeys([*edit.tags.values, *_given_anew(run.writers, "tags", edit)]))
    edit = edits.get("notes", runs_pb2.Edit())
    run.notes = [edit.notes, *_given_anew(run.writers, "notes", edit)][-1]
    run.edited_at_micros = max((edit.edited_at_micros for edit in edits.values()), default=0)


def _given_anew(writers: Sequence[runs_pb2.Writer], field: str, edit: runs_pb2.Edit) -> list[str]:
    """The tags or the notes that no writer had given before the edit, in order of first mention.

    A restarted script passes its old ones again, and that must not undo the edit.
    """
    inits, given, old = set(edit.inits), dict[str, None](), {""}
    for writer in writers:
        values = writer.tags if field == "tags" else [writer.notes]
        given |= dict.fromkeys(values)
        old.update(values if (writer.parent or writer.id) in inits else ())
    return [value for value in given if value not in old]
