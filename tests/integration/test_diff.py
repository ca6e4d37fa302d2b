"""`diff` finds the first place at which two runs part, and claims no more than it has compared."""

import copy
import json
import random

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook.analysis import diff
from support.exactness import play

ORDER = ("obs", "action", "reward", "final_obs", "info")  # within one call


@pytest.fixture
def record(store):
    """Calls `loop` with a new run and any further arguments, and returns that run as it is stored."""

    def record(loop, *arguments, init=None, **options):
        with rollbook.init(url=store, **(init or {})) as run:
            loop(run, *arguments, **options)
        return rollbook.open(store).run(run.id)

    return record


def walk(run, episodes, changed=None, length=3, first=0, **options):
    """Episodes of one env. The action at `changed`, an episode and a `t`, is 1 and the others are 0."""
    recorder = run.recorder(**options)
    for episode in range(first, episodes):
        recorder.reset(10 * episode)
        for t in range(length):
            recorder.step(int((episode, t) == changed), 10 * episode + t + 1, 1.0, t == length - 1)


def place(found):
    return found.kind, found.episode, found.t, found.column


def vector_loop(run, mode, lanes, ends, resets, changes, flushes, seen):
    """Changes the values at `changes`, each a call, a column and a lane. `seen` gets each step's episode and `t`."""
    recorder = run.vector_recorder(lanes, autoreset=mode)
    obs, was_over = np.zeros((lanes, 2), np.float32), np.zeros(lanes, bool)
    episode, t, count = [0] * lanes, [0] * lanes, 0

    def changed(call, column):
        return np.array([(call, column, lane) in changes for lane in range(lanes)])

    for call, flags in enumerate(ends):
        if call == 0 or call in resets:
            recorder.reset(obs + changed(call, "obs")[:, None].astype(np.float32))
            t, was_over = [0] * lanes, np.zeros(lanes, bool)
        only_resets = was_over & (mode == "next_step")
        was_over = flags & ~only_resets
        for lane in np.flatnonzero(~only_resets):
            if t[lane] == 0:
                episode[lane], count = count, count + 1
            seen[call, lane] = episode[lane], t[lane], was_over[lane]
            t[lane] = 0 if was_over[lane] else t[lane] + 1
        following = obs + (changed(call + 1, "obs") & (call + 1 not in resets))[:, None].astype(np.float32)
        final = obs + changed(call, "final_obs")[:, None].astype(np.float32)
        returned = following if mode == "same_step" else np.where(was_over[:, None], final, following)
        action, reward, info = changed(call, "action") * 1, changed(call, "reward") + 1.0, changed(call, "info") * 1
        more = {"final_obs": final} if mode == "same_step" else {}
        recorder.step(action, returned, reward * ~only_resets, was_over, False, {"x": info}, **more)
        if mode == "disabled" and was_over.any():
            recorder.reset(following, mask=was_over)
        if call in flushes:
            assert run.flush()


@pytest.mark.parametrize(("mode", "seed"), [("same_step", 0), ("next_step", 0), ("next_step", 5), ("disabled", 5)])
def test_the_first_of_several_changes_is_the_one_that_happened_first_in_any_lane(record, mode, seed):
    rng, lanes, calls, seen = random.Random(f"{mode}{seed}"), 8, 260, {}
    ends = np.random.default_rng(seed).random((calls, lanes)) < np.linspace(0.01, 0.5, lanes)
    script = mode, lanes, ends, set(rng.sample(range(1, calls), seed))
    a = record(vector_loop, *script, set(), rng.sample(range(calls), 2), seen)
    near = rng.randrange(calls - 3) if seed % 2 else calls - 4
    possible = [
        (call, column, lane)
        for (call, lane), (_, _, is_last) in seen.items()
        for column in ORDER
        if near <= call < near + 3 and (is_last or column != "final_obs")
    ]
    changes = set(rng.sample(possible, 5))
    found = diff(a, record(vector_loop, *script, changes, rng.sample(range(calls), 2), {}))
    call, column, lane = min(changes, key=lambda change: (change[0], ORDER.index(change[1]), change[2]))
    assert (*place(found), found.lane) == ("value", *seen[call, lane][:2], column, lane)
    assert found.step == (call + 1) * lanes


