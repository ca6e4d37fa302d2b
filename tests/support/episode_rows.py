"""An `Episodes` message with many rows, for the raw client."""

from rollbook.v1.columns_pb2 import Column
from support import raw_client as raw


def many_episodes(scores, numbers=None):
    """A completed life for each score, in the episode of that number; by default each in its own."""
    message = raw.episodes()
    for _, column in message.ListFields():
        if isinstance(column, Column):
            column.data, column.lengths = column.data * len(scores), column.lengths * len(scores)
    message.rows = len(scores)
    message.total_reward.data = raw.numbers("float64", scores).data
    message.episode.data = raw.numbers("int64", numbers or range(len(scores))).data
    return message
