"""`analysis.lives`, against a plain model and against what went wrong in a home-made log of lives."""

import random
from collections import defaultdict

import numpy as np
import pytest

import rollbook
from rollbook.analysis import _visits, lives

COLUMNS = ["agent", "team", "lifetime", "reward", "value"]
POSITIONS = {
    "tuple": lambda x, y, _: (x, y),
    "list": lambda x, y, _: [x, y],
    "array": lambda x, y, _: np.array([x, y], np.int16),
    "text": lambda x, y, _: f"{x},{y}",
    "number": lambda x, y, _: 3 * x + y,
    "dict": lambda x, y, _: {"x": x, "y": y},
    "room and cell": lambda x, y, _: (f"room {x}", y),
    "varying length": lambda x, y, _: [x] * (y + 1),
    "beyond floats": lambda x, y, _: (2**60 + x, y),
    "any of several": lambda x, y, rng: rng.choice([(x, y), [x, y], np.float32([x, y]), (x * 1.0, y or -0.0)]),
}


def stored(store):
    return rollbook.open(store).runs()[0]


def one_life(store, infos, **options):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder(**options)
        for t, info in enumerate(infos):
            recorder.step(0, None, 1.0, t == len(infos) - 1, info=info)
    return stored(store)


def modelled(agent, team, steps, tiles):
    values = [step["value"] for step in steps if "value" in step]
    row = {"agent": agent, "team": team, "lifetime": len(steps), "reward": sum(step["reward"] for step in steps)}
    row["value"] = sum(values) / len(values) if values else None
    for tile in tiles:
        on_it = [step for step in steps if step.get("tile") == tile]
        places = {step["pos"] for step in on_it if "pos" in step}
        row |= {f"counts_{tile}": len(on_it), f"unique_{tile}": len(places)}
        row[f"explore_{tile}"] = len(places) / len(on_it) if on_it else None
    return row


@pytest.mark.parametrize("kind", POSITIONS)
def test_generated_worlds_agree_with_a_plain_model(store, kind):
    rng, expected = random.Random(kind), []
    tiles = rng.choice([["forest", "grass", "lava"], [0, 2, 10], [0.5, 1, "water"]])
    ids = {"wolf": "wolf", 7: "~7", (1, "a"): '~[1,"a"]', "~odd": '~"~odd"'}
    for _ in range(2):  # two writers, so that the steps are in several files
        with rollbook.init(url=store, id="world", strict=True) as run:
            recorder, living = run.agent_recorder(teams=lambda agent: type(agent).__name__), defaultdict(list)
            for _ in range(150):
                rewards, deaths, infos = {}, {}, {}
                for agent in rng.sample(list(ids), rng.randint(0, 4)):
                    step = {"tile": rng.choice(tiles), "pos": (rng.randrange(3), rng.randrange(3))}
                    step["value"] = rng.choice([1, -2, 0.25])
                    step = {key: value for key, value in step.items() if rng.random() < 0.9}
                    infos[agent] = step | ({"pos": POSITIONS[kind](*step["pos"], rng)} if "pos" in step else {})
                    rewards[agent], deaths[agent] = rng.randint(-4, 4) / 4, rng.random() < 0.06
                    living[agent].append(step | {"reward": rewards[agent]})
                    if deaths[agent]:
                        expected.append(modelled(ids[agent], type(agent).__name__, living.pop(agent), tiles))
                recorder.step(None, None, rewards, deaths, info=infos)
                if rng.random() < 0.05:
                    recorder.summary()  # cuts a batch
    table = lives(stored(store), category="tile", position="pos", value="value")
    assert table.column_names == list(expected[0])
    assert sorted(table.to_pylist(), key=repr) == sorted(expected, key=repr)


def test_long_lives_count_each_position_once_across_batches(url):
    steps, lanes, rng = 3000, 100, np.random.default_rng(0)
    positions, tiles = rng.integers(40, size=(steps, lanes, 2)), rng.integers(2, size=(steps, lanes))
    ends = np.zeros((steps, lanes), bool)
    ends[-1] = True
    with rollbook.init(url=url, strict=True) as run:
        info = {"pos": positions, "tile": tiles}
        run.vector_recorder(lanes).extend(None, None, np.ones((steps, lanes)), ends, last_obs=None, info=info)
    assert len(list(stored(url).scan("steps", columns=["t"]))) > 1
    expected = [len(set(map(tuple, positions[tiles[:, lane] == 1, lane].tolist()))) for lane in range(lanes)]
    assert lives(stored(url), category="tile", position="pos")["unique_1"].to_pylist() == expected


