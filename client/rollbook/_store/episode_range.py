"""The range of episodes in a part, which its writer's record repeats from the footer."""

import pyarrow as pa
import pyarrow.parquet as pq


def episode_range(file: pa.NativeFile) -> dict[str, int]:
    """`min_episode` and `max_episode` of a `Part`, or neither if the footer does not tell."""
    footer = pq.read_metadata(file)
    at = next((at for at in range(footer.num_columns) if footer.schema.column(at).path == "episode"), None)
    groups = [] if at is None else [footer.row_group(n).column(at).statistics for n in range(footer.num_row_groups)]
    if not groups or not all(group is not None and group.has_min_max for group in groups):
        return {}
    return {"min_episode": min(group.min for group in groups), "max_episode": max(group.max for group in groups)}
