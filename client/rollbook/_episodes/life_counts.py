"""How many lives each id has had in an episode."""

import sqlite3

_IN_MEMORY = 4096


class LifeCounts:
    """An endless episode may see millions of ids, so all but the latest go to a temporary file."""

    def __init__(self) -> None:
        self._recent: dict[str, int] = {}
        self._older: sqlite3.Connection | None = None

    def __bool__(self) -> bool:
        return bool(self._recent) or self._older is not None

    def lives(self, agent: str) -> int:
        if agent in self._recent or self._older is None:
            return self._recent.get(agent, 0)
        found = self._older.execute("select lives from counts where agent = ?", (agent,)).fetchone()
        return int(found[0]) if found else 0

    def begin_life(self, agent: str) -> int:
        """The number of the life that `agent` now begins."""
        life = self.lives(agent)
        self._recent[agent] = life + 1
        if len(self._recent) >= _IN_MEMORY:
            self._spill()
        return life

    def clear(self) -> None:
        self._recent.clear()
        if self._older is not None:
            self._older.close()
            self._older = None

    def _spill(self) -> None:
        if self._older is None:
            self._older = sqlite3.connect("", check_same_thread=False)  # SQLite removes a nameless file by itself
            self._older.execute("pragma cache_size = -256")
            self._older.execute("create table counts (agent text primary key, lives integer) without rowid")
        with self._older:
            self._older.executemany("replace into counts values (?, ?)", self._recent.items())
        self._recent.clear()
