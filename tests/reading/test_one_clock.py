"""A run has one clock, however many writers it has. Each `init` of the same id here is a writer of its own."""

import random
import time

import numpy as np
import pytest

import rollbook


def play(run, steps, length=5, **options):
    recorder = run.recorder(**options)
    for step in range(steps):
        if step % length == 0:
            recorder.reset(0)
        recorder.step(0, 0, 1.0, step % length == length - 1)


def join(url, **arguments):
    return rollbook.init(id="r", url=url, strict=True, **arguments)


def steps_of(url, table="episodes", **filters):
    return getattr(rollbook.open(url).run("r"), table)(**filters)["step"].to_pylist()


@pytest.mark.parametrize("seed", range(3))
def test_whatever_writers_do_in_turn_lies_at_the_steps_that_all_had_taken(store, seed):
    rng, total = random.Random(seed), 0
    expected = {"train": [], "eval": [], "logged": [], "saved": []}
    with join(store) as first, join(store) as second, join(store) as third:
        runs = [first, second, third]
        recorders = [run.vector_recorder(lanes, autoreset="same_step") for lanes, run in enumerate(runs, start=1)]
        for lanes, recorder in enumerate(recorders, start=1):
            recorder.reset(np.zeros(lanes))
        for _ in range(400):
            time.sleep(1e-5)  # times are kept in microseconds
            who, what = rng.randrange(3), rng.choices(["step", "eval", "log", "save", "flush"], [80, 5, 10, 2, 1])[0]
            if what == "step":
                total += who + 1
                ends = np.array([rng.random() < 0.2 for _ in range(who + 1)])
                recorders[who].step(np.zeros(who + 1), np.zeros(who + 1), np.ones(who + 1), ends)
                expected["train"] += [total] * ends.sum()
            elif what == "eval":
                play(runs[who], 5, phase="eval")
                expected["eval"].append(total)
            elif what == "log":
                runs[who].log({"x": 0})
                expected["logged"].append(total)
            elif what == "save":
                runs[who].save_qtable(np.eye(2))
                expected["saved"].append(total)
            else:
                runs[who].flush()
    assert {
        "train": sorted(steps_of(store, phase="train", outcome="terminated")),
        "eval": sorted(steps_of(store, phase="eval")),
        "logged": steps_of(store, "metrics"),
        "saved": [table.step for table in rollbook.open(store).run("r").qtables()],
    } == expected


def test_a_later_init_goes_on_from_where_the_run_stood_for_tables_filters_sql_and_curves(url):
    for _ in range(2):
        with join(url) as run:
            play(run, 10)
            assert run.step == 10
    book = rollbook.open(url)
    assert steps_of(url) == [5, 10, 15, 20]
    assert steps_of(url, step=slice(10, 20)) == [10, 15]
    assert book.sql("select episode from episodes where step = 20").to_pylist() == [{"episode": 1}]
    assert book.sql("select max(step) as last from episodes")["last"].to_pylist() == [20]
    assert rollbook.analysis.curves(book.runs(), bins=4)["step"].to_pylist() == [5, 10, 15, 20]


def test_a_long_run_is_placed_closely_and_its_pauses_exactly(store):
    with join(store) as learner, join(store) as first, join(store) as second:
        recorders = [first.recorder(), second.recorder()]
        for recorder in recorders:
            recorder.reset(0)
        for _ in range(3):
            for step in range(1, 5001):
                for recorder in recorders:
                    recorder.step(0, 0, 1.0, step % 100 == 0)
                    if step % 100 == 0:
                        recorder.reset(0)
            time.sleep(0.03)
            learner.log({"x": 0})
            time.sleep(0.03)
    assert steps_of(store, "metrics") == [10_000, 20_000, 30_000]
    assert sorted(steps_of(store)) == pytest.approx(np.arange(200, 30_001, 200).repeat(2), abs=30_000 / 512)


def test_a_step_that_the_user_gives_is_never_shifted(store):
    with join(store) as run:
        play(run, 10)
    with join(store) as run:
        run.log({"given": 0}, step=3)
        run.log({"clock": 0})
        run.save_qtable(np.eye(2), step=4)
        play(run, 5)
        run.set_step(100)
        play(run, 5)
    with join(store) as run:
        play(run, 5)
    assert steps_of(store) == [5, 10, 15, 105, 110]
    assert steps_of(store, "metrics") == [10, 3]
    assert rollbook.open(store).run("r").qtable().step == 4


@pytest.mark.parametrize("updates", [20, 1500])
def test_ranks_that_each_set_the_step_are_not_added_up(store, updates):
    with join(store) as first, join(store) as second:
        recorders = [first.recorder(), second.recorder()]
        for update in range(1, updates + 1):
            for recorder in recorders:
                recorder.reset(0)
                recorder.step(0, 0, 1.0, True)
            for run in (first, second):
                run.set_step(2 * update)
                run.log({"loss": 0})
    assert steps_of(store, "metrics") == np.arange(2, 2 * updates + 1, 2).repeat(2).tolist()
    assert max(steps_of(store)) == 2 * updates - 1


def test_other_writers_count_on_from_a_step_that_one_has_set(store):
    with join(store) as learner, join(store) as worker:
        play(worker, 5)
        learner.set_step(1000)
        play(worker, 10)
        learner.log({"x": 0})
    assert (steps_of(store), steps_of(store, "metrics")) == ([5, 1005, 1010], [1010])


