"""Episodes with a chosen score, and the rows of a table."""

import math


def play(recorder, length, score, last_info=None, ends=True):
    recorder.reset(0)
    for t in range(1, length + 1):
        last = t == length
        recorder.step(
            0, t, score * last if math.isfinite(score) else score, last and ends, info=(last and last_info) or None
        )


def columns(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))
