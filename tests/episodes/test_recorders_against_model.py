"""Generated loops, cut into batches at generated points, are stored as a plain model says."""

import dataclasses
import itertools
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from support.episode_model import LOST, AgentModel, LaneModel, assert_stored_as_modelled

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.RollbookWarning")

# Hypothesis chooses the calls and their order. Each call's values come from a seed, which is far cheaper to generate.
SEEDS = st.integers(0, 2**16)
CUTS = ["summary", "summary", "done", "flush"]
LANE_CALLS = ["step"] * 14 + ["reset"] * 2 + ["annotate"] * 4 + ["close", "extend", "timed", "timed", *CUTS]
AGENT_CALLS = ["step"] * 14 + ["reset"] * 2 + ["annotate"] * 4 + ["close", "timed", "timed", *CUTS]
PHASES = st.sampled_from(["train", "train", "eval"])
IDS = ["a", "~a", 7, ("car", 2), 2.5, "../b"]


def calls_of(names):
    return st.lists(st.tuples(st.sampled_from(names), SEEDS), min_size=15, max_size=50)


def cut(name, run, recorder, model):
    if name == "summary":
        assert dataclasses.asdict(recorder.summary()) == model.summary()
    elif name == "done":
        assert recorder.done == model.done
    else:
        assert run.flush()


def some_annotation(rng, teams):
    choices = {
        "params": {"size": int(rng.integers(9))},
        "repeat": int(rng.integers(9)),
        "env_config": ["map", int(rng.integers(9))],
        "metrics": {"profit": float(rng.integers(9))},
        "win": bool(rng.integers(2)),
        "team_ranking": rng.permutation(len(teams)).tolist() if teams else None,
    }
    return {key: value for key, value in choices.items() if rng.random() < 0.4}


def some_info(rng, teams, keys):
    choices = {
        "cost": float(rng.integers(8)) / 4,
        "hit": bool(rng.integers(2)),
        "word": f"w{rng.integers(3)}",
        "deep": {"n": int(rng.integers(5))},
        "win": bool(rng.integers(2)),
        "episode": {"r": rng.integers(100).item() + 0.125, "l": int(rng.integers(100))},
        "team_ranking": rng.permutation(len(teams)).tolist() if teams else None,
    }
    games = {"points": float(rng.integers(50)), "over": rng.random() < 0.4} if "points" in keys else {}
    return {key: choices[key] for key in keys if choices.get(key) is not None and rng.random() < 0.5} | games


INFO_KEYS = st.lists(st.sampled_from(["cost", "hit", "word", "deep", "win", "episode", "team_ranking"]), unique=True)


def masked(infos):
    """Infos by lane, as Gymnasium's vector envs give them."""
    arrays = {}
    for key in dict.fromkeys(itertools.chain(*infos)):
        example = next(info[key] for info in infos if key in info)
        if isinstance(example, dict):
            arrays[key] = masked([info.get(key, {}) for info in infos])
        else:
            dtype = object if isinstance(example, (str, list)) else np.asarray(example).dtype
            arrays[key] = np.zeros((len(infos), *getattr(example, "shape", ())), dtype)
            for lane, info in enumerate(infos):
                if key in info:
                    arrays[key][lane] = info[key]
        arrays[f"_{key}"] = np.array([key in info for info in infos])
    return arrays


