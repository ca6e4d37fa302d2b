"""Finds the best of 2 algorithms, 3 rates and 5 seeds on 2 envs, in a browser and as a person would."""

import itertools
import random
import statistics

import gymnasium
import numpy as np

import rollbook

ENVS, ALGORITHMS, RATES, SEEDS = ("Cart-v0", "Maze-v0"), ("dqn", "ppo"), (0.0003, 0.001, 0.01), range(5)
# Each env has another winner, and the single best run belongs to a loser.
WINNERS = {"Cart-v0": ("ppo", 0.001), "Maze-v0": ("dqn", 0.01)}


def final_scores():
    """By env, algorithm and rate, the final score of each seed. They are whole, and so are their IQMs."""
    draw, scores = random.Random(0), {}
    for place, (env, algorithm, rate) in enumerate(itertools.product(ENVS, ALGORITHMS, RATES)):
        level = (300 if env == "Cart-v0" else -900) + (500 if WINNERS[env] == (algorithm, rate) else 75 * (place % 6))
        scores[env, algorithm, rate] = [level + 3 * step for step in draw.sample(range(-12, 12), len(SEEDS))]
    scores["Cart-v0", "dqn", 0.0003][2] = 999
    return scores


def iqm_of_five(values):
    return statistics.mean(sorted(values)[1:4])


def env_named(id):
    env = gymnasium.Env()
    env.spec = gymnasium.envs.registration.EnvSpec(id)
    return env


def record_sweep(url, project="sweep"):
    """Each run plays ten episodes of one step, and only the last has its final score."""
    for (env, algorithm, rate), scores in final_scores().items():
        for seed, score in enumerate(scores):
            config = {"algo": algorithm, "optim": {"lr": rate, "eps": 1e-5}, "seed": seed}
            with rollbook.init(project, id=f"{env[:4]}-{algorithm}-{rate}-{seed}", config=config, url=url) as run:
                recorder = run.recorder(env=env_named(env))
                for reward in [0] * 9 + [score]:
                    recorder.reset(0)
                    recorder.step(0, 1, reward, True)
                run.log({"loss": 5.0}, step=1)
                run.log({"loss": rate * 100 + seed}, step=10)


def find_the_best_of_a_sweep(page, expect, grpc_url, http_url):
    """It records the project `sweep`. The caller's `page` watches the console."""
    record_sweep(grpc_url)
    scores = final_scores()
    page.goto(f"{http_url}/#/runs?project=sweep")
    expect(page.locator("th.config")).to_have_text(["algo", "optim/lr", "seed"])
    page.get_by_role("button", name="Score", exact=True).click()
    expect(page.locator("td.score")).to_have_text([str(one) for one in sorted(np.ravel([*scores.values()]))[::-1]])

    page.get_by_label("Group by").select_option(label="everything but the seed")
    page.get_by_label("Add a metric").select_option("loss")
    page.wait_for_url(lambda url: "show=loss" in url)
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    ranked = sorted(scores, key=lambda key: (key[0], -iqm_of_five(scores[key])))
    expect(page.locator(".group .score b")).to_have_text([str(iqm_of_five(scores[key])) for key in ranked])
    expect(page.locator(".group td.metric")).to_have_text([f"{rate * 100 + 2:g}" for _, _, rate in ranked])
    winners = [text for env in ENVS for text in (env, *map(str, WINNERS[env]), "5 values")]
    expect(page.locator("tr.best td.text")).to_have_text(winners)
    for key, text in zip(ranked, page.locator(".bounds").all_inner_texts(), strict=True):
        low, high = map(float, text.split(" to "))
        assert min(scores[key]) <= low < iqm_of_five(scores[key]) < high <= max(scores[key])

    best = page.locator("tr.best").first
    best.get_by_role("button").click()
    expect(page.locator(".member .score")).to_have_text(list(map(str, sorted(scores[ranked[0]], reverse=True))))
    page.get_by_role("link", name="Curves of 60 runs").click()
    page.get_by_label("Filter").fill("lr > 0.005 env=Maze-v0")
    legend = page.locator(".chart").first.locator(".legend button")
    expect(legend).to_have_text([f"algo = {one}{iqm_of_five(scores['Maze-v0', one, 0.01])}" for one in ALGORITHMS])
