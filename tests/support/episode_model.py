"""What the recorders should store, worked out one call at a time in plain Python. It shares no code with them."""

import itertools
import json
from dataclasses import dataclass, field
from functools import partial

import pytest

import rollbook

TABLES = {
    "steps": ("episode", "t", "agent"),
    "finals": ("episode", "agent", "life"),
    "episodes": ("episode", "agent", "life"),
    "annotations": ("episode", "index"),
    "messages": ("episode", "t", "index"),
}
NOT_MODELLED = ("run", "writer", "stream", "started_at", "ended_at")
NOT_MODELLED += ("extras", "reward_vector", "total_reward_vector", "payload_type")  # these have tests of their own
LOST = "lost"  # a reward that cannot be kept


def text_of(agent):
    if isinstance(agent, str) and not agent.startswith("~"):
        return agent
    return "~" + json.dumps(agent, separators=(",", ":"))


def mean(values):
    values = list(values)
    return pytest.approx(sum(values) / len(values)) if values else None


def numbers_in(info, prefix=""):
    for key, value in info.items():
        if isinstance(value, dict) and key != "episode":
            yield from numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, (bool, int, float)):
            yield prefix + key, float(value)


@dataclass
class Life:
    stream: int
    episode: int
    lane: int
    agent: object
    number: int = 0
    seed: object = None
    reset_info: object = None
    rows: list = field(default_factory=list)
    has_lost_reward: bool = False
    clock: int = 0  # at its latest row