def test_runs_that_part_for_good_are_found_where_they_began_to_and_monitors_seconds_do_not_count(record):
    def train(run, changed):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 4, vectorization_mode="sync"))
        envs, rng = run.wrap(envs), np.random.default_rng(0)
        envs.reset(seed=0)
        for call in range(300):
            envs.step(rng.integers(2, size=4) ^ (np.arange(4) == 2) * (call == changed))

    a, again, b = record(train, None), record(train, None), record(train, 200)
    seconds = [[row["episode"]["t"] for row in run.steps()["info"].drop_null().to_pylist()] for run in (a, again)]
    assert seconds[0] != seconds[1]
    assert diff(a, again) is None
    for found in (diff(a, b), diff(b, a)):
        assert (found.column, found.lane, found.step, found.a + found.b) == ("action", 2, 804, 1)
    found = diff(a, b)
    assert a.rollout(found.episode)[found.t].actions["agent"] == found.a
    assert "look at the policy" in str(found)


def test_one_action_and_one_bit_are_found_in_ten_million_steps(record):
    lanes, blocks, length = 1000, 40, 250

    def loop(run, is_changed):
        recorder = run.vector_recorder(lanes, autoreset="same_step")
        ends = np.zeros((length, lanes), bool)
        ends[-1] = True
        for block in range(blocks):
            obs, actions = np.full((length, lanes), block + 1, np.float32), np.zeros((length, lanes), np.int8)
            if is_changed and block == 2:
                actions[240, 7] = 1
            if is_changed and block == blocks - 1:
                obs.view(np.uint32)[248, 998] ^= 1
            recorder.extend(obs, actions, np.ones((length, lanes)), ends, last_obs=obs[0] + 1)

    a, b = record(loop, False), record(loop, True)
    found = diff(a, b)
    assert (*place(found), found.a, found.b) == ("value", 2_007, 240, "action", 0, 1)
    found = diff(a, b, ignore="action")
    assert (*place(found), found.a, found.b) == ("value", 39_998, 248, "obs", 40, np.nextafter(np.float32(40), 41))
    assert (found.step, found.steps_compared > 9_990_000) == (9_999_000, True)


IMAGE = np.zeros((40, 40, 3), np.uint8)
SPOTTED = IMAGE.copy()
SPOTTED[3, 5, 1] = 1
LARGE = np.zeros(5000, np.float32)


@pytest.mark.parametrize(
    ("usual", "odd", "path", "element", "detail"),
    [
        ({"image": IMAGE, "goal": "up"}, {"image": SPOTTED, "goal": "up"}, "obs/image", (3, 5, 1), "1 of 4,800"),
        ({"image": IMAGE, "goal": "up"}, {"image": IMAGE, "goal": "on"}, "obs/goal", None, "values differ"),
        ({"x": 1}, {"x": 1, "y": 2}, "obs/y", None, "only B"),
        ((1, (2.0, np.nan)), (1, (2.0, 3.0)), "obs/1/1", None, "values differ"),
        (LARGE, LARGE + (np.arange(5000) > 4997).astype(np.float32), "obs", (4998,), "2 of 5,000"),
        (np.ones(2, np.float32), np.ones(2), "obs", None, "float32 and float64"),
        (np.ones((2, 3)), np.ones((3, 2)), "obs", None, "(2, 3) and (3, 2)"),
        (np.ones(2), np.ones(3), "obs", None, "(2,) and (3,)"),
        (0.0, -0.0, "obs", None, "values differ"),
        (2**62, 2**62 + 1, "obs", None, "values differ"),
        ([1, "a", {2}], [1, "a", {3}], "obs/2", None, "values differ"),
        (1, "1", "obs", None, "values differ"),
        (1, None, "obs", None, "only A"),
    ],
)
def test_a_difference_names_its_key_and_element(record, usual, odd, path, element, detail):
    a, b = record(play, [usual] * 4), record(play, [usual, usual, odd, usual], flush_after=[0])
    found = diff(a, b)
    assert (*place(found), found.path, found.element) == ("value", 0, 2, "obs", path, element)
    assert detail in found.detail and detail in str(found)
    assert path == "obs" or diff(a, b, ignore=path) is None