def test_a_resume_cuts_all_writers_at_the_runs_clock_and_its_ranks_are_added_up_from_there(url):
    def train(**arguments):
        with join(url, **arguments) as first:
            play(first, 5)
            with join(url, **arguments) as second:
                for run in (second, first, second):
                    play(run, 5)
                    run.log({"x": 0})

    train()
    train(resume_step=10)
    stored = rollbook.open(url).run("r")
    assert sorted(steps_of(url)) == [5, 10, 15, 20, 25, 30]
    assert sorted(steps_of(url, superseded=True)) == [5, 10, 15, 15, 20, 20, 25, 30]
    assert steps_of(url, "metrics") == [10, 20, 25, 30]
    assert (stored.steps().num_rows, stored.steps(superseded=True).num_rows) == (30, 40)


def test_values_of_a_run_without_steps_count_for_each_name_over_its_attempts(url):
    with join(url) as run:
        for index in range(10):
            run.log({"loss": index} | ({"rare": index} if index % 5 == 0 else {}))
        run.log({"given": 0}, step=7)
    assert steps_of(url, "metrics", name="loss") == list(range(10))
    assert steps_of(url, "metrics", name=["given", "rare"]) == [7, 0, 1]
    with join(url) as run:
        run.log({"loss": 10, "rare": 10})
    assert steps_of(url, "metrics", step=[2, 10]) == [2, 10, 2]
    with join(url, resume_step=4) as run:
        run.log({"loss": -1})
    losses = rollbook.open(url).run("r").metrics(name="loss")
    assert (losses["step"].to_pylist(), losses["value"].to_pylist()) == ([0, 1, 2, 3, 4], [0, 1, 2, 3, -1])


def test_values_are_not_counted_once_another_writer_takes_steps(store):
    with join(store) as learner, join(store) as worker:
        learner.log({"x": 0})
        learner.log({"x": 1})
        play(worker, 5)
        learner.log({"x": 2})
    assert steps_of(store, "metrics") == [0, 0, 5]


def test_a_step_between_two_is_kept_at_the_nearest(store):
    with join(store) as run:
        for step in (0.5, 1.5, np.float32(2.5), 6.2):
            run.log({"x": 0}, step=step)
        run.set_step(9.9)
        run.save_qtable(np.eye(2), step=4.4)
        assert run.step == 10
    assert steps_of(store, "metrics") == [1, 2, 3, 6]
    assert rollbook.open(store).run("r").qtable().step == 4


@pytest.mark.parametrize("arguments", [{}, {"resume_step": 10}], ids=["set_step", "resume_step"])
@pytest.mark.parametrize("later_steps", [0, 10])
def test_an_evaluator_of_an_older_checkpoint_places_only_its_own_rows(store, arguments, later_steps):
    with join(store) as run:
        play(run, 15)
    with join(store) as learner:
        play(learner, 5)
        with join(store, **arguments) as evaluator:
            if not arguments:
                evaluator.set_step(10)
            play(learner, later_steps)
            play(evaluator, 5, phase="eval")
            evaluator.log({"score": 0})
    with join(store) as run:
        play(run, 5)
    assert steps_of(store, phase="train") == list(range(5, 26 + later_steps, 5))
    assert steps_of(store, phase="eval") == steps_of(store, "metrics") == [10]


def test_a_learner_that_only_sets_its_steps_is_not_moved_back_by_an_evaluator(store):
    with join(store) as learner, join(store) as evaluator, join(store) as logger:
        for run, step in ((learner, 100), (evaluator, 50), (evaluator, 200), (evaluator, 70), (learner, 300)):
            run.set_step(step)
            run.log({"own": 0})
            logger.log({"clock": 0})
    assert steps_of(store, "metrics", name="own") == [50, 70, 100, 200, 300]
    assert steps_of(store, "metrics", name="clock") == [100, 100, 200, 200, 300]


def test_a_resume_after_an_ended_attempt_sets_the_clock_though_other_writers_take_its_steps(store):
    with join(store) as run:
        play(run, 20)
    with join(store) as actor, join(store, resume_step=10) as learner:
        play(actor, 5)
        learner.log({"x": 0})
    assert (steps_of(store), steps_of(store, "metrics")) == ([5, 10, 15], [15])


@pytest.mark.parametrize(("gives_steps", "expected"), [(True, [2000, 5000, 8000]), (False, [2, 5, 8])])
def test_evaluations_and_qtables_of_a_run_without_steps_lie_at_the_step_logged_last(url, gives_steps, expected):
    with join(url) as run:
        for update in range(9):
            step = 1000 * update if gives_steps else None
            run.log({"loss": 0}, step=step)
            if update % 3 == 2:
                play(run, 5, phase="eval")
                run.log({"score": 0})
                run.save_qtable(np.eye(2))
    assert steps_of(url) == [table.step for table in rollbook.open(url).run("r").qtables()] == expected


def test_a_resume_supersedes_the_evaluations_of_a_run_without_steps(store):
    for arguments, steps in (({}, [100, 200, 300]), ({"resume_step": 100}, [150, 250])):
        with join(store, **arguments) as run:
            for step in steps:
                run.log({"loss": 0}, step=step)
                play(run, 5, phase="eval")
    assert steps_of(store) == [100, 150, 250]
    assert rollbook.open(store).run("r").steps().num_rows == 15
