"""Futures for threads of our own. An executor takes no work once the interpreter exits, which is when runs finish."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def fulfil(future: Future[_Result], work: Callable[[], _Result]) -> None:
    """Give `future` what `work` returns or raises."""
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