def test_values_that_were_stored_in_other_types_are_the_same(record):
    obs = [np.array([np.nan]), np.ones(2), "text", np.ones(3), None, {"a": 1}]
    info = [{"x": 1}, {"x": np.float32(0.1), "y": [1]}, {"x": "far"}, {"x": 0.25, "y": [1, 2]}, None, {"x": np.nan}]
    a = record(play, obs, info=info, reward=[np.nan] * 6)
    assert diff(a, record(play, obs, info=info, reward=[np.nan] * 6, flush_after=range(6))) is None
    info[3] = {"x": 0.25, "y": [1, 3]}
    found = diff(a, record(play, obs, info=info, reward=[np.nan] * 6))
    assert (found.t, found.path, found.a, found.b) == (3, "info/y", [1, 2], [1, 3])


@pytest.mark.parametrize(
    ("usual", "odd", "path"),
    [
        ({"jump": {}}, {"wait": {}}, "action/jump"),
        ({"jump": None}, {"wait": None}, "action/jump"),
        ((1, None), (1,), "action"),
        ({}, None, "action"),
        ([2**63 + 1, -1], [2**63 + 2, -1], "action/0"),
    ],
)
def test_values_that_differ_only_in_empty_keys_or_far_digits_are_not_the_same(record, usual, odd, path):
    a, b = record(play, action=[usual] * 3), record(play, action=[usual, odd, usual])
    for found in (diff(a, b), diff(b, a, atol=0)):
        assert (found.t, found.path) == (1, path)
    assert diff(a, record(play, action=[usual] * 3, flush_after=[0])) is None


def test_a_whole_number_in_an_info_is_not_rounded_to_meet_one_that_was_widened(record):
    a, b = (record(play, info=[{"x": 0.5}, {"x": 2**53 + last}], flush_after=[0] * last) for last in (0, 1))
    assert place(diff(a, b)) == ("value", 0, 1, "info")


def test_a_tolerance_covers_floats_and_dtypes_but_no_whole_number_nan_or_infinity(record):
    a = record(play, [np.float32(100), 1.0, np.inf, 1.0], action=[0, 0, 0, 1])
    b = record(play, [100.0, 1.01, 1e300, np.nan], action=[0, 0, 1, 1])
    assert diff(a, b).t == 0
    assert [diff(a, b, atol=0).t, diff(a, b, atol=0.005).t, diff(a, b, rtol=0.005).t] == [1, 1, 1]
    assert place(diff(a, b, atol=0.005, rtol=0.006)) == place(diff(a, b, rtol=5)) == ("value", 0, 2, "obs")
    assert place(diff(a, b, atol=5, ignore="obs")) == ("value", 0, 2, "action")


def test_only_a_monitors_seconds_are_left_out_of_an_info(record):
    def infos(seconds, t=0, score=1):
        return [{"stats": {"r": score, "l": 1, "t": seconds}}, {"stats": {"t": t}}]

    a = record(play, info=infos(0.1))
    assert diff(a, record(play, info=infos(0.2))) is None
    assert diff(a, record(play, info=infos(0.2, score=2))).path == "info/stats/r"
    assert diff(a, record(play, info=infos(0.2, t=1))).path == "info/stats/t"


def test_what_the_policy_attached_comes_before_its_action_and_a_resets_info_before_both(record):
    def loop(run, level, value):
        recorder = run.recorder()
        recorder.reset(0, {"level": level})
        recorder.attach(value=value)
        recorder.step(int(value), 0, np.array([1.0, value]), True)

    a, b = record(loop, 1, 1.0), record(loop, 2, 2.0)
    ignored = ["info", "extras", "action"]
    paths = [diff(a, b, ignore=ignored[:count]).path for count in range(4)]
    assert paths == ["reset_info/level", "extras/value", "action", "reward_vector"]


