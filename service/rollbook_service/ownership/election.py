"""Lets servers agree on one value through files alone: no lock, no conditional write, and nobody to wait for.

It needs only that a listing shows every file whose write has returned. Each round is an adopt-commit object, made of
empty files that are never changed or removed, so a server may stall or die at any point and another finishes.

In each round a server writes a file `<round>.bid.<value>`, and lists the folder. If it sees no other bid, it writes
`<round>.lead.<value>` and lists again. If there is still no other bid, that value is elected. Otherwise the server
goes on to the next round, with the lead's value if there is a lead.
"""

from rollbook._store.files import Files

_BID, _LEAD = "bid", "lead"


def elect(files: Files, folder: str, candidate: str) -> str:
    """The same result for everyone who ever calls this with `folder`. It is the candidate of one of them."""
    names = files.names(folder)
    value = min(_values(names, 0, _BID), default=candidate)  # joining whoever began spares a further round

    def write(number: int, kind: str) -> list[str]:
        if (name := f"{number}.{kind}.{value}") not in names:
            files.put(f"{folder}/{name}", b"", shared=True)
        return files.names(folder)

    number = 0
    while True:
        # Of two who bid differently, the later to list sees both bids. So a round has at most one lead.
        names = write(number, _BID)
        if _values(names, number, _BID) == {value}:
            names = write(number, _LEAD)
            if _values(names, number, _BID) == {value}:
                return value  # any other bid comes after the lead, so whoever sees it will find the lead too
        else:
            # Listed anew: a listing that ran beside both writes may show the later bid without the earlier lead.
            names = files.names(folder)
            value = min(_values(names, number, _LEAD) or _values(names, number, _BID))
        number += 1


def _values(names: list[str], number: int, kind: str) -> set[str]:
    prefix = f"{number}.{kind}."
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
