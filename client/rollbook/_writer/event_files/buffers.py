"""Has this process's summary writers put in their files what they hold, which is up to two minutes of values.

Nothing is patched, and no library is imported. The writers of PyTorch and tensorboardX are found by their threads,
which outlive a writer that was freed without being closed. Their own `flush` would not do either: that of PyTorch takes
a lock which the code that a signal interrupts may hold, and that of tensorboardX leaves its queue as it is.
"""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from rollbook._base.polling import poll

_QUEUE_SECONDS = 2.0  # another thread may go on writing, so that the queue never empties


def flush_writers() -> bool:
    """Whether all of them were flushed."""
    is_done = True
    for flush in _flushes():
        try:
            is_done &= flush() is not False
        except Exception:  # another release of the library may be built differently
            is_done = False
    return is_done


def _flushes() -> Iterator[Callable[[], object]]:
    for thread in threading.enumerate():
        kind = type(thread).__module__.partition(".")[0], type(thread).__name__
        if kind == ("tensorboard", "_AsyncWriterThread"):
            yield partial(_flush_thread, thread, _has_no_tasks)
        elif kind == ("tensorboardX", "_EventLoggerThread"):
            yield partial(_flush_thread, thread, _waits_for_event)
    summaries = sys.modules.get("tensorflow.python.ops.summary_ops_v2")
    if (base := getattr(summaries, "ResourceSummaryWriter", None)) is not None:
        kinds = (base, *base.__subclasses__())
        yield from (one.flush for one in gc.get_referrers(*kinds) if type(one) in kinds)


def _flush_thread(thread: Any, is_idle: Callable[[Any], bool]) -> bool:
    has_caught_up = poll(lambda: not thread.is_alive() or is_idle(thread), _QUEUE_SECONDS)
    if thread.is_alive():  # otherwise its writer has been closed meanwhile
        thread._record_writer.flush()
    return has_caught_up


def _has_no_tasks(thread: Any) -> bool:
    return not thread._queue.unfinished_tasks


def _waits_for_event(thread: Any) -> bool:
    """Its queue does not tell when an event has been written, but its stack does."""
    try:
        is_empty = not thread._queue.qsize()
    except NotImplementedError:  # on macOS
        is_empty = not thread._queue._buffer and thread._queue.empty()
    frame = sys._current_frames().get(thread.ident)
    return (
        is_empty and frame is not None and any(one.f_code.co_name == "poll" for one, _ in traceback.walk_stack(frame))
    )