def test_a_run_that_is_only_longer_is_told_from_one_that_was_reset_elsewhere(record):
    def loop(run, lengths):
        recorder = run.recorder()
        for length in lengths:
            recorder.reset(0)
            for t in range(length):
                recorder.step(0, t + 1, 1.0, t == 4)

    a = record(loop, [5, 5, 5])
    for lengths, episode, t in (([5, 2], 1, 2), ([5, 5], 2, 0)):
        b = record(loop, lengths)
        assert (*place(found := diff(a, b)), found.longer) == ("longer", episode, t, None, "a")
        assert (found.steps_compared, found.step, diff(b, a).longer) == (sum(lengths), sum(lengths) + 1, "b")
    assert (*place(found := diff(a, record(loop, [5, 2, 5]))), found.a, found.b) == (
        "value",
        1,
        2,
        "reset",
        False,
        True,
    )


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_longer_vector_run_goes_on_at_the_step_after_the_others_last(record, mode):
    ends, seen = np.random.default_rng(0).random((60, 5)) < 0.2, {}
    a = record(vector_loop, mode, 5, ends[:41], (), (), (), {})
    found = diff(a, record(vector_loop, mode, 5, ends, (), (), (), seen))
    first = min(key for key in seen if key[0] == 41)
    assert (found.kind, found.longer, found.episode, found.t, found.step) == ("longer", "b", *seen[first][:2], 210)
    found = diff(a, record(vector_loop, mode, 4, ends[:, :4], (), (), (), {}))
    assert (found.column, found.a, found.b, found.setup["streams/env/lanes"]) == ("lanes", 5, 4, (5, 4))


@pytest.mark.parametrize(("in_training", "first"), [((1, 2), "train"), ((2, 0), "eval")])
def test_among_streams_the_first_is_the_earliest_on_the_clock(record, in_training, first):
    def loop(run, changed):
        recorder = run.recorder(name="train")
        for episode in range(4):
            recorder.reset(0)
            for t in range(3):
                recorder.step(int(changed and (episode, t) == in_training), 0, 1.0, t == 2)
            walk(run, 2, (1, 0) if changed and episode in (1, 3) else None, name="eval", phase="eval")

    a, b = record(loop, False), record(loop, True)
    found = diff(a, b)
    assert (found.stream_name, found.step) == (
        first,
        3 * in_training[0] + in_training[1] + 1 if first == "train" else 6,
    )
    found = diff(a, b, stream="eval")
    assert (found.step, found.notes) == (
        6,
        (f"that is number 2 of 4 streams of its name, and has the id {found.stream}",),
    )


def test_envs_that_train_side_by_side_are_put_in_order(record):
    def loop(run, changes):
        recorders = {length: run.recorder(name=f"of {length}") for length in (40, 4)}
        for call in range(40):
            for length, recorder in recorders.items():
                if call % length == 0:
                    recorder.reset(0)
                recorder.step(int(changes.get(length) == call), 0, 1.0, call % length == length - 1)

    a = record(loop, {})
    assert diff(a, record(loop, {40: 5, 4: 7})).stream_name == "of 40"
    assert diff(a, record(loop, {40: 7, 4: 5})).stream_name == "of 4"


def test_workers_are_paired_by_their_seeds_whichever_started_first(store):
    for id, seeds in (("a", (1, 2)), ("b", (2, 1))):
        for seed in seeds:
            with rollbook.init(url=store, id=id) as run:
                recorder = run.recorder()
                recorder.reset(seed, seed=seed)
                recorder.step(0, 0, 1.0, True)
    assert diff(*rollbook.open(store).runs()) is None


