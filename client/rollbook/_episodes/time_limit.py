"""Recognises the time limit of a loop that resets its env after so many steps, with no end flag.

A length is taken for the limit once two calls of `reset` have cut episodes at it, and no episode has been longer.
"""

from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from rollbook._columns.column import Array


@dataclass
class Cuts:
    """What some episodes that were cut short turned out to be. Each array has an entry for each."""

    at_limit: Array  # its length was the limit, or could still have become it
    shown_by: Array  # the cut that showed it to be a truncation, which is itself or a later one; or -1
    earlier_shown_by: int = -1  # the same for the cuts that were in doubt before these
    in_doubt: list[int] = field(default_factory=list)  # one more reset at their length would make these truncations


class TimeLimit:
    def __init__(self) -> None:
        self._longest = 0  # of all episodes so far, open ones included
        self._length = 0  # of the latest episode that was the longest when it was cut
        self._resets = 0  # how many calls of `reset` have cut episodes at that length

    def note_length(self, length: int) -> None:
        self._longest = max(self._longest, length)

    def judge(self, lengths: Array, longest: Array, by_reset: Array, calls: Array) -> Cuts:
        """Judge some cuts, given in the order of time. `longest` is the greatest length of any episode up to each.

        Cuts with the same number in `calls` count once, since one early reset of many lanes shows no limit.
        """
        cuts = Cuts(lengths == np.maximum(longest, self._longest), np.full(len(lengths), -1))
        for _, group in groupby(np.flatnonzero(cuts.at_limit).tolist(), calls.__getitem__):
            together = list(group)
            first = together[0]
            if lengths[first] != self._length:
                self._length, self._resets, cuts.in_doubt = int(lengths[first]), 0, []
            self._resets += bool(by_reset[first])
            if self._resets == 2 and by_reset[first]:
                if not cuts.in_doubt:
                    cuts.earlier_shown_by = first
                cuts.shown_by[cuts.in_doubt], cuts.in_doubt = first, []
            if self._resets >= 2:
                cuts.shown_by[together] = together
            elif by_reset[first]:
                cuts.in_doubt = together
            else:
                cuts.at_limit[together] = False
        return cuts
