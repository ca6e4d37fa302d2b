"""`run.config`."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from rollbook._base import limits
from rollbook._columns import codec
from rollbook._writer.configs import read_config
from rollbook._writer.session import Session


class RunConfig(Mapping[Any, Any]):
    """The config that this process gave to `init`, with its updates, as it is stored: plain, and with secrets masked.

    Each value that is read is a copy. A copy or a pickle of the whole is a dict, which holds nothing of the run.
    """

    def __init__(self, session: Session) -> None:
        self._given_session = session

    def __getitem__(self, key: Any) -> Any:
        session = self._given_session.current
        (value,) = codec.loads(session.updated_config.get(key) or _given(session.settings.config)[key]).values()
        return value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError(f"run.config cannot be assigned to; call run.config.update({{{key!r}: ...}})")

    def update(self, values: Any) -> None:
        """Add entries, or replace them whole, as `dict.update` does. It does not wait for the store.

        Args:
            values: Anything that `init` takes as its config.

        Raises:
            TypeError, ValueError: It has no named entries, or the config would pass 1 MiB. Nothing is changed.
        """
        session = self._given_session.current
        entries, changes = read_config(values)
        texts = _texts(entries)
        if (size := sum(len(text.encode()) for text in (self._entries | texts).values())) > limits.CONFIG_BYTES:
            raise ValueError(f"config would have {size:,} bytes as JSON; the limit is 1 MiB, so leave large data out")
        if not entries or session.refuses("a config update"):
            return
        changes.report(session.problems, "a config update")
        session.updated_config.update(texts)
        session.writer().config_updates.add(entries)

    @property
    def _entries(self) -> dict[Any, str]:
        session = self._given_session.current
        return _given(session.settings.config) | session.updated_config


@lru_cache(maxsize=8)  # a loop may read its config at every step
def _given(config: str) -> dict[Any, str]:
    return _texts(codec.loads(config or "{}"))


def _texts(entries: Mapping[Any, Any]) -> dict[Any, str]:
    """For each key, the tagged JSON of a mapping with that entry alone."""
    return {key: codec.dumps({key: value}) for key, value in entries.items()}