MARKET = [
    {"action": {"ann": 1, 7: 1}, "obs": {"ann": 1, 7: 1}, "reward": {}, "terminated": {}, "stage": "bid"},
    {"action": {7: 2}, "obs": {"new": 0}, "reward": {"ann": 1}, "terminated": {}, "messages": [(7, "ann", [1.0])]},
    {"action": {"new": 3}, "obs": {"ann": 2}, "reward": {}, "terminated": {"ann": True}},
    {"action": {7: 2}, "obs": {7: 5}, "reward": {}, "terminated": True},
]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({1: {"reward": {"ann": 2}}, 0: {"action": {"ann": 1, 7: 0}}}, (0, 7, "action", 1, 0)),
        ({1: {"reward": {"ann": 2}, "action": {7: 0}}}, (1, 7, "action", 2, 0)),
        ({0: {"stage": "ask"}}, (0, "ann", "stage", "bid", "ask")),
        ({1: {"obs": {"new": 0, "more": 0}}}, (2, "more", "agent", None, "more")),
        ({1: {"messages": [(7, "ann", [2.0])]}}, (1, None, "messages/payload", [1.0], [2.0])),
        ({1: {"messages": []}}, (1, None, "messages", (7, "ann", [1.0]), None)),
        ({2: {"obs": {"ann": 3}}, 3: {"action": {7: 0}}}, (2, "ann", "final_obs", 2, 3)),
        ({2: {"terminated": {}}}, (2, "ann", "agent", "ann", None)),
        ({2: {"terminated": {}, "action": {"new": 4}}}, (2, "new", "action", 3, 4)),
    ],
)
def test_agents_that_come_and_go_are_compared_step_by_step(record, changes, expected):
    def loop(run, changes):
        recorder = run.agent_recorder()
        for episode in range(3):
            recorder.reset({"ann": 0, 7: 0})
            for t, step in enumerate(copy.deepcopy(MARKET)):
                recorder.step(**step | (changes.get(t, {}) if episode else {}))

    found = diff(record(loop, {}), record(loop, changes))
    assert (found.episode, found.t, found.agent, found.path, found.a, found.b) == (1, *expected)
    assert found.step == 5 + found.t


def test_an_idle_agents_last_observation_and_a_step_of_no_agent_lie_where_they_happened(record):
    def loop(run, action, stage):
        recorder = run.agent_recorder()
        recorder.reset({"idle": 0, "busy": 0})
        recorder.step({"idle": 0}, {}, {}, {})
        recorder.step({"busy": action}, {"idle": action}, {}, {})
        recorder.reset({})
        recorder.step({}, {}, {}, {}, stage=stage)

    a = record(loop, 0, "night")
    assert place(diff(a, record(loop, 1, "night"))) == ("value", 0, 1, "action")
    assert place(diff(a, record(loop, 0, "day"))) == ("value", 1, 0, "stage")


def test_sampled_runs_are_compared_where_both_have_steps_and_are_never_called_the_same(record):
    whole, sampled = record(walk, 20), record(walk, 20, sample=0.5)
    kept = sampled.episodes(has_steps=True)["episode"].to_pylist()
    found = diff(whole, sampled)
    assert (found.kind, found.steps_compared) == ("incomplete", 3 * len(kept))
    assert f"steps of {20 - len(kept)} lives were not kept" in str(found)
    assert found.setup == {"streams/env/sample": (1.0, 0.5)}
    assert diff(sampled, sampled).kind == "incomplete"
    assert place(diff(sampled, record(walk, 20, (kept[-1], 1)))) == ("value", kept[-1], 1, "action")
    found = diff(whole, record(walk, 20, length=4, sample=0))
    assert (*place(found), found.a, found.b) == ("value", 0, None, "length", 3, 4)
    a, b = (record(play, reward=[reward] * 4, sample=0) for reward in (1.0, 1.25))
    assert ((found := diff(a, b)).column, found.a, found.b) == ("total_reward", 4, 5)
    assert diff(a, b, atol=0.25).kind == "incomplete"
    blind = record(walk, 1, obs=False)
    assert (diff(blind, blind).kind, diff(blind, blind, ignore="obs")) == ("incomplete", None)


def test_runs_without_steps_are_not_the_same_and_still_show_their_set_up(record):
    a, b = (record(lambda run: run.log({"loss": 1}), init={"config": {"seed": seed}}) for seed in (0, 1))
    for other in (a, b, record(walk, 1)):
        found = diff(a, other)
        assert (found.kind, found.steps_compared) == ("incomplete", 0)
        assert "No steps could be compared" in str(found) and "A has no steps" in found.notes
    assert diff(a, b).setup == {"config/seed": (0, 1)}


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
def test_values_that_both_runs_lost_are_not_taken_to_agree(record):
    found = diff(record(play, reward=["much"]), record(play, reward=["little"]))
    assert (found.kind, found.notes[0]) == ("incomplete", "A could not record some values: rewards (1)")


