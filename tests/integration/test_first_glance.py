"""The line that `init` prints, and what runs, books and rollouts show in a notebook."""

import io
import shlex
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import rollbook
from support.counting import record_steps
from support.dashboard import MARKUP

TAGS = {"div", "strong", "span", "table", "thead", "tbody", "tr", "th", "td", "svg", "polyline"}


@pytest.fixture
def said(monkeypatch, capsys):
    """`said(**options)` opens and ends a run, and returns the lines on standard error."""
    monkeypatch.delenv("ROLLBOOK_QUIET")

    def say(**options):
        rollbook.init("my project", **options).finish()
        out, err = capsys.readouterr()
        assert out == ""
        return err.splitlines()

    return say


def shown(thing):
    """The texts of its HTML, which must be small and have only Rollbook's own elements."""
    root = ElementTree.fromstring(html := thing._repr_html_())
    assert {element.tag for element in root.iter()} <= TAGS and len(html) < 20_000
    return list(root.itertext())


def test_init_names_a_command_that_shows_the_run_and_no_token(said, server, command):
    (line,) = said(url=server.url, token="secret-token", id="-r 1", name="two\nlines")
    assert server.url in line and "secret-token" not in line
    status, out, _ = command(*shlex.split(line.partition("with: rollbook ")[2]))
    assert (status, "-r 1" in out) == (0, True)


def test_init_says_how_to_send_an_offline_run(said, store, spool, command):
    (line,) = said(url=store, mode="offline", id="r")
    assert str(spool) in line
    assert command(*shlex.split(line.partition("with: rollbook ")[2]))[0] == 0
    assert rollbook.open(store).run("r").state == "finished"


def test_init_speaks_once_for_a_run_and_only_if_it_records(said, store, monkeypatch):
    line = f"Rollbook records the run 'r' to {store}. See it in a browser with: rollbook serve --store {store}"
    assert [said(url=store, id="r"), said(url=store, id="r"), said(mode="disabled")] == [[line], [], []]
    assert "hunter2" not in said(url="me:hunter2@host:7655")[0]
    monkeypatch.setenv("ROLLBOOK_QUIET", "1")
    assert said(url=store) == []


def test_init_needs_no_standard_error(said, store, monkeypatch):
    (closed := io.StringIO()).close()
    for stream in (None, closed):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            rollbook.init(url=store).finish()
    assert len(rollbook.open(store).runs()) == 2


def test_a_notebook_shows_users_text_as_text(url):
    config = {MARKUP: MARKUP, "long": "x" * 100_000, "array": np.zeros(10_000), "odd": "\ud800"}
    given = dict.fromkeys(("id", "name", "group", "tags", "notes"), MARKUP)
    with rollbook.init(MARKUP, url=url, token="secret-token", config=config | dict.fromkeys(range(99)), **given) as run:
        recorder = run.agent_recorder(name=MARKUP)
        recorder.reset({MARKUP: 0})
        for reward in (1e308, float("nan"), -1e308):
            recorder.step({MARKUP: 0}, {MARKUP: 0}, {MARKUP: reward}, {MARKUP: reward < 0})
        assert "recording" in shown(run) and "secret-token" not in run._repr_html_()
    book = rollbook.open(url)
    stored = book.run(MARKUP)
    assert [shown(thing).count(MARKUP) for thing in (run, stored, book, stored.rollout(0))] == [7, 7, 5, 1]
    assert "config, the first 20 of 103 entries" in shown(stored)
    assert 'points="0.0,0.0 360.0,60.0"' in stored.rollout(0)._repr_html_()


def test_a_notebook_shows_the_start_of_what_is_large(store):
    for number in range(12):
        with rollbook.init(id=f"r{number}", url=store) as run:
            record_steps(run.recorder(sample=0 if number == 0 else 1), 0, 20_000 if number == 11 else 1)
    book = rollbook.open(store)
    assert {"the newest 10 of 12 runs", "r11", "r2"} <= set(shown(book)) and "r1" not in shown(book)
    assert {"20,000", "the reward of all agents in its first 500 steps, from 1 to 1"} <= set(
        shown(book.run("r11").rollout(0))
    )
    assert "0 stored steps, in run r0" in shown(book.run("r0").rollout(0))
    assert "0 runs" in shown(rollbook.open(store, project="other"))
