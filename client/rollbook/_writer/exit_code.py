"""Works out how the program ends, which Python does not tell its exit handlers.

An uncaught exception stays in `sys.last_value`. A `SystemExit` leaves no trace, so its code is known only if it came
from Rollbook's stand-in for `sys.exit`. Any other shows only in that the program's outermost frame did not return.
"""

import dis
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rollbook._base import main_thread
from rollbook.v1 import runs_pb2

_program: FrameType | None = None  # the outermost frame, or in a worker process the one that calls its target
# If a call of the stand-in ended the program: the end that its code stands for, and whether Ctrl-C led to it.
_exit: "tuple[runs_pb2.End, bool] | None" = None


def note_program() -> None:
    """Find the program's frame, which is gone from the stack by the time that it is needed."""
    global _program
    for frame in _outwards(main_thread.frame()):
        _program = frame
        if _runs_worker(frame):
            break


def note_exit_call(error: SystemExit, caller: FrameType) -> None:
    """Follow the exception of a call of `sys.exit`, to learn whether it ends the program."""
    vars(error)["_rollbook_witness"] = _Witness(error, caller)


def end_after(error: BaseException | None) -> "runs_pb2.End":
    is_clean = error is None or isinstance(error, GeneratorExit)
    if isinstance(error, SystemExit):  # with any code that is no int, even "" or 0.0, the process exits with 1
        is_clean = error.code is None or (isinstance(error.code, int) and error.code == 0)
    return runs_pb2.END_FINISHED if is_clean else runs_pb2.END_FAILED


def is_over() -> bool:
    """Whether the program has ended, so that only destructors, other threads and exit handlers still run."""
    if getattr(threading, "_SHUTTING_DOWN", False):
        return True
    *_, outermost = _outwards(sys._getframe())
    return main_thread.is_current() and outermost.f_code.co_name == "__del__"


def program_end() -> "runs_pb2.End":
    """How the program has ended. Only meaningful once it has."""
    if _program is not None and _runs_worker(_program):
        if (code := _program.f_locals.get("exitcode")) is not None:
            return end_after(SystemExit(code))
        return end_after(sys.exc_info()[1])  # older Pythons run a worker's exit handlers in a `finally` block
    if _exit is not None:
        return _exit[0]
    if uncaught() is not None:
        return runs_pb2.END_FAILED
    if _is_interactive() or _program is None or _instruction(_program)[0].startswith("RETURN_"):
        return runs_pb2.END_FINISHED
    return runs_pb2.END_EXITED


def uncaught() -> BaseException | None:
    """The exception that ended the program. Prompts and test runners also set `sys.last_value`, and do not count."""
    traceback = getattr(sys, "last_traceback", None)
    if _is_interactive() or traceback is None or traceback.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)


def follows_ctrl_c(earlier: BaseException | None = None) -> bool:
    """Whether Ctrl-C led to the exception being handled, unless that is `earlier`, or to the program's end."""
    error = sys.exc_info()[1]
    if error is not earlier and _has_interrupt(error):
        return True
    return _has_interrupt(uncaught()) or (_exit is not None and _exit[1])


class _Witness:
    """Is attached to a `SystemExit`. If nothing catches that, Python frees both while no code of the program runs."""

    def __init__(self, error: SystemExit, caller: FrameType) -> None:
        self._exit = end_after(error), _has_interrupt(error)
        self._calls = [(frame, frame.f_lasti) for frame in _outwards(caller)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __del__(self) -> None:
        global _exit
        # An exit that was caught is also freed then, if the handler raised another.
        if sys._getframe().f_back is None and all(_passed_on(frame, call) for frame, call in self._calls):
            _exit = self._exit


def _passed_on(frame: FrameType, call: int) -> bool:
    """Whether `frame` was left by the exception that came from its instruction at the offset `call`."""
    name, argument = _instruction(frame)
    return frame.f_lasti == call or name == "RERAISE" or (name, argument) == ("RAISE_VARARGS", 0)


def _has_interrupt(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, KeyboardInterrupt):
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, KeyboardInterrupt)


def _instruction(frame: FrameType) -> tuple[str, int]:
    """The name and the argument of the last instruction that `frame` ran."""
    code = frame.f_code.co_code
    return dis.opname[code[frame.f_lasti]], code[frame.f_lasti + 1]


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _runs_worker(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_bootstrap" and frame.f_globals.get("__name__") == "multiprocessing.process"


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")