class Books:
    """The tables and the summary, given each life's rows and its end."""

    def __init__(self, phase, teams, quotas, lives_per_episode=1):
        self.phase, self.teams, self.quotas, self.lives_per_episode = phase, teams or {}, quotas, lives_per_episode
        self.rows = {table: [] for table in TABLES}
        self.clock = self.stream = self.episodes = self.calls_of_annotate = 0
        self.has_actions = self.monitored = False
        self.unsummarised = []
        self.raw_key = self.over_key = None  # the options raw_reward and game_over
        self.games = {}  # by lane and agent, the lives of the game that is not over
        self.longest, self.cuts = 0, []  # a length; and the length, lane, rows and call of each cut by reset
        self.dropped = {}

    def tick(self, lanes):
        self.clock += lanes if self.phase == "train" else 0

    def next_episode(self):
        self.episodes += 1
        return self.episodes - 1

    def add_step(self, life, t, obs, action, reward, terminated, truncated, info, stage=None):
        life.has_lost_reward |= reward == LOST
        reward = None if reward == LOST else reward
        row = {"phase": self.phase, "t": t, "lane": life.lane, "stage": stage, "obs": obs, "action": action}
        row |= {"reward": reward, "terminated": terminated, "truncated": truncated, "info": info or None}
        life.rows.append(row)
        life.clock = self.clock
        self.rows["steps"].append(self._identity(life) | row)

    def cut(self, length, lane, by_reset, call):
        """Whether an episode of this length is truncated, and whether it could come to be. A `call` counts once."""
        if length < self.longest:
            return False, False
        alike = [each for each in self.cuts if each[0] == length]
        earlier = {each[3] for each in alike}
        if by_reset and len(earlier) == 1 and call not in earlier:
            for _, its_lane, rows, _ in alike:
                for row in rows:
                    row["outcome"] = "truncated"
                    self.complete(row)
                self.count_late(its_lane)
        if by_reset:
            self.cuts.append((length, lane, [], call))
        is_truncated = len(earlier - {call}) + by_reset >= 2
        return is_truncated, is_truncated or by_reset

    def complete(self, row):
        self.unsummarised.append(row)
        self.monitored |= row["raw_reward"] is not None

    def end(self, life, final, interrupted=False, truncated=False, at_limit=False):
        """An `interrupted` life was cut short. The other two are as `cut` gave them."""
        last, sums = life.rows[-1], {}
        for row in life.rows:
            for key, value in numbers_in(row["info"] or {}):
                sums[key] = sums.get(key, 0.0) + value
        info = {} if interrupted else last["info"] or {}
        team = next((name for name, agents in self.teams.items() if life.agent in agents), None)
        rank = info["team_ranking"][list(self.teams).index(team)] if team and "team_ranking" in info else None
        outcome = "terminated" if last["terminated"] and not interrupted else "truncated"
        outcome = "interrupted" if interrupted and not truncated else outcome
        row = self._identity(life) | {
            "phase": self.phase,
            "lane": life.lane,
            "team": team,
            "total_reward": None if life.has_lost_reward else sum(row["reward"] or 0.0 for row in life.rows),
            "length": sum(row["action"] is not None or not self.has_actions for row in life.rows),
            "raw_reward": info.get("episode", {}).get("r"),
            "raw_length": info.get("episode", {}).get("l"),
            "outcome": outcome,
            "game": None,
            "seed": life.seed,
            "win": rank == 0 if rank is not None else info["win"] == 1 if "win" in info else None,
            "rank": rank,
            "info_sums": sums,
            "reset_info": life.reset_info or None,
            "has_steps": True,
            "step": life.clock if isinstance(self, LaneModel) else self.clock,
        }
        self.rows["episodes"].append(row)
        self.rows["finals"].append(self._identity(life) | {"obs": final})
        if self.raw_key:
            self._score_game(life, row, info, is_scored=not interrupted or at_limit)
        if outcome != "interrupted":
            self.complete(row)
        elif at_limit:
            self.cuts[-1][2].append(row)

    def _score_game(self, life, row, last_info, is_scored):
        key = (life.stream, life.lane, life.agent)
        lives = [*self.games.pop(key, []), (life, row)]
        row["game"] = lives[0][0].episode if self.over_key else None
        if self.over_key and row["outcome"] == "terminated" and not last_info.get(self.over_key):
            self.games[key] = lives
        elif is_scored:
            row["raw_reward"] = sum(step["info"][self.raw_key] for each, _ in lives for step in each.rows)
            row["raw_length"] = sum(own["length"] for _, own in lives)

    def numbered(self, arguments):
        self.calls_of_annotate += 1
        blank = dict.fromkeys(("params", "repeat", "env_config", "metrics", "win", "team_ranking"))
        return blank | arguments | {"index": self.calls_of_annotate - 1}

    def add_annotation(self, episode, annotation):
        self.rows["annotations"].append({"n": self.stream, "episode": episode} | annotation)

    def summary(self):
        rows, self.unsummarised = list(map(self._overridden, self.unsummarised)), []

        def score(rows):
            scores = (row["raw_reward" if self.monitored or self.raw_key else "total_reward"] for row in rows)
            return mean(score for score in scores if score is not None)

        keys = {key for row in rows for key in row["info_sums"]}
        by_team = {team: [row for row in rows if row["team"] == team] for team in self.teams}
        return {
            "episodes": len(rows) // self.lives_per_episode,
            "reward": score(rows),
            "length": mean(row["length"] for row in rows),
            "info": {key: mean(row["info_sums"][key] for row in rows if key in row["info_sums"]) for key in keys},
            "teams": {
                team: {"reward": score(own), "win_rate": mean(bool(row["win"]) for row in own)}
                for team, own in by_team.items()
            },
        }

    def table(self, name):
        return in_order(name, map(self._overridden, self.rows[name]) if name == "episodes" else self.rows[name])

    def _identity(self, life):
        agent = None if life.agent is None else text_of(life.agent)
        return {"n": life.stream, "episode": life.episode, "agent": agent, "life": life.number}

    def _overridden(self, row):
        row = dict(row)
        for note in self.rows["annotations"]:
            if (note["n"], note["episode"]) == (row["n"], row["episode"]):
                if note["team_ranking"] and row["team"]:
                    row["rank"] = note["team_ranking"][list(self.teams).index(row["team"])]
                    row["win"] = row["rank"] == 0
                elif note["win"] is not None:
                    row["win"] = note["win"]
        return row


@dataclass
class Lane:
    obs: list
    state: str = "closed"  # then "reset", "running" and "ended"
    seed: object = None
    reset_infos: object = None
    lives: list = field(default_factory=list)  # none while it runs beyond its quota
    length: int = 0
    completed: int = 0
    owed: int = 0  # episodes that were truncated afterwards, and count for the quota at its next end
    last_ended: object = None  # an episode, or "unrecorded"
    waiting: list = field(default_factory=list)


