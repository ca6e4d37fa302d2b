"""Recognises a loop's own time limit: two episodes that `reset` cut at one length, with none longer."""

from dataclasses import dataclass

import numpy as np

from rollbook._formats.column import Array


@dataclass
class Cuts:
    """What some episodes that were cut short turned out to be. Each array has an entry for each."""

    at_limit: Array  # its length was the limit, or could still have become it
    shown_by: Array  # the cut that showed it to be a truncation, which is itself or a later one; or -1
    earlier_shown_by: int = -1  # the same for the cut that was in doubt before these
    in_doubt: int = -1  # the one that another cut at its length would show to be a truncation


class TimeLimit:
    def __init__(self) -> None:
        self._longest = 0  # of all episodes so far, open ones included
        self._length = 0  # of the latest episode that was the longest when it was cut
        self._resets = 0  # how many episodes a reset has cut at that length

    def note_length(self, length: int) -> None:
        self._longest = max(self._longest, length)

    def judge(self, lengths: Array, longest: Array, by_reset: Array) -> Cuts:
        """For cuts in the order of time. `longest` is the longest that any episode was at each of them."""
        cuts = Cuts(lengths == np.maximum(longest, self._longest), np.full(len(lengths), -1))
        candidates = np.flatnonzero(cuts.at_limit)
        if not len(candidates):
            return cuts
        for alike in np.split(candidates, np.flatnonzero(np.diff(lengths[candidates])) + 1):
            if lengths[alike[0]] != self._length:
                self._length, self._resets, cuts.in_doubt = int(lengths[alike[0]]), 0, -1
            resets = alike[by_reset[alike]]
            counts = self._resets + np.cumsum(by_reset[alike])
            known = alike[counts >= 2]
            cuts.shown_by[known] = known
            cuts.at_limit[alike] = by_reset[alike] | (counts >= 2)
            if self._resets == 1 and len(resets):
                cuts.earlier_shown_by = int(resets[0])
            elif self._resets == 0 and len(resets) > 1:
                cuts.shown_by[resets[0]] = resets[1]
            elif self._resets == 0 and len(resets):
                cuts.in_doubt = int(resets[0])
            self._resets += len(resets)
        return cuts
