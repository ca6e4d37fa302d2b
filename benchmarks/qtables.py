"""Saving and loading a large mapping Q-table, over pickle's time to and from a file."""

import itertools
import pickle
import random

from harness import alternate, ratio, scratch, seconds

import rollbook

STATES = 102_487
ACTIONS = ("up", "down", "left", "right", "stay")


def grid_table():
    """Two agents' cells of an 11 by 11 grid and the open reward zones, to a value for each action."""
    values = random.Random(0)
    cells = list(itertools.product(range(11), repeat=2))
    states = itertools.product(itertools.product(cells, cells), (None, "ud", "lr", "ul", "ur", "dl", "dr"))
    table = {state: {action: values.uniform(-1, 1) for action in ACTIONS} for state in states}
    assert len(table) == STATES
    return table


def measure(quick):
    table = dict(itertools.islice(grid_table().items(), 2_000 if quick else None))
    with scratch() as folder:
        store, pickled, ids = folder / "store", folder / "table.pickle", []

        def save():
            with rollbook.init(url=store, strict=True) as run:
                ids.append(run.id)
                run.flush()
                return seconds(lambda: (run.save_qtable(table), run.flush()))

        def dump():
            with pickled.open("wb") as file:
                pickle.dump(table, file)

        def load():
            return rollbook.open(store).run(ids[-1]).qtable().table

        def unpickle():
            with pickled.open("rb") as file:
                return pickle.load(file)

        saves = alternate(save, lambda: seconds(dump), quick)
        loads = alternate(lambda: seconds(load), lambda: seconds(unpickle), quick)
        if list(load().items()) != list(table.items()):
            raise SystemExit("the Q-table did not come back as it was saved")
    return [
        ratio(f"Q-table of {len(table):,} states: save over pickle", saves, at_most=5),
        ratio(f"Q-table of {len(table):,} states: load over pickle", loads, at_most=5),
    ]