def test_positions_that_share_a_hash_are_still_told_apart(store, monkeypatch):
    monkeypatch.setattr(_visits, "_hashes", lambda rows: np.zeros(len(rows), np.uint64))
    run = one_life(store, [{"pos": (t % 3, t % 2)} for t in range(60)])
    assert lives(run, position="pos").select(["unique", "explore"]).to_pylist() == [{"unique": 6, "explore": 0.1}]


def test_categories_are_whatever_was_seen(store):
    run = one_life(store, [{"tile": tile} for tile in ["ice", 10, 9, "9", 9.0, ("deep", 1), np.nan, np.nan, None]])
    (row,) = lives(run, category="tile").drop_columns(COLUMNS).to_pylist()
    assert row == {f"counts_{c}": n for c, n in {"~9": 2, 10: 1, "('deep', 1)": 1, 9: 1, "ice": 1, "nan": 2}.items()}


def test_nested_keys_and_values_of_one_element(store):
    run = one_life(store, [{"critic": {"v": np.float32([value])}} for value in (1, 2)])
    assert lives(run, value="critic/v")["value"].to_pylist() == [1.5]


def test_sampling_keeps_a_share_of_lives_and_leaves_global_generators_alone(store):
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()
    lifetimes = {agent: 1 + agent % 5 for agent in range(1000)}
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder(sample=0.1, sample_by="life")
        for t in range(1, 6):
            alive = [agent for agent, lifetime in lifetimes.items() if lifetime >= t]
            deaths = {agent: lifetimes[agent] == t for agent in alive}
            recorder.step(None, None, None, deaths, info={agent: {"tile": "grass"} for agent in alive})
        assert recorder.summary().length == 3
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()) == before
    rows = lives(stored(store), category="tile").to_pylist()
    assert 60 < len(rows) < 140
    assert all(row["lifetime"] == row["counts_grass"] == lifetimes[int(row["agent"][1:])] for row in rows)


def test_ending_a_life_twice_changes_nothing(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.step(None, None, {"a": 1, "b": 1}, {"a": True}, info={"a": {"v": 3}})
        recorder.step(None, None, {"b": 1}, {"a": True})
        recorder.close()
        recorder.close()
    assert lives(stored(store), value="v").to_pylist() == [dict(zip(COLUMNS, ["a", None, 1, 1, 3], strict=True))]


def test_no_completed_life_gives_no_row_and_no_nan(url):
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.agent_recorder()
        recorder.step(None, None, {"a": 1}, {}, info={"a": {"tile": "ice", "pos": (0, 0), "v": 1}})
        assert (recorder.summary().length, recorder.summary().reward) == (None, None)
    table = lives(stored(url), category="tile", position="pos", value="v")
    assert (table.num_rows, table.column_names) == (0, [*COLUMNS, "counts_ice", "unique_ice", "explore_ice"])


def test_an_empty_run_gives_an_empty_table_with_its_columns(url):
    rollbook.init(url=url).finish()
    table = lives(stored(url), category="tile", position="pos", value="v")
    assert (table.num_rows, table.column_names) == (0, COLUMNS)


def test_a_running_run_is_read_one_phase_at_a_time(url):
    with rollbook.init(url=url, strict=True) as run:
        run.recorder().step(0, None, 1, True, info={"v": 1})
        run.recorder(phase="eval").step(0, None, 1, True, info={"v": 2})
        assert run.flush()
        assert lives(stored(url), value="v", phase="eval")["value"].to_pylist() == [2]
        assert lives(stored(url), value="v")["value"].to_pylist() == [1, 2]


@pytest.mark.parametrize("argument", ["category", "position", "value"])
def test_a_missing_key_lists_those_that_exist(store, argument):
    with pytest.raises(rollbook.RollbookError, match=rf"{argument}='terrain' .* the keys are 'pos', 'tile'$"):
        lives(one_life(store, [{"pos": (0, 0), "tile": "ice"}]), **{argument: "terrain"})


def test_other_wrong_arguments_name_their_remedy(store):
    run = one_life(store, [{"tile": "ice", "x": t / 7} for t in range(4100)])
    with pytest.raises(rollbook.RollbookError, match="value='tile' holds text; name a key"):
        lives(run, value="tile")
    with pytest.raises(rollbook.RollbookError, match="name a coarser key"):
        lives(run, category="x")
    with pytest.raises(TypeError, match=r"pass rollbook\.open"):
        lives(run.id)