class LaneModel(Books):
    """A single or a vector recorder. Each value is a list by lane of lists by agent."""

    def __init__(self, lanes, agents, autoreset, phase, teams, quotas, starts_again):
        super().__init__(phase, teams, quotas, len(agents))
        self.agents, self.autoreset, self.starts_again = agents, autoreset, starts_again
        self.nothing = [None] * len(agents)
        self.lanes = [Lane(self.nothing) for _ in range(lanes)]
        self.has_stepped = False
        self.named = autoreset
        self.told = {0: autoreset}  # each stream's mode
        # With no mode: the lanes that have just ended, and what becomes of their finals and annotations in each mode.
        self.ended_lanes, self.if_next_step, self.if_same_step = set(), [], []

    def count_late(self, lane):
        lane.owed += 1

    def settle(self, mode, for_good=True):
        for action in self.if_next_step if mode == "next_step" else self.if_same_step:
            action()
        self.ended_lanes, self.if_next_step, self.if_same_step = set(), [], []
        self.told[self.stream], self.autoreset = mode, mode if for_good else None

    @property
    def done(self):
        return self.quotas is not None and not any(map(self._records, range(len(self.lanes))))

    def reset(self, obs, infos, seeds, mask):
        if any(mask is None or mask[index] for index in self.ended_lanes):
            self.settle("same_step", for_good=False)
        if mask is None and self.quotas is not None and self.starts_again and self.has_stepped:
            self._cut(self.lanes, by_reset=True)
            self.longest, self.cuts, self.told[self.stream + 1] = 0, [], self.autoreset
            self.lanes = [Lane(self.nothing) for _ in self.lanes]
            self.stream, self.episodes, self.has_stepped, self.has_actions = self.stream + 1, 0, False, False
        self._cut([lane for index, lane in enumerate(self.lanes) if mask is None or mask[index]], by_reset=True)
        for index, lane in enumerate(self.lanes):
            if mask is None or mask[index]:
                lane.state, lane.obs, lane.seed, lane.reset_infos = "reset", obs[index], seeds[index], infos[index]

    def close(self):
        if self.ended_lanes:
            self.settle("same_step", for_good=False)
        self._cut(self.lanes, by_reset=False)
        for lane in self.lanes:
            lane.state, lane.obs, lane.seed, lane.reset_infos = "closed", self.nothing, None, None

    def observe(self, obs):
        for lane, own in zip(self.lanes, obs, strict=True):
            lane.obs = own

    def step(self, action, obs, reward, terminated, truncated, infos, active, finals, reset_infos, gymnasium=False):
        """`gymnasium` says that the call had that library's form, and no final observation."""
        ends = [
            active[index] and all(one or other for one, other in zip(terminated[index], truncated[index], strict=True))
            for index in range(len(self.lanes))
        ]
        if self.autoreset is None:
            following = [index for index in self.ended_lanes if active[index]]
            if any(ends) and not gymnasium:
                self.settle("same_step")
            elif following:
                signs = [sign for index in following for sign in reward[index] + terminated[index] + truncated[index]]
                self.settle("same_step" if any(sign and sign != LOST for sign in signs) else "next_step")
        self.tick(sum(active))
        self.has_stepped = True
        self.has_actions |= action[0][0] is not None
        for index, lane in enumerate(self.lanes):
            if not active[index]:
                if lane.state == "ended" and self.autoreset in ("same_step", None):
                    lane.obs = obs[index]
                continue
            if lane.state == "ended" and self.autoreset == "next_step":
                lane.state, lane.obs, lane.reset_infos = "reset", obs[index], infos[index]
                if not self.named and any(
                    sign and sign != LOST for sign in reward[index] + terminated[index] + truncated[index]
                ):
                    self.dropped["steps (taken for resets)"] = self.dropped.get("steps (taken for resets)", 0) + 1
                continue
            if lane.state != "running":
                self._begin(index, lane)
            for at, life in enumerate(lane.lives):
                values = (value[index][at] for value in (action, reward, terminated, truncated, infos))
                self.add_step(life, len(life.rows), lane.obs[at], *values)
            lane.obs, lane.length = obs[index], lane.length + 1
            self.longest = max(self.longest, lane.length)
            if ends[index]:
                count = len(lane.lives)
                self._end(lane, finals[index] if self.autoreset in ("same_step", None) else obs[index])
                lane.state, lane.seed, lane.reset_infos = "ended", None, reset_infos[index]
                self._count(lane, 1)
                if self.autoreset is None:
                    self.ended_lanes.add(index)
                    for row, own in zip(self.rows["finals"][-count:] if count else (), obs[index], strict=False):
                        self.if_next_step.append(partial(row.update, obs=own))

    def can_annotate_ended(self, lanes):
        return all(self.lanes[index].last_ended is not None for index in lanes)

    def annotate(self, arguments, ended, lanes):
        annotation = self.numbered(arguments)
        for index in lanes:
            lane = self.lanes[index]
            none_open = lane.state == "closed" or (lane.state == "ended" and self.autoreset not in ("same_step", None))
            if index in self.ended_lanes and not ended:
                self.if_same_step.append(partial(lane.waiting.append, annotation))
                if lane.last_ended != "unrecorded":
                    self.if_next_step.append(partial(self.add_annotation, lane.last_ended, annotation))
            elif ended or (none_open and lane.last_ended is not None):
                if lane.last_ended != "unrecorded":
                    self.add_annotation(lane.last_ended, annotation)
            elif lane.lives:
                self.add_annotation(lane.lives[0].episode, annotation)
            else:
                lane.waiting.append(annotation)

    def _records(self, index):
        return self.quotas is None or self.lanes[index].completed < self.quotas[index]

    def _begin(self, index, lane):
        lane.state, lane.length = "running", 0
        if self._records(index):
            episode, infos = self.next_episode(), lane.reset_infos or self.nothing
            lane.lives = [
                Life(self.stream, episode, index, agent, 0, lane.seed, info)
                for agent, info in zip(self.agents, infos, strict=True)
            ]
            for annotation in lane.waiting:
                self.add_annotation(episode, annotation)
        lane.waiting = []

    def _cut(self, lanes, by_reset):
        running = [lane for lane in lanes if lane.state == "running"]
        verdicts, call = [], object()
        for lane in running:
            verdicts.append(self.cut(lane.length, lane, by_reset, call if self.quotas is None else object()))
            self._end(lane, lane.obs, True, *verdicts[-1])
        for lane, (is_truncated, _) in zip(running, verdicts, strict=True):
            self._count(lane, is_truncated)

    def _count(self, lane, completed):
        lane.completed, lane.owed = lane.completed + completed + lane.owed, 0

    def _end(self, lane, finals, *how):
        if lane.state == "running":
            lane.last_ended = lane.lives[0].episode if lane.lives else "unrecorded"
        for life, final in zip(lane.lives, finals, strict=False):
            self.end(life, final, *how)
        lane.lives = []


