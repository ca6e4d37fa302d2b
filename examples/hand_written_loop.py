"""A simulation that is no library's env: rabbits that graze, breed and starve, recorded with `agent_recorder`."""

import itertools
import random

import rollbook

DAYS = 30

with rollbook.init("rabbits", name="random-grazing", config={"days": DAYS}) as run:
    recorder = run.agent_recorder()

    for seed in range(5):
        rng = random.Random(seed)
        ids = itertools.count()
        energy = {next(ids): 4 for _ in range(3)}
        recorder.reset(energy, seed=seed)

        for day in range(DAYS):
            actions = {rabbit: rng.choice(["graze", "rest"]) for rabbit in energy}
            food = {rabbit: rng.randint(0, 5) if action == "graze" else 0 for rabbit, action in actions.items()}
            energy = {rabbit: energy[rabbit] + food[rabbit] - 1 for rabbit in energy}
            for parent in [rabbit for rabbit in energy if energy[rabbit] >= 8]:
                energy[parent] -= 4
                energy[next(ids)] = 4  # a new id with an observation is a birth
            starved = {rabbit: energy[rabbit] == 0 for rabbit in energy}

            recorder.step(actions, energy, food, starved, {"__all__": day == DAYS - 1})
            energy = {rabbit: left for rabbit, left in energy.items() if left}
            if not energy:
                break
        recorder.annotate(metrics={"survivors": len(energy)}, ended=True)

stored = rollbook.open().run(run.id)
for rollout in stored.rollouts():
    print(f"seed {rollout.seed}: {len(rollout.agents)} rabbits lived, {rollout.metrics['survivors']} survived")
