"""Two teams in a tug of war, with aligned episodes and test runs in the middle of training.

Each agent pulls or rests. Pulling while tired is weak, so red learns when to rest; blue acts at random. Run it with
`python examples/two_teams.py`, and then look at it with `rollbook runs`.
"""

import numpy as np

import rollbook

LANES = 16
AGENTS = ["red_0", "red_1", "blue_0", "blue_1"]
TEAMS = {"red": AGENTS[:2], "blue": AGENTS[2:]}
GOAL, TIME_LIMIT, MOST_TIRED = 6, 30, 2
ROUNDS, TEST_EVERY = 20, 5

random = np.random.default_rng(0)
q = np.zeros((MOST_TIRED + 1, 2))  # red's, by tiredness and action


class TugOfWar:
    """Arrays are shaped (lanes, agents). A lane that is sent NaN actions stays as it is."""

    def reset(self):
        self.rope, self.t = np.zeros(LANES), np.zeros(LANES)
        self.tired = np.zeros((LANES, len(AGENTS)), int)
        return self.tired

    def step(self, actions):
        playing, pulls = ~np.isnan(actions[:, 0]), actions == 1
        force = pulls * np.array([1.0, 0.2, 0.0])[self.tired]
        gain = force[:, :2].sum(axis=1) - force[:, 2:].sum(axis=1)
        self.rope += 3 * gain
        self.t += playing
        self.tired = np.where(playing[:, None], np.minimum(self.tired + 1, MOST_TIRED) * pulls, self.tired)
        decided = np.abs(self.rope) >= GOAL
        rankings = np.where(decided[:, None], np.stack([self.rope < 0, self.rope > 0], axis=1), -1)
        return self.tired, np.stack([gain, -gain], axis=1), decided, self.t >= TIME_LIMIT, {"team_ranking": rankings}


def play_round(env, recorder, learning):
    """One episode in every lane. A lane that finishes waits for the others."""
    obs, active = env.reset(), np.ones(LANES, bool)
    recorder.reset(obs, mask=active)  # without a mask, a test run would start its count again
    while active.any():
        actions = random.integers(2, size=obs.shape)
        greedy = random.random((LANES, 2)) >= (0.3 if learning else 0)
        actions[:, :2] = np.where(greedy, q[obs[:, :2]].argmax(axis=2), actions[:, :2])
        sent = np.where(active[:, None], actions, np.nan)
        following, rewards, terminated, truncated, info = env.step(sent)
        recorder.step(sent, following, rewards, terminated, truncated, info, active=active)
        if learning:
            chosen = obs[active, :2], actions[active, :2]
            target = rewards[active, :1] + 0.8 * q[following[active, :2]].max(axis=2)
            np.add.at(q, chosen, 0.01 * (target - q[chosen]))
        obs, active = following, active & ~(terminated | truncated)


with rollbook.init("two-teams", name="tug-of-war", config={"lanes": LANES}, progress=True) as run:
    env = TugOfWar()
    options = {"agents": AGENTS, "teams": TEAMS, "team_rewards": True, "autoreset": "disabled"}
    training = run.vector_recorder(LANES, **options)
    for number in range(ROUNDS + 1):
        if number:
            with run.timer("round"):
                play_round(env, training, learning=True)
        if number % TEST_EVERY == 0:
            test = run.vector_recorder(LANES, phase="eval", episodes_per_lane=2, **options)
            while not test.done:
                play_round(env, test, learning=False)
            run.log({"test/red_win_rate": test.summary().teams["red"].win_rate})
            test.close()

stored = rollbook.open().run(run.id)
for title, every, phase in [("Training", TEST_EVERY * LANES, "train"), ("Test runs", None, "eval")]:
    report = rollbook.analysis.team_report(stored, every=every, phase=phase)
    print(f"\n{title}\n" + "".join(f"{name:>15}" for name in report.column_names))
    for row in report.to_pylist():
        print("".join(f"{value:>15.2f}" if isinstance(value, float) else f"{value:>15}" for value in row.values()))
