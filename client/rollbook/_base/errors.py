"""The exception and the warning that Rollbook shows its users."""

import logging
import warnings


class RollbookError(Exception):
    """Something could not be recorded or read. The message names the cause and the remedy."""

    __module__ = "rollbook"


class RollbookWarning(UserWarning):
    """Recording or reading went on, but not all is as it should be."""

    __module__ = "rollbook"


class NotFound(RollbookError, LookupError):
    """No run, episode, agent or Q-table answers to what was asked for, or several do."""


class Damaged(RollbookError):
    """A file of a store is gone, or does not hold what was written to it."""


class Forbidden(RollbookError):
    """A token's role, projects or name do not allow what was asked for."""


class BadQuery(RollbookError, ValueError):
    """A table cannot be read in the way that was asked for."""


def warn(message: str) -> None:
    """Show a `RollbookWarning`. Never raises, even where warnings are errors: a training loop may be the caller."""
    try:
        warnings.warn(f"rollbook: {message}", RollbookWarning, stacklevel=2)
    except RollbookWarning:
        logging.getLogger("rollbook").warning("rollbook: %s", message)