class LaneLoop:
    """Makes each call on a single or a vector recorder, and on the model."""

    def __init__(self, recorder, model, single, by_agent, team_rewards, info_keys, ends, acts):
        self.recorder, self.model, self.single, self.by_agent = recorder, model, single, by_agent
        self.team_rewards, self.info_keys, self.ends, self.acts = team_rewards, info_keys, ends, acts
        self.lanes, self.agents = self.shape = (len(model.lanes), len(model.agents))
        self.limit, self.loses_rewards = 4, False
        self.counter = itertools.count()
        self.nothing = [[None] * self.agents] * self.lanes

    def reset(self, rng):
        obs, (infos, shared) = self.obs(), self.infos(rng, ["word"])
        first = int(rng.integers(100))
        seed, seeds = [(None, [None] * self.lanes), (first, list(range(first, first + self.lanes)))][rng.integers(2)]
        if self.single:
            self.recorder.reset(self.given(obs), infos[0], seed=seed)
            mask = None
        else:
            if rng.random() < 0.3:
                seed = seeds = [2**64 - 1 - lane if lane % 2 else None for lane in range(self.lanes)]
            mask = rng.random(self.lanes) < 0.5 if rng.random() < 0.6 else None
            self.recorder.reset(self.given(obs), self.batched(rng, infos), seed=seed, mask=mask)
        self.model.reset(obs.tolist(), shared, seeds, mask)

    def timed(self, rng):
        """An episode under the loop's own time limit."""
        self.reset(rng)
        ends, self.ends = self.ends, 0
        for _ in range(self.limit):
            self.step(rng)
        self.ends = ends
        self.reset(rng)

    def step(self, rng):
        arguments, expected = self.transition(rng)
        infos, shared = self.infos(rng, self.info_keys)
        active, finals, reset_infos, extra = [True] * self.lanes, self.nothing, self.nothing, {}
        info = infos[0] if self.single else self.batched(rng, infos)
        if not self.single and rng.random() < 0.3:
            extra["active"] = active = (rng.random(self.lanes) < 0.6).tolist()
        style = rng.integers(4) if self.model.autoreset == "same_step" else 0
        style = 1 if self.model.autoreset is None and rng.random() < 0.1 else style
        if style:
            ended = (np.array(expected[3]) | np.array(expected[4])).all(axis=1)
            final = self.obs()
            finals, own = final.tolist(), list(self.given(final))
            if style == 1:
                extra["final_obs"] = self.given(final)
            elif style == 2:
                info = [
                    each | {"terminal_observation": own[at]} if ended[at] else each for at, each in enumerate(infos)
                ]
            elif ended.any():
                resets, reset_infos = self.infos(rng, ["word"])
                info = masked([{**resets[at], "final_info": infos[at]} if ended[at] else infos[at] for at in self.each])
                info["final_obs"], info["_final_obs"] = np.full(self.lanes, None), ended
                for lane in np.flatnonzero(ended):
                    info["final_obs"][lane] = own[lane]
        self.recorder.step(*arguments, info, **extra)
        self.model.step(*expected, shared, active, finals, reset_infos, type(info) is dict and not style)

    def extend(self, rng):
        if self.single:
            return
        first, steps = self.obs(), []
        self.model.observe(first.tolist())
        for _ in range(rng.integers(1, 5)):
            (arguments, expected), final = self.transition(rng, regular=True), self.obs()
            infos, shared = self.infos(rng, self.info_keys)
            steps.append((*arguments, self.given(final), self.batched(rng, infos)))
            self.model.step(*expected, shared, [True] * self.lanes, final.tolist(), self.nothing)
        *arrays, infos = zip(*steps, strict=True)
        action, following, reward, terminated, truncated, finals = map(np.array, arrays)
        obs = np.concatenate([[self.given(first)], following[:-1]])
        self.recorder.extend(
            obs, action, reward, terminated, truncated, last_obs=following[-1], final_obs=finals, info=list(infos)
        )

    def annotate(self, rng):
        lane = None if self.single or rng.random() < 0.4 else int(rng.integers(self.lanes))
        lanes = self.each if lane is None else [lane]
        arguments = some_annotation(rng, self.model.teams)
        ended = rng.random() < 0.5 and self.model.can_annotate_ended(lanes)
        self.recorder.annotate(**arguments, ended=ended, **({} if lane is None else {"lane": lane}))
        self.model.annotate(arguments, ended, lanes)

    def close(self, rng):
        self.recorder.close()
        self.model.close()

    @property
    def each(self):
        return range(self.lanes)

    def obs(self):
        return np.array([next(self.counter) for _ in range(self.lanes * self.agents * 2)]).reshape(*self.shape, 2)

    def given(self, array):
        return array[0, 0] if self.single else array if self.by_agent else array[:, 0]

    def transition(self, rng, regular=False):
        """The first five arguments of a step, for the recorder and for the model."""
        action, obs, reward = rng.integers(9, size=self.shape), self.obs(), rng.integers(-8, 8, self.shape) / 4
        if not self.model.named and rng.random() < 0.5:
            reward *= 0
        flags = [np.repeat(rng.random((self.lanes, 1)) < self.ends, self.agents, axis=1) for _ in range(2)]
        arguments = list(map(self.given, (action, obs, reward, *flags)))
        if self.by_agent and not regular and rng.random() < 0.5:
            arguments[3:] = [each[:, 0] for each in flags]
        elif self.by_agent:
            arguments[3:] = flags = [each | (rng.random(self.shape) < 0.2) for each in flags]
        if self.team_rewards:
            arguments[2] = by_team = rng.integers(8, size=(self.lanes, len(self.model.teams))) / 4
            teams = list(self.model.teams.values())
            reward = by_team[:, [[agent in team for team in teams].index(True) for agent in self.model.agents]]
        expected = [value.tolist() for value in (action, obs, reward, *flags)]
        for index, share in enumerate([1 - self.acts, 0.05, 0.1]):
            if not regular and rng.random() < share:
                arguments[index], expected[index] = None, self.nothing
        if self.loses_rewards and not regular and rng.random() < 0.1:
            arguments[2], expected[2] = "much", [[LOST] * self.agents] * self.lanes
        return arguments, expected

    def infos(self, rng, keys):
        """Each lane's info, and each of its agents' share of it."""
        infos = [some_info(rng, self.model.teams, keys) for _ in self.each]
        shared = [[dict(info) for _ in range(self.agents)] for info in infos]
        for info, shares in zip(infos, shared, strict=True):
            if self.by_agent and "cost" in info:
                info["cost"] = rng.integers(8, size=self.agents) / 4
                for share, cost in zip(shares, info["cost"].tolist(), strict=True):
                    share["cost"] = cost
            if "team_ranking" in info and len(keys) % 2:
                info["team_ranking"] = np.array(info["team_ranking"])
        return infos, shared

    def batched(self, rng, infos):
        return infos if rng.random() < 0.5 else masked(infos)


