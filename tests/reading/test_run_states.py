"""A run's state, name and config, from all its writers. Each `init` of the same id here is a writer of its own."""

import contextlib

import pytest

import rollbook


def join(store, **arguments):
    return rollbook.init(id="r", url=store, **arguments)


@contextlib.contextmanager
def failing(run):
    with pytest.raises(ZeroDivisionError), run:
        yield run
        raise ZeroDivisionError


def train(run, phase="train"):
    recorder = run.recorder(phase=phase)
    recorder.reset(0)
    recorder.step(0, 0, 1.0, True)


def state(store):
    return rollbook.open(store).run("r").state


def test_an_evaluator_that_ends_cleanly_does_not_hide_the_learners_failure(url):
    with join(url) as evaluator:
        with failing(join(url)) as learner:
            train(learner)
        evaluator.log({"x": 0})
    assert state(url) == "failed"
    with join(url) as later:
        later.log({"x": 0})
    assert state(url) == "failed"


@pytest.mark.parametrize("learner", ["takes steps", "only logs"])
@pytest.mark.parametrize("placed_by", ["nothing", "set_step", "resume_step"])
def test_a_later_evaluator_does_not_replace_a_failed_attempt(store, learner, placed_by):
    with failing(join(store)) as run:
        train(run) if learner == "takes steps" else run.log({"loss": 0}, step=1)
    with join(store, resume_step=1 if placed_by == "resume_step" else None) as evaluator:
        if placed_by == "set_step":
            evaluator.set_step(1)
        train(evaluator, "eval")
        evaluator.log({"score": 0})
    assert state(store) == "failed"


@pytest.mark.parametrize("resume_step", [None, 10])
def test_an_offline_learner_that_gets_further_replaces_its_failed_attempt(store, resume_step):
    with failing(join(store)) as run:
        run.log({"loss": 0}, step=10)
        train(run, "eval")
    with join(store, resume_step=resume_step) as run:
        run.log({"loss": 0}, step=20)
        train(run, "eval")
    assert state(store) == "finished"


def test_a_new_attempt_decides_the_state(store):
    with failing(join(store)) as run:
        train(run)
    with join(store) as run:
        train(run)
    assert state(store) == "finished"
    with failing(join(store)) as evaluator:
        evaluator.log({"x": 0})
    assert state(store) == "failed"
    with join(store) as evaluator:
        evaluator.log({"x": 0})
    assert state(store) == "finished"


@pytest.mark.parametrize(("resume_step", "expected"), [(1, "finished"), (None, "failed")])
def test_beside_a_writer_that_lives_on_only_a_resume_begins_a_new_attempt(store, resume_step, expected):
    with join(store):
        with failing(join(store)) as run:
            train(run)
        with join(store, resume_step=resume_step) as run:
            train(run)
    assert state(store) == expected


def test_name_group_and_config_each_come_from_the_first_writer_that_gives_one(store):
    for arguments in ({}, {"name": "a"}, {"name": "b", "config": {"lr": 1}}, {"group": "g", "config": {"lr": 2}}):
        join(store, **arguments).finish()
    run = rollbook.open(store).run("r")
    assert (run.name, run.group, run.config) == ("a", "g", {"lr": 1})
