"""A read by episode skips the parts and the rows that cannot hold it, and finds the same as a read of everything."""

import json

import numpy as np
import pytest

import rollbook
from rollbook_service import cli


def record(store, episodes):
    """One more writer of the run. Episode `n` has `n + 1` steps, each with the reward `n`."""
    with rollbook.init("p", id="a", url=store) as run:
        recorder = run.recorder()
        for episode in range(episodes):
            recorder.reset(np.zeros(2))
            for t in range(episode + 1):
                recorder.step(t, np.ones(2), episode, t == episode)


def rewrite_parts(store, change):
    (path,) = store.glob("p/_writers/a/*.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"parts": [change(part) for part in stored["parts"]]}))


def test_a_part_without_the_episode_is_not_opened(store):
    record(store, 2)
    for path in store.glob("p/steps/a/*/*.parquet"):
        path.unlink()
    record(store, 5)
    run = rollbook.open(store).run("a")

    assert run.rollout(2).arrays()["reward"].tolist() == [2, 2, 2]
    assert run.steps(episode=slice(3, None), columns=["reward"])["reward"].to_pylist() == [3] * 4 + [4] * 5
    with pytest.raises(rollbook.RollbookError, match="is missing"):
        run.steps(episode=1)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_filter_by_episode_gives_the_rows_and_types_of_the_whole_table(store, has_ranges):
    record(store, 6)
    if not has_ranges:
        rewrite_parts(store, lambda part: {key: value for key, value in part.items() if "episode" not in key})
    run = rollbook.open(store).run("a")
    whole = run.steps()
    episodes = whole["episode"].to_numpy()

    for wanted in (0, 5, 6, -1, [4, 1], [], [None, 3], slice(5, None), slice(None, 1), slice(2, 4), slice(6, 9)):
        among = range(9)[wanted] if isinstance(wanted, slice) else np.atleast_1d(wanted).tolist()
        expected = whole.filter(np.array([episode in among for episode in episodes]))
        assert run.steps(episode=wanted).equals(expected, check_metadata=True), wanted


def test_verify_finds_a_range_that_would_hide_episodes(store, capsys):
    record(store, 3)
    assert cli.run(["verify", "--url", str(store)]) == 0
    rewrite_parts(store, lambda part: part | {"max_episode": "1"} if part["table"] == "steps" else part)
    capsys.readouterr()

    assert cli.run(["verify", "--url", str(store), "--json"]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert "has episodes 0 to 2, and its writer's record says 0 to 1" in problem["detail"]
