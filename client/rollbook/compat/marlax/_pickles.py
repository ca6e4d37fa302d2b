"""The `qvals/agent_<i>.pkl` files of MARLAX: the one place where Rollbook reads or writes a pickle.

Reading imports nothing that a file names. Each allowed name stands for a small function of this module, so a file can
build dicts, tuples, text and numbers, and do nothing else.
"""

import pickle
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rollbook._base.errors import RollbookError
from rollbook._log.disk import Disk
from rollbook._protocol import qtable

_FILE_NAME = re.compile(r"agent_(0|[1-9][0-9]*)\.pkl")


def pickle_path(folder: Path, index: int) -> Path:
    return folder / f"agent_{index}.pkl"


def pickle_numbers(folder: Path) -> list[int]:
    """The agents that have a file, in order."""
    return sorted(int(found[1]) for path in folder.glob("*.pkl") if (found := _FILE_NAME.fullmatch(path.name)))


def write_pickles(folder: Path, tables: Iterable[Any]) -> None:
    """Write a file for each table, each whole or not at all. Only the folder's other agents are removed."""
    disk, count = Disk(), 0
    for count, table in enumerate(tables, start=1):
        disk.put(pickle_path(folder, count - 1), pickle.dumps(table, protocol=4))
    for surplus in pickle_numbers(folder):
        if surplus >= count:
            disk.remove(pickle_path(folder, surplus))


def read_pickles(folder: Path) -> list[dict[Any, Any]]:
    """Each agent's table, in agent order.

    Raises:
        RollbookError: A file is missing, is damaged, or holds anything but plain data.
    """
    numbers = pickle_numbers(folder)
    for index, number in enumerate(numbers):
        if index != number:
            raise RollbookError(f"{pickle_path(folder, index)} is missing, though a later agent's is there; restore it")
    return [_read(pickle_path(folder, number)) for number in numbers]


def _read(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            table = _PlainUnpickler(file).load()
        if type(table) is not dict:
            raise ValueError(f"it holds a {type(table).__name__}, not a dict of states")
        table = {state: _data(row) for state, row in table.items()}
        qtable.snapshot(table)  # only numbers pass, so no stand-in reaches an agent
    except _Refused as name:
        raise RollbookError(
            f"{path} asks for {str(name)!r}, which is not plain data, so it was refused and nothing in it ran; "
            "if you trust it, load it yourself and save its table as a dict"
        ) from None
    except Exception as error:  # a damaged pickle may raise anything
        raise RollbookError(f"{path} cannot be read as a Q-table ({error}); restore it from a copy") from None
    return table


def _data(row: Any) -> Any:
    for value in row.values() if type(row) is dict else [row]:
        if type(value) is _Name:
            raise _Refused(value.name)
    return row.array if type(row) is _Array else row


class _Refused(Exception):
    pass


class _StandIn:
    """Cannot be hashed, so cannot be part of a state; and has no attributes that a file could set."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __setstate__(self, state: Any) -> None:
        pass


class _Name(_StandIn):
    """A name that a file has asked for. Without `build`, it may be mentioned, as a default is, but not called."""

    __slots__ = ("_build", "name")

    def __init__(self, name: str, build: Callable[..., Any] | None) -> None:
        self.name, self._build = name, build

    def __hash__(self) -> int:  # type: ignore[override]
        raise _Refused(self.name)

    def __call__(self, *arguments: Any) -> Any:
        if self._build is None:
            raise _Refused(self.name)
        return self._build(*arguments)


class _Dtype(_StandIn):
    __slots__ = ("dtype",)

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufU][0-9]{1,4}", code):
            raise _Refused(f"numpy.dtype({code})")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(_StandIn):
    __slots__ = ("array",)

    def __init__(self, *_: Any) -> None:
        self.array: Any = None

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _array(data, dtype, shape, "F" if is_fortran else "C")


def _array(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).copy()


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    if dtype.dtype.kind == "U":
        return str(np.frombuffer(data, dtype.dtype)[0]) if data else ""
    return np.frombuffer(data, dtype.dtype)[0]


_ALLOWED: dict[str, Callable[..., Any] | None] = {
    # The agent that takes the table has a default of its own, so the file's is dropped, and is never called.
    "collections.defaultdict": lambda default=None: {},
    "functools.partial": lambda function: _Name("functools.partial", None),
    **dict.fromkeys(["builtins.int", "builtins.float", "builtins.dict", "builtins.list", "numpy.ndarray"]),
    "collections.OrderedDict": dict,
    "builtins.frozenset": frozenset,
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),  # bytes, in protocols 0 to 2
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.numeric._frombuffer": _array,
}
_OLD_NAMES = {"__builtin__.long": "builtins.int", "__builtin__.": "builtins.", "numpy.core.": "numpy._core."}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> _Name:
        asked = known = f"{module}.{name}"
        for old, new in _OLD_NAMES.items():
            known = new + known.removeprefix(old) if known.startswith(old) else known
        if known not in _ALLOWED:
            raise _Refused(asked)
        return _Name(asked, _ALLOWED[known])