def play(calls, begin, strict=True):
    """`begin(run)` gives the recorder, the model, and what makes a call on both."""
    with tempfile.TemporaryDirectory() as store:
        with rollbook.init(url=store, strict=strict) as run:
            recorder, model, loop = begin(run)
            for name, seed in calls:
                if name in CUTS:
                    cut(name, run, recorder, model)
                else:
                    getattr(loop, name)(np.random.default_rng(seed))
                    if seed % 4 == 0:
                        cut(CUTS[seed // 4 % 3], run, recorder, model)
                assert run.step == model.clock
            cut("done", run, recorder, model)
            cut("summary", run, recorder, model)
        model.close()
        assert_stored_as_modelled(store, run.id, model)


LOOPS = {
    "calls": calls_of(LANE_CALLS),
    "phase": PHASES,
    "info_keys": INFO_KEYS,
    "ends": st.sampled_from([0.15, 0.05, 0.5]),
    "acts": st.sampled_from([1, 0.5, 0]),
}


@settings(max_examples=20)
@given(quota=st.none() | st.integers(1, 3), has_team=st.booleans(), **LOOPS)
def test_a_single_loop_is_stored_as_it_happened(calls, phase, info_keys, ends, acts, quota, has_team):
    def begin(run):
        teams = {"others": [], "us": ["agent"]} if has_team else None
        recorder = run.recorder(phase=phase, teams=teams, episodes_per_lane=quota)
        model = LaneModel(1, ["agent"], "disabled", phase, teams, quota and [quota], starts_again=False)
        return recorder, model, LaneLoop(recorder, model, True, False, False, info_keys, ends, acts)

    play(calls, begin)


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled", None])
@settings(max_examples=14)
@given(
    lanes=st.integers(1, 4),
    agents=st.integers(0, 3),
    teamwork=st.sampled_from([None, "some", "all", "rewards"]),
    quotas=st.none() | st.lists(st.integers(0, 3), min_size=4, max_size=4),
    **LOOPS,
)
def test_a_vector_loop_is_stored_as_it_happened(
    autoreset, calls, phase, info_keys, ends, acts, lanes, agents, teamwork, quotas
):
    def begin(run):
        ids, limits = IDS[1 : agents + 1] or ["agent"], quotas and quotas[:lanes]
        teams = teamwork and {"red": ids[1 : 2 if teamwork == "some" else None], "blue": ids[:1]}
        recorder = run.vector_recorder(
            lanes,
            agents=ids if agents else None,
            autoreset=autoreset,
            team_rewards=teamwork == "rewards",
            phase=phase,
            teams=teams,
            episodes_per_lane=limits,
        )
        model = LaneModel(lanes, ids, autoreset, phase, teams, limits, starts_again=True)
        return recorder, model, LaneLoop(recorder, model, False, agents, teamwork == "rewards", info_keys, ends, acts)

    play(calls, begin, strict=autoreset is not None)


@settings(max_examples=12)
@given(
    calls=calls_of(LANE_CALLS),
    lanes=st.integers(1, 3),
    autoreset=st.sampled_from(["same_step", "next_step", "disabled"]),
    options=st.sampled_from([{"raw_reward": "points", "game_over": "over"}, {"raw_reward": "points"}, {}]),
)
def test_games_and_lost_rewards_are_scored_as_it_happened(calls, lanes, autoreset, options):
    def begin(run):
        recorder = run.vector_recorder(lanes, autoreset=autoreset, **options)
        model = LaneModel(lanes, ["agent"], autoreset, "train", None, None, starts_again=True)
        model.raw_key, model.over_key = options.get("raw_reward"), options.get("game_over")
        loop = LaneLoop(recorder, model, False, 0, False, ["points"], 0.3, 1)
        loop.loses_rewards = True
        return recorder, model, loop

    play(calls, begin, strict=False)


class AgentLoop:
    """Makes each call on an agent recorder, and on the model."""

    def __init__(self, recorder, model, ids, busy, info_keys, acts):
        self.recorder, self.model, self.ids, self.busy = recorder, model, ids, busy
        self.info_keys, self.acts = info_keys, acts
        self.counter = itertools.count()

    def reset(self, rng):
        obs, infos = self.some(rng, self.obs), self.some(rng, lambda: some_info(rng, None, ["word", "deep"]))
        seed = int(rng.integers(9)) if rng.random() < 0.5 else None
        self.recorder.reset(obs, infos, seed=seed)
        self.model.reset(obs, infos, seed)

    def timed(self, rng):
        """An episode under the loop's own time limit."""
        self.reset(rng)
        for _ in range(4):
            self.step(rng)
        self.reset(rng)

    def step(self, rng):
        action = self.some(rng, lambda: int(rng.integers(3))) if self.acts else {}
        reward = self.some(rng, lambda: int(rng.integers(-4, 4)) / 4)
        flags = [self.some(rng, lambda: rng.random() < 0.2) | {"__all__": rng.random() < 0.06} for _ in range(2)]
        infos = self.some(rng, lambda: some_info(rng, self.model.teams, self.info_keys))
        arguments = (action, self.some(rng, self.obs), reward, *flags, infos)
        stage = [None, "bid", ("round", 2)][rng.integers(3)]
        messages = [(self.ids[0], self.ids[-1], {"price": next(self.counter)}) for _ in range(rng.integers(3))]
        self.recorder.step(*arguments, stage=stage, messages=messages or None)
        self.model.step(*arguments, stage, messages)

    def annotate(self, rng):
        arguments = some_annotation(rng, self.model.teams)
        ended = rng.random() < 0.5 and self.model.can_annotate_ended()
        self.recorder.annotate(**arguments, ended=ended)
        self.model.annotate(arguments, ended)

    def close(self, rng):
        self.recorder.close()
        self.model.close()

    def obs(self):
        return next(self.counter)

    def some(self, rng, value):
        return {agent: value() if rng.random() < 0.9 else None for agent in self.ids if rng.random() < self.busy}


@settings(max_examples=30)
@given(
    calls=calls_of(AGENT_CALLS),
    phase=PHASES,
    ids=st.lists(st.sampled_from(IDS), min_size=1, unique=True),
    busy=st.sampled_from([0.4, 0.1, 0.9]),
    info_keys=INFO_KEYS,
    acts=st.sampled_from([True, True, False]),
    quota=st.none() | st.integers(1, 3),
    has_teams=st.booleans(),
)
def test_agents_that_come_and_go_are_stored_as_it_happened(calls, phase, ids, busy, info_keys, acts, quota, has_teams):
    def begin(run):
        teams = {"red": IDS[:2], "blue": IDS[2:5]} if has_teams else None
        recorder = run.agent_recorder(phase=phase, teams=teams, episodes_per_lane=quota)
        model = AgentModel(phase, teams, quota)
        return recorder, model, AgentLoop(recorder, model, ids, busy, info_keys, acts)

    play(calls, begin)
