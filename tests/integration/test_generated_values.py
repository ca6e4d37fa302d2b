"""Generated spaces, values and infos, through each recorder and each way of reading."""

import itertools
import warnings
from collections import namedtuple

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rollbook
from support.exactness import assert_same, canonical, play

DTYPES = ["bool", "float16", "float32", "float64"] + [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
Pair = namedtuple("Pair", "left right")
QUICK = settings(phases=[Phase.generate])  # each example is a whole run, so shrinking would take minutes
_projects = itertools.count()


def box(dtype, shape):
    return spaces.Box(0, 1 if dtype == "bool" else 100, shape, np.dtype(dtype).type)


BOXES = st.builds(box, st.sampled_from(DTYPES), st.sampled_from([(), (1,), (2,), (2, 3), (32, 32)]))
DISCRETE = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2))
SIMPLE_SPACES = st.one_of(
    BOXES,
    DISCRETE,
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2, 2], [3, 3]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, [2, 2]])),
    st.builds(spaces.Text, st.just(4), min_length=st.just(0), charset=st.just("a~é\0😀")),
    st.builds(spaces.Graph, st.builds(box, st.just("float32"), st.just((2,))), st.none() | DISCRETE),
    st.builds(spaces.Sequence, BOXES | DISCRETE, stack=st.just(True)),
)
SPACES = st.recursive(
    SIMPLE_SPACES,
    lambda inner: st.one_of(
        st.builds(spaces.Dict, st.dictionaries(st.sampled_from(["a", "A", "b.c", "~"]), inner, min_size=1)),
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3)),
        st.builds(spaces.OneOf, st.lists(inner, min_size=1, max_size=3)),
        st.builds(spaces.Sequence, inner),
    ),
    max_leaves=4,
)

TEXT = st.text(st.sampled_from("aA~$#.\0é😀\ud83d\ude00"), max_size=3)
KEYS = st.one_of(TEXT, st.integers(2, 4), st.just(None), st.just(b"k"), st.tuples(st.integers(2, 3), TEXT))
PYTHON_SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 3),
    st.sampled_from([2**53 + 1, -(2**63), 2**64, -(10**30), 2.5j]),
    st.floats(),
    TEXT,
    st.binary(max_size=2),
)
ARRAYS = arrays.arrays(st.sampled_from(DTYPES), SHAPES)
LISTS = st.one_of(*(st.lists(kind, max_size=3) for kind in (st.integers(-3, 3), st.floats(), st.booleans(), TEXT)))


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, max_size=2).map(lambda items: [*items, "end"]),
            st.lists(inner, max_size=3).map(tuple),
            st.builds(Pair, inner, inner),
            st.dictionaries(KEYS, inner, max_size=3),
        ),
        max_leaves=5,
    )


VALUES = nested(PYTHON_SCALARS | ARRAYS | ARRAYS.map(lambda array: array[()]) | LISTS | st.frozensets(KEYS, max_size=2))
DOCUMENTS = nested(PYTHON_SCALARS | ARRAYS.filter(np.ndim) | LISTS | st.sets(KEYS, max_size=2) | st.just(7**1000))
CUTS = st.sets(st.integers(0, 11), max_size=4)


@st.composite
def samples(draw, count):
    """Samples of one space, with None on some rows."""
    space = draw(SPACES)
    space.seed(draw(st.integers(0, 99)))
    missing = draw(st.sets(st.integers(0, count), max_size=2))
    return [None if row in missing else space.sample() for row in range(count)]


def sequences(count):
    """Samples of a space, arrays that drift in dtype or in shape, or anything at all."""
    alike = st.one_of(
        st.just(VALUES),
        st.just(LISTS),
        st.sampled_from(DTYPES).map(lambda dtype: arrays.arrays(dtype, SHAPES)),
        SHAPES.map(lambda shape: arrays.arrays(st.sampled_from(DTYPES), shape)),
    )
    return samples(count) | alike.flatmap(lambda values: st.lists(values, min_size=count, max_size=count))


def live_and_finished(store, record, **options):
    """The stored run, first from its journal and then from its parts, with the book that has it."""
    project = f"p{next(_projects)}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rollbook.RollbookWarning)
        with rollbook.init(project, url=store, strict=True, **options) as run:
            record(run)
            assert run.flush()
            book = rollbook.open(store, project=project)
            yield book.run(run.id), book
    assert book.run(run.id).dropped == {}
    yield book.run(run.id), book