class AgentModel(Books):
    """An agent recorder. Each value is a dict by agent."""

    def __init__(self, phase, teams, quota):
        super().__init__(phase, teams, quota)
        self.completed, self.last_ended, self.waiting = 0, None, []
        self._clear()

    @property
    def done(self):
        return self.quotas is not None and self.completed + self._is_deserted() >= self.quotas

    def reset(self, obs, infos, seed):
        self.close(by_reset=True)
        self.is_open, self.held, self.reset_infos, self.seed = True, given(obs), dict(infos), seed

    def count_late(self, lane):
        self.completed += 1

    def close(self, by_reset=False):
        is_cut = self.episode not in (None, "unrecorded") and not self._is_deserted()
        verdict = self.cut(self.t, None, by_reset, object()) if is_cut else (False, False)
        self.completed += self._is_deserted() or verdict[0]
        for agent, life in self.living.items():
            self.end(life, self.held.get(agent), True, *verdict)
        self._clear()

    def step(self, action, obs, reward, terminated, truncated, infos, stage, messages):
        self.tick(1)
        action, obs, reward = given(action), given(obs), given(reward)
        flags = [{agent for agent, flag in each.items() if flag} for each in (terminated, truncated)]
        self.is_open = True
        if self.quotas is not None and self.completed >= self.quotas:
            self.episode = "unrecorded"
            self.last_ended = "unrecorded" if any(flags) else self.last_ended
            return
        if self.episode is None:
            self.episode = self.next_episode()
            for annotation in self.waiting:
                self.add_annotation(self.episode, annotation)
            self.waiting = []
        self.has_actions |= bool(action)
        for_all, stage = ["__all__" in each for each in flags], None if stage is None else text_of(stage)
        present = {*self.held, *action, *reward, *(agent for agent in infos if infos[agent])}
        dead = set(self.lives) - {*self.living, *self.held, *action}
        if any(for_all):
            present -= {agent for agent in dead if reward.get(agent, 0) in (0, self.last_rewards.get(agent))}
        present -= {agent for agent in dead & (flags[0] | flags[1]) if not (reward.get(agent) or infos.get(agent))}
        repeated = {agent for agent in flags[0] | flags[1] if agent in self.lives} - present - set(self.living)
        present |= (flags[0] | flags[1] | set(self.living if any(for_all) else ())) - repeated - {"__all__"}
        following = {agent: seen for agent, seen in obs.items() if agent not in repeated}
        for agent in present:
            if agent not in self.living:
                self.lives[agent] = self.lives.get(agent, -1) + 1
                self.last_rewards.pop(agent, None)
                reset_info = self.reset_infos.pop(agent, None)
                self.living[agent] = Life(0, self.episode, 0, agent, self.lives[agent], self.seed, reset_info)
            ends = [everyone or agent in own for everyone, own in zip(for_all, flags, strict=True)]
            values = (self.held.get(agent), action.get(agent), reward.get(agent), *ends, infos.get(agent), stage)
            self.add_step(self.living[agent], self.t, *values)
            if agent in reward:
                self.last_rewards[agent] = reward[agent]
            if any(ends):
                self.end(self.living.pop(agent), following.pop(agent, None))
        if not present:
            self.add_step(Life(0, self.episode, 0, None), self.t, None, None, None, *for_all, None, stage)
        for index, (sender, receiver, payload) in enumerate(messages or ()):
            place = {"n": 0, "episode": self.episode, "t": self.t, "index": index}
            self.rows["messages"].append(
                place | {"sender": text_of(sender), "receiver": text_of(receiver), "payload": payload}
            )
        self.held, self.t = following, self.t + 1
        self.longest = max(self.longest, self.t)
        if any(for_all):
            self.completed += 1
            self._clear()

    def can_annotate_ended(self):
        return self.last_ended is not None or self._is_deserted()

    def annotate(self, arguments, ended):
        annotation = self.numbered(arguments)
        is_over = (ended and not self._is_deserted()) or not self.is_open
        episode = self.last_ended if is_over else self.episode
        if episode is None:
            self.waiting.append(annotation)
        elif episode != "unrecorded":
            self.add_annotation(episode, annotation)

    def _is_deserted(self):
        return bool(self.lives) and not self.living and not self.held

    def _clear(self):
        if getattr(self, "episode", None) is not None:
            self.last_ended = self.episode
        self.is_open, self.episode, self.t, self.seed = False, None, 0, None
        self.living, self.lives, self.held, self.reset_infos, self.last_rewards = {}, {}, {}, {}, {}