def test_the_open_episodes_of_a_live_run_are_compared_in_order(record, store):
    ends, seen = np.zeros((30, 3), bool), {}
    ends[[4, 9], 0] = ends[2, 1] = True
    a = record(vector_loop, "next_step", 3, ends, (), (), (), seen)
    for changes, calls in ((set(), 20), (set(), 30), ({(15, "action", 2), (14, "reward", 0)}, 20)):
        with rollbook.init(url=store) as run:
            recorders = []
            run.vector_recorder = lambda *given, make=run.vector_recorder, kept=recorders, **options: (
                kept.append(make(*given, **options)) or kept[0]  # one that is dropped would be closed
            )
            vector_loop(run, "next_step", 3, ends[:calls], (), changes, [calls - 1], {})
            live = rollbook.open(store).run(run.id)
            found = diff(live, a)
            assert "A is still running" in found.notes
            if changes:
                assert place(found) == place(diff(live, a)) == ("value", *seen[14, 0][:2], "reward")
            else:
                assert (found.kind, found.steps_compared) == ("longer" if calls == 20 else "incomplete", 3 * calls - 3)


@pytest.mark.parametrize("checkpoint", [0, 2])
def test_a_resumed_run_is_compared_as_one_run_without_what_it_superseded(record, checkpoint):
    whole = record(walk, 6)
    for id, changed in (("faithful", None), ("astray", (4, 1))):
        record(walk, 4, (3, 0), init={"id": id})
        resumed = record(walk, 6, changed, first=checkpoint, init={"id": id, "resume_step": 3 * checkpoint})
        found = diff(whole, resumed)
        assert found is None if changed is None else place(found) == ("value", 4, 1, "action")
    assert found.setup == {"resume_step": (None, 3 * checkpoint)}
    assert (diff(resumed, whole).episode, diff(resumed, whole).step) == (4 - checkpoint, 14)


def test_a_stream_that_one_run_lacks_is_not_overlooked(record):
    def loop(run, *names):
        for name in names:
            walk(run, 1, name=name, phase=name)

    a, b, c = record(loop, "train"), record(loop, "train", "eval"), record(loop, "train", "test")
    assert (diff(a, b).longer, diff(a, b).stream_name, diff(b, c).kind) == ("b", "eval", "incomplete")
    assert diff(b, c, stream="train") is None
    assert diff(a, record(walk, 1, name="renamed")) is None
    with pytest.raises(rollbook.RollbookError, match=r"no steps in a stream named 'eval'; it has 'train'"):
        diff(a, b, stream="eval")


def test_the_set_up_has_the_config_the_commit_the_versions_and_the_seeds(record, monkeypatch, tmp_path):
    def loop(run, seed):
        env = run.wrap(gym.make("CartPole-v1"))
        env.reset(seed=seed)
        env.step(0)

    a = record(loop, 0, init={"config": {"net": {"lr": 0.1, "size": 2}, "gamma": np.nan}})
    monkeypatch.setattr(gym, "__version__", "0.1")
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "HEAD").write_text("ab" * 20)
    monkeypatch.chdir(tmp_path)
    b = record(loop, 1, init={"config": {"net": {"lr": 0.2, "size": 2}, "gamma": np.nan, "new": True}})
    found = diff(a, b)
    assert (found.setup.pop("git_commit")[1], found.setup.pop("versions/gymnasium")[1]) == ("ab" * 20, "0.1")
    assert found.setup == {"config/net/lr": (0.1, 0.2), "config/new": (None, True), "streams/env/seed": (0, 1)}
    assert (*place(found), found.element) == ("value", 0, 0, "obs", (0,))


def lakes(run, steps, *lanes):
    """Each lane is a function that wraps its env, and the env's arguments."""
    makers = [lambda wrap=wrap, given=given: wrap(gym.make("FrozenLake-v1", **given)) for wrap, given in lanes]
    envs = run.wrap(gym.vector.SyncVectorEnv(makers))
    envs.reset(seed=0)
    for _ in range(steps):
        envs.step([0] * len(lanes))


