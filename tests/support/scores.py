"""Episodes with a chosen score, and the rows of a table."""

import math

import rollbook
from rollbook.v1 import steps_pb2
from support import raw_client


def play(recorder, length, score, last_info=None, ends=True):
    recorder.reset(0)
    for t in range(1, length + 1):
        last = t == length
        recorder.step(
            0, t, score * last if math.isfinite(score) else score, last and ends, info=(last and last_info) or None
        )


def columns(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def record_uneven_seeds(store):
    """Two groups of five seeds that end at different steps. In each, the seed that lasts longest is unlike the rest."""
    for group, scores in {"strong": [91, 92, 93, 94, 20], "weak": [30, 31, 32, 33, 70]}.items():
        for seed, score in enumerate(scores):
            with rollbook.init("uneven", url=store, group=group, config={"seed": seed}) as run:
                recorder = run.recorder()
                for _ in range(2 * seed + 2):
                    play(recorder, 1, score)


def send_episodes(url, run, totals, transformed=False, games=None, raw=None):
    """A run in the group `g`, of episodes of one step, as a client in another language would send it."""
    stream = steps_pb2.Stream(
        id=raw_client.STREAM, name="env", phase="train", lanes=1, sample=1, transformed=transformed
    )
    episodes = [raw_client.episodes(total or 0, 1, number) for number, total in enumerate(totals)]
    for number, (row, total) in enumerate(zip(episodes, totals, strict=True)):
        row.step.CopyFrom(raw_client.numbers("int64", [number + 1]))
        if total is None:
            row.ClearField("total_reward")
        if games:
            row.game.CopyFrom(raw_client.numbers("int64", [games[number]]))
        if raw and raw[number] is not None:
            row.raw_reward.CopyFrom(raw_client.numbers("float64", [raw[number]]))
    with raw_client.Call(url, raw_client.writer(run, run=run, name=run, group="g")) as call:
        assert not call.send(streams=[stream], episodes=episodes)
        call.finish()