def row(stacked, index):
    """One entry of what `arrays` gives."""
    if isinstance(stacked, dict):
        return {key: row(part, index) for key, part in stacked.items()}
    if isinstance(stacked, tuple):
        return tuple.__new__(type(stacked), [row(part, index) for part in stacked])
    return None if stacked is None else stacked[index]


def has_none(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return value is None or any(map(has_none, parts))


def without_nones(info):
    """A key whose value is None counts as absent."""
    if isinstance(info, dict):
        return {key: without_nones(value) for key, value in info.items() if value is not None}
    if isinstance(info, (list, tuple)):
        items = list(map(without_nones, info))
        return items if isinstance(info, list) else tuple.__new__(type(info), items)
    return info


@settings(QUICK, max_examples=8)
@given(obs=sequences(12), action=sequences(12), cuts=CUTS)
def test_a_single_recorder_gives_back_any_values(store, obs, action, cuts):
    for stored, book in live_and_finished(store, lambda run: play(run, obs, action, flush_after=cuts)):
        rollout = stored.rollout(0)
        assert_same(rollout.values("obs"), obs)
        assert_same(rollout.values("action"), action)
        assert_same([step.observations.get("agent") for step in rollout], obs)
        missing = [value is None for value in obs]
        assert stored.steps()["obs"].is_null().to_pylist() == missing
        assert book.sql("select obs is null as missing from steps order by t")["missing"].to_pylist() == missing


@settings(QUICK, max_examples=8)
@given(obs=samples(6), cuts=CUTS)
def test_arrays_hold_the_samples_of_any_space(store, obs, cuts):
    for stored, _ in live_and_finished(store, lambda run: play(run, obs, flush_after=cuts)):
        found = stored.rollout(0).arrays()
        for t, (before, after) in enumerate(itertools.pairwise([*obs, obs[-1]])):
            if not has_none(before):
                assert_same(row(found["obs"], t), before, dtypes=False)
            if not has_none(after):
                assert_same(row(found["next_obs"], t), after, dtypes=False)


def batched(values):
    """As a vector env holds them: arrays within dicts and tuples where all lanes agree, and else a list."""
    first = values[0]
    if len({type(value) for value in values}) == 1:
        if isinstance(first, (np.ndarray, np.generic)) and len({(v.dtype, v.shape) for v in values}) == 1:
            return np.stack(values)
        if type(first) is dict and len({tuple(value) for value in values}) == 1:
            return {key: batched([value[key] for value in values]) for key in first}
        if isinstance(first, tuple) and first and len(set(map(len, values))) == 1:
            return tuple.__new__(type(first), [batched(list(parts)) for parts in zip(*values, strict=True)])
    return values


@settings(QUICK, max_examples=6)
@given(obs=sequences(12), lanes=st.sampled_from([1, 2, 3]), cuts=CUTS)
def test_a_vector_recorder_gives_each_lane_its_values(store, obs, lanes, cuts):
    batches = [batched(obs[start : start + lanes]) for start in range(0, 12, lanes)]

    def record(run):
        recorder = run.vector_recorder(lanes, autoreset="disabled")
        recorder.reset(batches[0])
        for t, batch in enumerate(batches):
            recorder.step(batch, batches[(t + 1) % len(batches)], 1.0, t == len(batches) - 1)
            assert t not in cuts or run.flush()

    for stored, _ in live_and_finished(store, record):
        for lane, rollout in enumerate(stored.rollouts()):
            assert_same(rollout.values("obs"), obs[lane::lanes])
            assert_same(rollout.values("action"), obs[lane::lanes])
        assert lane == lanes - 1


@settings(QUICK, max_examples=6)
@given(obs=st.dictionaries(KEYS.filter(lambda key: key is not None), sequences(5), min_size=1, max_size=3), cuts=CUTS)
def test_agents_with_different_spaces_keep_their_values(store, obs, cuts):
    def record(run):
        recorder = run.agent_recorder()
        recorder.reset({agent: values[0] for agent, values in obs.items()})
        for t in range(5):
            following = {agent: values[(t + 1) % 5] for agent, values in obs.items()}
            recorder.step({agent: values[t] for agent, values in obs.items()}, following, dict.fromkeys(obs, 1), t == 4)
            assert t not in cuts or run.flush()

    for stored, _ in live_and_finished(store, record):
        rollout = stored.rollout(0)
        assert set(rollout.agents) == set(obs)
        for agent, values in obs.items():
            assert_same(rollout.values("obs", agent), values)
            assert_same(rollout.values("action", agent), values)


INFOS = st.lists(st.dictionaries(st.sampled_from(["a", "A", "b", 2]), VALUES, max_size=3), min_size=12, max_size=12)


@settings(QUICK, max_examples=6)
@given(infos=INFOS, cuts=CUTS | st.just(range(12)), vector=st.booleans())
def test_infos_keep_every_value_while_keys_and_types_drift(store, infos, cuts, vector):
    def record(run):
        if not vector:
            return play(run, info=infos, flush_after=cuts)
        recorder = run.vector_recorder(2)
        recorder.reset([0, 0])
        for t, info in enumerate(infos):
            recorder.step([0, 0], [0, 0], 0.0, t == 11, False, [info, infos[-t]])
            assert t not in cuts or run.flush()

    expected = [without_nones(info) or None for info in infos]
    for stored, book in live_and_finished(store, record):
        assert_same(without_nones(stored.rollout(0).values("info")), expected, dtypes=False)
        missing = book.sql("select info is null as missing from steps where episode = 0 order by t")["missing"]
        assert missing.to_pylist() == [info is None for info in expected]


@settings(QUICK, max_examples=4)
@given(parts=st.lists(st.tuples(sequences(3), INFOS), min_size=2, max_size=3))
def test_writers_of_one_run_keep_their_own_types(store, parts):
    project = f"p{next(_projects)}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rollbook.RollbookWarning)
        for number, (obs, infos) in enumerate(parts):
            with rollbook.init(project, id="shared", url=store, strict=True) as run:
                play(run, obs, info=infos[:3], name=f"s{number}")
    stored = rollbook.open(store, project=project).run("shared")
    expected = [without_nones(info) or None for _, infos in parts for info in infos[:3]]
    assert stored.steps(columns=["info"])["info"].is_null().to_pylist() == [info is None for info in expected]
    for number, (obs, _) in enumerate(parts):
        assert_same(stored.rollout(0, f"s{number}").values("obs"), obs)


@pytest.mark.parametrize("later", [np.float64, str])
def test_an_episode_keeps_its_types_across_journal_segments(store, later):
    frames = [np.full(3 << 20, t, np.uint8) for t in range(7)]
    actions = [np.float32(t) for t in range(6)] + [later(6)]
    infos = [{"n": t} for t in range(6)] + [{"n": later(6.5), "last": True}]
    with rollbook.init(url=store, strict=True) as run:
        play(run, [*frames, frames[0]], [*actions, None], [*infos, None], flush_after=range(8))
    assert len({path.name for path in store.glob("default/steps/**/*.parquet")}) > 1
    rollout = rollbook.open(store).run(run.id).rollout(0)
    assert_same(rollout.values("obs")[:7], frames)
    assert_same(rollout.values("action")[:7], actions)
    assert rollout.values("info")[:7] == infos


@settings(QUICK, max_examples=6)
@given(document=DOCUMENTS, sender=KEYS, stage=KEYS)
def test_configs_params_ids_and_payloads_come_back_as_given(store, document, sender, stage):
    def record(run):
        recorder = run.agent_recorder()
        recorder.reset({"a": 0})
        recorder.annotate(params={"it": document}, env_config=document)
        recorder.step({"a": 0}, {"a": 0}, {"a": 0}, True, stage=stage, messages=[(sender, "a", document)])

    for stored, book in live_and_finished(store, record, config={"it": document}):
        rollout = stored.rollout(0)
        (message,) = rollout[0].messages
        for found in (stored.config["it"], rollout.params["it"], rollout.env_config, message.payload):
            assert canonical(found) == canonical(document)
        assert (message.sender, rollout[0].stage) == (sender, stage)
        assert book.sql("select json_valid(config) as valid from runs")["valid"].to_pylist() == [True]
