"""`analysis.lives`, against a plain model and against what went wrong in a home-made log of lives."""

import random
import tracemalloc
from collections import defaultdict, namedtuple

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


def observing(store, observations):
    """A run with one life, which acts on each of these."""
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(observations[0])
        for t, obs in enumerate([*observations[1:], observations[0]], 1):
            recorder.step(0, obs, 1.0, t == len(observations))
    return stored(store)


def test_a_world_of_nested_observations_and_extras_agrees_with_a_plain_model(url):
    rng, expected, living = np.random.default_rng(0), [], defaultdict(list)

    def observe(agent):
        """The agents see different things, so that no one column holds their observations."""
        entities = rng.integers(3, size=(rng.integers(1, 4) if agent == "scout" else 5, 4), dtype=np.int16)
        return {"Entity": entities, "Map": {"Tile": rng.integers(2, size=(40, 40), dtype=np.uint8)}, agent: 1}

    with rollbook.init(url=url, strict=True) as run:
        recorder, seen = run.agent_recorder(), {agent: observe(agent) for agent in ("scout", "miner")}
        for _ in range(12):
            recorder.reset(seen)
            for t in range(length := rng.integers(1, 15)):
                critic = {agent: np.float32(rng.integers(8) / 4) for agent in seen if rng.random() < 0.8}
                infos = {agent: {"food": int(rng.integers(9))} for agent in seen}
                for agent, obs in seen.items():
                    step = {"tile": obs["Map"]["Tile"][20, -1], "pos": tuple(obs["Entity"][0, 1:3]), "reward": 1}
                    step |= {"health": obs["Entity"][-1, 3], **infos[agent]}
                    living[agent].append(step | ({"value": float(critic[agent])} if agent in critic else {}))
                seen = {agent: observe(agent) for agent in seen}
                recorder.attach(critic=critic)
                recorder.step(dict.fromkeys(seen, 0), seen, dict.fromkeys(seen, 1), bool(t == length - 1), info=infos)
            for agent in ("miner", "scout"):
                row = modelled(agent, None, steps := living.pop(agent), [0, 1])
                row["value_critic"] = row.pop("value")
                expected.append(row | {f"value_{k}": np.mean([step[k] for step in steps]) for k in ("health", "food")})
    values = {"health": "obs/Entity/-1/3", "critic": "critic", "food": "food"}
    table = lives(stored(url), category="obs/Map/Tile/20/-1", position="obs/Entity/0/1:3", value=values)
    assert table.to_pylist() == expected
    assert table.column_names[4:8] == ["value_health", "value_critic", "value_food", "counts_0"]
    for path in ("obs/Entities/0/3", "obs/Entity/9/3", "obs/Entity/0"):
        with pytest.raises(rollbook.RollbookError, match=f"value='{path}' has a usable value in no step"):
            lives(stored(url), value=path)


Seen = namedtuple("Seen", "me others")
OBSERVATIONS = {
    "array": (lambda x, y: np.array([9, x, y]), "obs/1:", "obs/1"),
    "spaced columns": (lambda x, y: np.array([[x, 9, y], [9, 9, 9]]), "obs/0/::2", "obs/0/0"),
    "a column": (lambda x, y: np.array([[9, x], [9, y]]), "obs/:/1", "obs/0/1"),
    "lists": (lambda x, y: [[x, y], [9, 9]], "obs/0", "obs/0/0"),
    "tuple": (lambda x, y: ("text", (x, y)), "obs/1", "obs/1/0"),
    "named tuple": (lambda x, y: Seen(np.array([x, y]), 9), "obs/me", "obs/me/0"),
    "slash in a key": (lambda x, y: {"me/at": np.array([x, y])}, "obs/me/at", "obs/me/at/0"),
    "number as a key": (lambda x, y: {3: [x, y]}, "obs/~3", "obs/~3/0"),
    "varying rows": (lambda x, y: np.array([[x, y]] + [[9, 9]] * y), "obs/0/:2", "obs/0/0"),
    "json": (lambda x, y: {"all": ["me", {"at": np.array([[9, x, y]])}]}, "obs/all/1/at/0/1:", "obs/all/-1/at/0/1"),
    "changing keys": (lambda x, y: {"at": [x, y], f"sees {x} {y}": 1}, "obs/at", "obs/at/0"),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_path_leads_into_any_kind_of_observation(store, kind):
    observe, position, x = OBSERVATIONS[kind]
    run = observing(store, [observe(t % 4, t % 3) for t in range(24)])
    assert lives(run, position=position, value=x).select(["unique", "value"]).to_pylist() == [
        {"unique": 12, "value": 1.5}
    ]
    assert lives(run, category=x, position=position)["unique_3"].to_pylist() == [3]


def test_steps_that_lack_an_entry_are_left_out(store):
    run = observing(store, [np.arange(length) * length for length in (0, 1, 2, 4)])
    assert lives(run, value="obs/1")["value"].to_pylist() == [3]


def test_a_key_in_both_infos_and_extras_must_be_told_apart(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(0)
        recorder.attach(v=2.0, q=np.array([3.0, 4.0]))
        recorder.step(0, 0, 1.0, True, info={"v": 1})
    with pytest.raises(rollbook.RollbookError, match="both infos and extras; pass 'info/v' or 'extras/v'"):
        lives(stored(store), value="v")
    (row,) = lives(stored(store), value=["info/v", "extras/v", "q/-1"]).drop_columns(COLUMNS[:4]).to_pylist()
    assert row == {"value_info/v": 1, "value_extras/v": 2, "value_q/-1": 4}
    with pytest.raises(rollbook.RollbookError, match=r"are 'v', 'extras/.*'extras/q' \(float64\[2\]\).*'obs'$"):
        lives(stored(store), value="w")


def test_info_keys_that_look_like_paths_are_still_info_keys(store):
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset({"x": 1})
        recorder.step(0, {"x": 0}, 1.0, True, info={"obs": {"x": 2}, "a/0": 3, ("obs", "x"): 4, 5: 5})
    (row,) = (
        lives(stored(store), value=["/obs/x", "obs/x", "a/0", ("obs", "x"), 5]).drop_columns(COLUMNS[:4]).to_pylist()
    )
    assert list(row.values()) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "path", ["Entities", "Entity/2", "Entity/0/0/0", "Entity/0/x", "Entity/0/3:", "Entity/::0", ""]
)
def test_a_path_that_leads_nowhere_lists_what_there_is(store, path):
    run = observing(store, [{"Entity": np.zeros((2, 3), np.int16)}])
    with pytest.raises(
        rollbook.RollbookError, match=r"is in no step; the keys are 'obs', 'obs/Entity' \(int16\[2,3\]\)$"
    ):
        lives(run, position=f"obs/{path}")


def test_a_value_is_one_number_and_only_value_takes_a_list(store):
    run = observing(store, [np.zeros((2, 3), np.int16)])
    with pytest.raises(rollbook.RollbookError, match=r"value='obs/0' holds int16\[3\]; name a key"):
        lives(run, value=["obs/0/0", "obs/0"])
    with pytest.raises(TypeError, match="position must be one key or path"):
        lives(run, position=["obs/0/0", "obs/0/1"])


def test_memory_for_positions_follows_the_distinct_ones_and_not_the_steps():
    visits, rng = _visits.Visits(), np.random.default_rng(0)
    tracemalloc.start()
    for _ in range(100):  # these would take 120 MB if each batch were kept
        visits.add(np.arange(50_000), rng.integers(2, size=(50_000, 1)).repeat(2, axis=1).astype(float))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and (visits.counts(50_000) == 2).all()