def given(values):
    return {agent: value for agent, value in values.items() if value is not None}


def in_order(table, rows):
    return sorted(rows, key=lambda row: (row["n"], *("" if row[key] is None else row[key] for key in TABLES[table])))


def without_nulls(info):
    if not isinstance(info, dict):
        return info
    return {key: without_nulls(value) for key, value in info.items() if value is not None}


def listed(tagged):
    return tagged["$array"]["data"] if "$array" in tagged else tagged


def stored_table(run, table):
    """A table as the reader gives it, in the model's form: `n` is the number of a row's stream."""
    rows = []
    for stored in run.scan(table).read_all().to_pylist():
        row = {key: value for key, value in stored.items() if key not in NOT_MODELLED}
        row["n"] = int(stored["stream"].rpartition(".")[2])
        for key in {"reset_info", "params", "env_config", "metrics", "payload"} & set(row):
            row[key] = row[key] and json.loads(row[key], object_hook=listed)
        if table == "steps":
            row["info"] = without_nulls(row["info"])
        if table == "episodes":
            row["info_sums"] = dict(row["info_sums"])
            assert stored["started_at"].year > 2020
            assert stored["started_at"] <= stored["ended_at"]
        rows.append(row)
    return in_order(table, rows)


def assert_stored_as_modelled(store, run_id, model):
    run = rollbook.open(store).run(run_id)
    has_monitor = not model.raw_key and any(row["raw_reward"] is not None for row in model.rows["episodes"])
    if getattr(model, "starts_again", False):
        for stream in run.scan("streams").read_all().to_pylist():
            assert stream["autoreset"] == model.told[int(stream["stream"].rpartition(".")[2])]
    assert {reason: count for reason, count in run.dropped.items() if reason != "rewards"} == model.dropped
    for table in TABLES:
        for stored, modelled in itertools.zip_longest(stored_table(run, table), model.table(table)):
            if table == "episodes" and stored and has_monitor:
                stored["game"] = None  # a monitor that nobody declared shows in the batch that has its first figure
            assert stored == modelled, f"{table} has\n{stored}, and the model\n{modelled}"
