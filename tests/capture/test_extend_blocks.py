"""`extend` stores exactly what the same steps would, one by one. The blocks here are long enough to go as columns."""

import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook

VOLATILE = {"run", "writer", "stream", "started_at", "ended_at"}
ORDER = {"steps": ["episode", "t", "agent"], "finals": ["episode", "agent"], "episodes": ["episode", "agent"]}


def at(value, index):
    if isinstance(value, dict):
        return {key: at(part, index) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(at(part, index) for part in value)
    return value[index] if isinstance(value, (np.ndarray, list)) else value


def tables(run, name):
    found = {}
    for table, keys in (ORDER | {"annotations": ["index", "episode"]}).items():
        rows = run.scan(table, stream=name).read_all().sort_by([(key, "ascending") for key in keys])
        rows = rows.drop_columns(list(VOLATILE & set(rows.column_names))).to_pylist()
        found[table] = [row | {"info_sums": sorted(row.get("info_sums") or [])} for row in rows]
    return found


def values(rng, kind, shape):
    def array(*more, dtype="float32"):
        return rng.integers(0, 100, (*shape, *more)).astype(dtype)

    return {
        "none": None,
        "scalar": array(dtype="int16"),
        "array": array(2, 3),
        "text": array(dtype="U2"),
        "nested": {"a": array(2, dtype="uint8"), "b": (array(dtype="bool"), array(dtype="float16"))},
    }[kind]


KINDS = st.sampled_from(["none", "scalar", "array", "text", "nested"])


@settings(max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    lanes=st.integers(1, 3),
    agents=st.sampled_from([None, ["x"], ["x", "y"]]),
    autoreset=st.sampled_from(["same_step", "next_step", "disabled"]),
    kinds=st.tuples(KINDS, KINDS),
    lengths=st.lists(st.sampled_from([1, 32, 33, 45]), min_size=1, max_size=3),
    options=st.fixed_dictionaries(
        {}, optional={"obs": st.just(False), "info": st.just(["cost"]), "episodes_per_lane": st.just(4)}
    ),
)
@pytest.mark.filterwarnings("ignore:.*stepped after its end")
def test_blocks_store_what_their_steps_would(seed, lanes, agents, autoreset, kinds, lengths, options):
    rng, total = np.random.default_rng(seed), sum(lengths)
    by_lane, shape = (total, lanes), (total, lanes, *([len(agents)] if agents else []))
    obs, action = values(rng, kinds[0], (total + 1, *shape[1:])), values(rng, kinds[1], shape)
    final_obs = values(rng, kinds[0], shape) if rng.random() < 0.7 else None
    reward = [None, 0.5, rng.normal(size=by_lane), rng.normal(size=shape).astype("float32")][rng.integers(4)]
    terminated = rng.random([by_lane, shape][rng.integers(2)]) < rng.choice([0, 0.2, 0.7])
    truncated = [False, rng.random(by_lane) < 0.05][rng.integers(2)]
    info = {"cost": rng.normal(size=shape), "_cost": rng.random(by_lane) < 0.5, "win": rng.random(by_lane) < 0.5}
    info = [None, info, info | {"deep": {"count": rng.integers(0, 9, (*by_lane, 3))}}][rng.integers(3)]
    if agents == ["x", "y"] and rng.random() < 0.5:
        options = options | {"teams": {"red": ["y"], "blue": ["x"]}, "team_rewards": True}
    between = rng.choice(["nothing", "annotate", "reset", "flush"], len(lengths))

    with tempfile.TemporaryDirectory() as store:
        with rollbook.init(url=store) as run:
            summaries = []
            for name in ("blocks", "steps"):
                run.set_step(0)
                recorder = run.vector_recorder(lanes, agents=agents, autoreset=autoreset, name=name, **options)
                if name == "steps":
                    recorder.reset(at(obs, 0))
                for stop, length, then in zip(np.cumsum(lengths), lengths, between, strict=True):
                    if name == "blocks":
                        *arguments, finals, infos = at(
                            (obs, action, reward, terminated, truncated, final_obs, info), slice(stop - length, stop)
                        )
                        recorder.extend(*arguments, last_obs=at(obs, stop), final_obs=finals, info=infos)
                    else:
                        for t in range(stop - length, stop):
                            rest = at((reward, terminated, truncated, info), t)
                            recorder.step(at(action, t), at(obs, t + 1), *rest, final_obs=at(final_obs, t))
                    if then == "annotate":
                        recorder.annotate(repeat=int(stop))
                    elif then == "reset":
                        recorder.reset(at(obs, stop), seed=int(stop), mask=np.arange(lanes) == 0)
                    elif then == "flush":
                        run.flush()
                summaries.append((recorder.done, run.step, recorder.summary().episodes))
                recorder.close()
        stored = rollbook.open(store).run(run.id)
        blocks, steps = tables(stored, "blocks"), tables(stored, "steps")
    assert steps["steps"] and blocks == steps
    assert summaries[0] == summaries[1]


def test_a_block_of_arrays_is_copied_whole_and_takes_no_call_for_each_step(store, monkeypatch):
    obs, rewards = np.arange(202.0).reshape(101, 2), np.ones((100, 2))
    monkeypatch.delattr(rollbook.VectorRecorder, "step")
    with rollbook.init(url=store, strict=True) as run:
        run.vector_recorder(2).extend(obs[:-1], None, rewards, False, last_obs=obs[-1], info={"cost": rewards})
        obs[:], rewards[:] = -1, -1
    steps = rollbook.open(store).run(run.id).steps(lane=1)
    assert steps["obs"].to_pylist() == list(range(1, 200, 2))
    assert (steps["reward"].to_pylist(), steps["info"].to_pylist()) == ([1] * 100, [{"cost": 1}] * 100)


def test_a_wrong_value_in_a_long_block_costs_only_itself(store):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="an action was not recorded"):
        run.vector_recorder(2).extend(None, np.ones((40, 3)), np.ones((40, 2)), False, last_obs=None)
    assert rollbook.open(store).run(run.id).episodes()["total_reward"].to_pylist() == [40, 40]
