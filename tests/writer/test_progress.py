"""`progress=True`, on a real pseudo-terminal."""

import os
import re
import select
import sys
import termios
from types import SimpleNamespace

import pytest
from gymnasium.wrappers import ClipReward

import rollbook
from rollbook._writer.progress import Progress
from rollbook._writer.writer import Clock
from support.taps import Counting, play


@pytest.fixture
def terminal():
    """Has the `file` to write to, and `shown()`, which gives the text so far."""
    screen, line = os.openpty()

    def shown():
        os.write(line, b"$")
        text = b""
        while not text.endswith(b"$") and select.select([screen], [], [], 30)[0]:
            text += os.read(screen, 4096)
        return text[:-1].decode()

    with open(line, "w") as file:
        yield SimpleNamespace(file=file, shown=shown)
    os.close(screen)


def train(store, progress=True):
    with rollbook.init(url=store, progress=progress, strict=True) as run:
        recorder = run.vector_recorder(100)
        for t in range(20):
            recorder.step(None, None, 0.5, t % 5 == 4)


def rates(terminal, readings):
    """The steps/s shown after each `(seconds, clock)`, of which the last is the end."""
    clock, seconds = Clock(0), 0
    progress = Progress(terminal.file.fileno(), clock, lambda: seconds)
    writer = SimpleNamespace(delivery=SimpleNamespace(status=SimpleNamespace(episodes=0), recent_score=None))
    for number, reading in enumerate(readings, 1):
        seconds, clock.value = reading
        progress.draw(writer, number == len(readings))
    return [(re.findall(r"(\S+) steps/s", line) or [None])[0] for line in terminal.shown().split("\x1b[K")[:-1]]


def test_a_terminal_gets_one_line_that_ends_with_the_final_figures(store, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    train(store)
    shown = terminal.shown()
    assert re.search(r"\rrollbook: 400 episodes \| 2,000 steps \| [\d,.]+ steps/s \| score 2.5\x1b\[K\r\n$", shown)
    assert shown.count("\n") == 1


def test_a_transformed_reward_is_not_called_a_score(store, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    with rollbook.init(url=store, progress=True) as run, pytest.warns(rollbook.RollbookWarning):
        play(run.wrap(ClipReward(Counting(5), 0, 1)), 5)
    assert "| transformed reward 5\x1b" in terminal.shown()


def test_nothing_is_shown_unless_asked_for(store, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    train(store, progress=False)
    assert terminal.shown() == ""


def test_nothing_is_written_to_a_file(store, capfd):
    train(store)
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_paused_terminal_does_not_hold_up_the_run(store, terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal.file)
    termios.tcflow(terminal.file, termios.TCOOFF)
    train(store)
    assert rollbook.open(store).runs()[0].state == "finished"


def test_each_new_rate_weighs_a_fiftieth(terminal):
    assert rates(terminal, [(1, 0), (2, 1000), (3, 3000), (5, 3000)]) == [None, "1,000", "1,020", "1,000"]


def test_steps_that_take_no_time_divide_nothing_by_zero(terminal):
    assert rates(terminal, [(0, 10), (0, 20)]) == [None]


def test_a_clock_that_is_set_back_gives_no_negative_rate(terminal):
    assert rates(terminal, [(1, 500), (2, 0), (3, 500)]) == ["500", "500", "500"]
