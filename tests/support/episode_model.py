"""What the recorders should store, worked out one call at a time in plain Python. It shares no code with them."""

import itertools
import json
from dataclasses import dataclass, field

import pytest

import rollbook

TABLES = {
    "steps": ("episode", "t", "agent"),
    "finals": ("episode", "agent", "life"),
    "episodes": ("episode", "agent", "life"),
    "annotations": ("episode", "index"),
    "messages": ("episode", "t", "index"),
}
NOT_MODELLED = ("game", "run", "writer", "stream", "started_at", "ended_at")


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


class Books:
    """The tables and the summary, given each life's rows and its end."""

    def __init__(self, phase, teams, quotas, lives_per_episode=1):
        self.phase, self.teams, self.quotas, self.lives_per_episode = phase, teams or {}, quotas, lives_per_episode
        self.rows = {table: [] for table in TABLES}
        self.clock = self.stream = self.episodes = self.calls_of_annotate = 0
        self.has_actions = self.monitored = False
        self.unsummarised = []

    def tick(self, lanes):
        self.clock += lanes if self.phase == "train" else 0

    def next_episode(self):
        self.episodes += 1
        return self.episodes - 1

    def add_step(self, life, t, obs, action, reward, terminated, truncated, info, stage=None):
        row = {"phase": self.phase, "t": t, "lane": life.lane, "stage": stage, "obs": obs, "action": action}
        row |= {"reward": reward, "terminated": terminated, "truncated": truncated, "info": info or None}
        life.rows.append(row)
        self.rows["steps"].append(self._identity(life) | row)

    def end(self, life, final, interrupted=False):
        last, sums = life.rows[-1], {}
        for row in life.rows:
            for key, value in numbers_in(row["info"] or {}):
                sums[key] = sums.get(key, 0.0) + value
        info = {} if interrupted else last["info"] or {}
        team = next((name for name, agents in self.teams.items() if life.agent in agents), None)
        rank = info["team_ranking"][list(self.teams).index(team)] if team and "team_ranking" in info else None
        row = self._identity(life) | {
            "phase": self.phase,
            "lane": life.lane,
            "team": team,
            "total_reward": sum(row["reward"] or 0.0 for row in life.rows),
            "length": sum(row["action"] is not None or not self.has_actions for row in life.rows),
            "raw_reward": info.get("episode", {}).get("r"),
            "raw_length": info.get("episode", {}).get("l"),
            "outcome": "interrupted" if interrupted else "terminated" if last["terminated"] else "truncated",
            "seed": life.seed,
            "win": info.get("win") if rank is None else rank == 0,
            "rank": rank,
            "info_sums": sums,
            "reset_info": life.reset_info or None,
            "has_steps": True,
            "step": self.clock,
        }
        self.rows["episodes"].append(row)
        self.rows["finals"].append(self._identity(life) | {"obs": final})
        if not interrupted:
            self.unsummarised.append(row)
            self.monitored |= row["raw_reward"] is not None

    def numbered(self, arguments):
        self.calls_of_annotate += 1
        blank = dict.fromkeys(("params", "repeat", "env_config", "metrics", "win", "team_ranking"))
        return blank | arguments | {"index": self.calls_of_annotate - 1}

    def add_annotation(self, episode, annotation):
        self.rows["annotations"].append({"n": self.stream, "episode": episode} | annotation)

    def summary(self):
        rows, self.unsummarised = list(map(self._overridden, self.unsummarised)), []

        def score(rows):
            scores = (row["raw_reward" if self.monitored else "total_reward"] for row in rows)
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
    completed: int = 0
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

    @property
    def done(self):
        return self.quotas is not None and not any(map(self._records, range(len(self.lanes))))

    def reset(self, obs, infos, seeds, mask):
        if mask is None and self.quotas is not None and self.starts_again and self.has_stepped:
            self.close()
            self.lanes = [Lane(self.nothing) for _ in self.lanes]
            self.stream, self.episodes, self.has_stepped, self.has_actions = self.stream + 1, 0, False, False
        for index, lane in enumerate(self.lanes):
            if mask is None or mask[index]:
                self._end(lane, lane.obs, interrupted=True)
                lane.state, lane.obs, lane.seed, lane.reset_infos = "reset", obs[index], seeds[index], infos[index]

    def close(self):
        for lane in self.lanes:
            self._end(lane, lane.obs, interrupted=True)
            lane.state, lane.obs, lane.seed, lane.reset_infos = "closed", self.nothing, None, None

    def observe(self, obs):
        for lane, own in zip(self.lanes, obs, strict=True):
            lane.obs = own

    def step(self, action, obs, reward, terminated, truncated, infos, active, finals, reset_infos):
        self.tick(sum(active))
        self.has_stepped = True
        self.has_actions |= action[0][0] is not None
        for index, lane in enumerate(self.lanes):
            if not active[index]:
                if lane.state == "ended" and self.autoreset == "same_step":
                    lane.obs = obs[index]
                continue
            if lane.state == "ended" and self.autoreset == "next_step":
                lane.state, lane.obs, lane.reset_infos = "reset", obs[index], infos[index]
                continue
            if lane.state != "running":
                self._begin(index, lane)
            for at, life in enumerate(lane.lives):
                values = (value[index][at] for value in (action, reward, terminated, truncated, infos))
                self.add_step(life, len(life.rows), lane.obs[at], *values)
            lane.obs = obs[index]
            if all(one or other for one, other in zip(terminated[index], truncated[index], strict=True)):
                self._end(lane, finals[index] if self.autoreset == "same_step" else obs[index])
                lane.state, lane.seed, lane.reset_infos = "ended", None, reset_infos[index]
                lane.completed += 1

    def can_annotate_ended(self, lanes):
        return all(self.lanes[index].last_ended is not None for index in lanes)

    def annotate(self, arguments, ended, lanes):
        annotation = self.numbered(arguments)
        for index in lanes:
            lane = self.lanes[index]
            none_open = lane.state == "closed" or (lane.state == "ended" and self.autoreset != "same_step")
            if ended or (none_open and lane.last_ended is not None):
                if lane.last_ended != "unrecorded":
                    self.add_annotation(lane.last_ended, annotation)
            elif lane.lives:
                self.add_annotation(lane.lives[0].episode, annotation)
            else:
                lane.waiting.append(annotation)

    def _records(self, index):
        return self.quotas is None or self.lanes[index].completed < self.quotas[index]

    def _begin(self, index, lane):
        lane.state = "running"
        if self._records(index):
            episode, infos = self.next_episode(), lane.reset_infos or self.nothing
            lane.lives = [
                Life(self.stream, episode, index, agent, 0, lane.seed, info)
                for agent, info in zip(self.agents, infos, strict=True)
            ]
            for annotation in lane.waiting:
                self.add_annotation(episode, annotation)
        lane.waiting = []

    def _end(self, lane, finals, interrupted=False):
        if lane.state == "running":
            lane.last_ended = lane.lives[0].episode if lane.lives else "unrecorded"
        for life, final in zip(lane.lives, finals, strict=False):
            self.end(life, final, interrupted)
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
        self.close()
        self.is_open, self.held, self.reset_infos, self.seed = True, given(obs), dict(infos), seed

    def close(self):
        self.completed += self._is_deserted()
        for agent, life in self.living.items():
            self.end(life, self.held.get(agent), interrupted=True)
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
        repeated = {agent for agent in flags[0] | flags[1] if agent in self.lives} - present - set(self.living)
        present |= (flags[0] | flags[1] | set(self.living if any(for_all) else ())) - repeated - {"__all__"}
        following = {agent: seen for agent, seen in obs.items() if agent not in repeated}
        for agent in present:
            if agent not in self.living:
                self.lives[agent] = self.lives.get(agent, -1) + 1
                reset_info = self.reset_infos.pop(agent, None)
                self.living[agent] = Life(0, self.episode, 0, agent, self.lives[agent], self.seed, reset_info)
            ends = [everyone or agent in own for everyone, own in zip(for_all, flags, strict=True)]
            values = (self.held.get(agent), action.get(agent), reward.get(agent), *ends, infos.get(agent), stage)
            self.add_step(self.living[agent], self.t, *values)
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
        self.living, self.lives, self.held, self.reset_infos = {}, {}, {}, {}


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
    assert run.dropped == {}
    for table in TABLES:
        for stored, modelled in itertools.zip_longest(stored_table(run, table), model.table(table)):
            assert stored == modelled, f"{table} has\n{stored}, and the model\n{modelled}"
