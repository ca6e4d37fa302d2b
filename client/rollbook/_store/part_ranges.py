"""The range of episodes or of files in a part, which its writer's record repeats from the footer."""

import pyarrow as pa
import pyarrow.parquet as pq

from rollbook.v1 import runs_pb2

_COLUMNS = ("episode", "file")
Ranges = dict[str, tuple[int, int]]  # by column, its least and its greatest value


def footer_ranges(file: pa.NativeFile) -> Ranges:
    footer, found = pq.read_metadata(file), {}
    for at in range(footer.num_columns):
        if (name := footer.schema.column(at).path) in _COLUMNS:
            groups = [footer.row_group(number).column(at).statistics for number in range(footer.num_row_groups)]
            if groups and all(group is not None and group.has_min_max for group in groups):
                found[name] = min(group.min for group in groups), max(group.max for group in groups)
    return found


def listed_ranges(part: runs_pb2.Part) -> Ranges:
    if part.HasField("min_episode"):
        return {"episode": (part.min_episode, part.max_episode)}
    return {"file": (part.min_file, part.max_file)} if part.HasField("min_file") else {}


def list_ranges(part: runs_pb2.Part, ranges: Ranges) -> None:
    for name, (least, most) in ranges.items():
        setattr(part, f"min_{name}", least)
        setattr(part, f"max_{name}", most)