def test_the_set_up_has_the_arguments_of_envs_and_wrappers_by_lane(record):
    def bare(env):
        return env

    def limited(steps):
        return lambda env: gym.wrappers.TimeLimit(env, steps)

    def setup(a, b):
        return diff(record(lakes, 1, *a), record(lakes, 2, *b)).setup

    usual, firm = (bare, {"is_slippery": True}), (bare, {"is_slippery": False, "max_episode_steps": 7})
    assert setup([usual, firm], [usual, firm]) == {}
    changes = {"kwargs/is_slippery": (True, False), "wrappers/TimeLimit/max_episode_steps": (100, 7)}
    assert setup([usual] * 2, [firm] * 2) == {f"streams/env/{key}": pair for key, pair in changes.items()}
    assert setup([usual] * 3, [usual, firm, firm]) == {f"streams/env/lane/1/{key}": two for key, two in changes.items()}
    assert setup([(limited(5), {})], [(limited(6), {})]) == {
        "streams/env/wrappers/TimeLimit#2/max_episode_steps": (5, 6)
    }
    assert setup([usual] * 2, [usual, (limited(5), usual[1])]) == {
        "streams/env/lane/1/wrappers": (["TimeLimit"], ["TimeLimit", "TimeLimit"]),
        "streams/env/lane/1/wrappers/TimeLimit#2/max_episode_steps": (None, 5),
    }


@pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")
def test_the_set_up_shows_no_secret_of_an_env_and_needs_no_spec(record):
    def loop(run, **arguments):
        spec = gym.envs.registration.EnvSpec("Any-v0", lambda **_: gym.make("CartPole-v1").unwrapped)
        env = run.wrap(gym.make(spec, **arguments))
        env.reset(seed=0)
        env.step(len(arguments) % 2)

    plain, odd = record(loop, hook=1), record(loop, hook=object(), api_key="hunter2")
    assert diff(plain, odd).setup == {
        "streams/env/kwargs/api_key": (None, "***"),
        "streams/env/kwargs/hook": (1, "(not kept)"),
    }
    assert not [key for key in diff(plain, record(walk, 1)).setup if "kwargs" in key]


def test_long_values_are_shown_where_they_part_and_none_is_as_nothing(record):
    def config(odd):
        return {"text": "x" * 500 + f"<{odd}>" + "y" * 500, "weights": np.append(np.zeros(300), odd)}

    a = record(walk, 1, init={"config": config(7)})
    found = diff(a, record(walk, 2, init={"config": config(8) | {"unset": None}}))
    assert list(found.setup) == ["config/text", "config/weights"]
    assert all(part in str(found) for part in ("x<7>y", "x<8>y", "0.0, 7.0] in A", "0.0, 8.0] in B"))
    assert max(map(len, str(found).splitlines())) < 500


def test_the_command_says_it_in_words_in_json_and_in_its_status(url, command, tmp_path):
    runs = {"a": (3,), "same": (3,), "astray": (3, (1, 2)), "long": (4,), "empty": (0,)}
    for name, arguments in runs.items():
        with rollbook.init(url=url, name=name, config={"note": f"{name}\x1b[2J"}) as run:
            walk(run, *arguments)
    answers = {name: command("diff", "a", name, "--url", url) for name in (*runs, "absent")}
    assert [status for status, _, _ in answers.values()] == [0, 0, 3, 4, 5, 1]
    assert "The runs are the same in all 9 steps" in answers["same"][1] and "config/note" in answers["same"][1]
    assert "part at stream 'env', episode 1, t 2" in answers["astray"][1] and "\x1b" not in answers["astray"][1]
    assert "B is only longer" in answers["long"][1]
    found = json.loads(command("diff", "a", "astray", "--url", url, "--json")[1])
    assert [found[key] for key in ("kind", "episode", "t", "column", "a", "b")] == ["value", 1, 2, "action", 0, 1]
    assert command("diff", "a", "astray", "--url", url, "--ignore", "action")[0] == 0
    for wrong in (["--atol", "-1"], ["--rtol", "nan"], ["--ignore", "infos"], ["--stream", ""]):
        assert command("diff", "a", "same", "--url", url, *wrong)[0] == 2
    with rollbook.init(url=tmp_path / "other", name="a") as run:
        walk(run, 2)
    assert command("diff", "a", "a", "--url", url, "--url-b", tmp_path / "other")[0] == 4


def test_wrong_arguments_are_named(record):
    a = record(walk, 1)
    with pytest.raises(TypeError, match="two stored runs, not str"):
        diff(a, "b")
    with pytest.raises(TypeError, match="atol must be a number"):
        diff(a, a, atol="1e-6")
