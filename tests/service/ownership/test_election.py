"""Servers that elect through files agree, however their requests interleave and whoever dies."""

import random

import pytest

from rollbook_service.ownership.election import elect


class Paused(Exception):
    pass


class Voter:
    """Its files let `elect` make one more request each time that it is run again, and repeat the earlier answers."""

    def __init__(self, candidate, shared, chance):
        self.candidate, self.result = candidate, None
        self._shared, self._chance, self._answers = shared, chance, []
        self._listing = None  # what there was when a listing began

    def advance(self):
        self._asked = 0
        try:
            self.result = elect(self, "folder", self.candidate)
        except Paused:
            return

    def put(self, key, data, shared):
        if self._is_new():
            self._answers.append(self._shared.add(key.removeprefix("folder/")))
            raise Paused

    def names(self, folder):
        if not self._is_new():
            return self._answers[self._asked - 1]
        if self._listing is None:
            self._listing = set(self._shared)
        else:  # it may or may not show what was written while it ran
            meanwhile = [name for name in sorted(self._shared - self._listing) if self._chance.random() < 0.5]
            self._answers.append(sorted([*self._listing, *meanwhile]))
            self._listing = None
        raise Paused

    def _is_new(self):
        self._asked += 1
        return self._asked > len(self._answers)


@pytest.mark.parametrize("count", [2, 3])
def test_all_who_finish_have_the_same_candidate(count):
    winners = set()
    for seed in range(400):
        chance, shared = random.Random(seed), set()
        voters = [Voter(candidate, shared, chance) for candidate in "abc"[:count]]
        running = list(voters)
        while running:
            voter = chance.choice(running)
            for _ in range(chance.choice([1, 1, 2, 6])):
                voter.advance()
            if voter.result or chance.random() < 0.02:
                running.remove(voter)
        late = Voter("z", shared, chance)
        while not late.result:
            late.advance()
        assert {voter.result for voter in voters} <= {late.result, None}, seed
        winners.add(late.result)
    assert winners >= set("abc"[:count])


def test_a_listing_that_shows_a_later_bid_without_the_lead_elects_nobody_else():
    class ShowsOnlyTheFirst:
        def __init__(self):
            self._draws = iter([0])

        def random(self):
            return next(self._draws, 1)

    def finish(voter):
        while not voter.result:
            voter.advance()
        return voter.result

    shared = set()
    rival, winner, onlooker = (Voter(candidate, shared, ShowsOnlyTheFirst()) for candidate in "abc")
    for voter, steps in ((rival, 2), (winner, 3), (onlooker, 3)):  # an empty listing; a bid; halfway through a listing
        for _ in range(steps):
            voter.advance()
    assert finish(winner) == "b"
    rival.advance()
    assert sorted(shared) == ["0.bid.a", "0.bid.b", "0.lead.b"]
    assert (finish(onlooker), finish(rival)) == ("b", "b")
