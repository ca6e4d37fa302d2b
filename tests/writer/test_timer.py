"""`run.timer`."""

import contextlib
import copy
import gc
import pickle
import signal
import threading
import time
import weakref

import pytest

import rollbook
from support.processes import python


@pytest.fixture
def advance(monkeypatch):
    """Moves the stopwatch's clock, which otherwise stands still."""
    passed = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(passed))
    return passed.append


@pytest.fixture
def run(store):
    with rollbook.init(url=store, strict=True) as run:
        yield run


def logged(url, name):
    table = rollbook.open(url).runs()[0].metrics(name=name)
    return list(zip(table["step"].to_pylist(), table["value"].to_pylist(), strict=True))


def test_all_three_forms_add_to_the_timer_of_one_name(run, advance):
    timer = run.timer("update")
    assert (timer.total, timer.count, timer.mean, timer.ema) == (0, 0, None, None)

    @run.timer("update")
    def update(seconds, *, result):
        advance(seconds)
        return result

    assert (update(1, result="loss"), update.__name__) == ("loss", "update")
    advance(100)
    with pytest.raises(KeyError), run.timer("update"):
        advance(2)
        raise KeyError
    timer.start()
    advance(6)
    assert timer.stop() == 6
    assert (timer.total, timer.count, timer.mean) == (9, 3, 3)
    assert timer.ema == pytest.approx(0.9 * (0.9 * 1 + 0.1 * 2) + 0.1 * 6)
    assert run.timer("other").count == 0
    assert copy.deepcopy(timer) is timer


def test_recursion_counts_each_call_and_each_second_once(run, advance):
    @run.timer("search")
    def search(depth):
        advance(1)
        for _ in range(2 if depth else 0):
            search(depth - 1)

    search(2)
    assert (run.timer("search").total, run.timer("search").count) == (7, 7)


def test_threads_time_their_own_sections(run, advance):
    meeting = threading.Barrier(4, action=lambda: advance(1))

    def work():
        for _ in range(50):
            with run.timer("work"):
                meeting.wait()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (run.timer("work").total, run.timer("work").count) == (200, 200)


def test_flush_and_finish_log_the_figures_on_the_clock_without_a_row_a_call(url, advance):
    with rollbook.init(url=url, strict=True) as run:
        run.timer("unused")
        for step in range(1, 1001):
            run.set_step(step)
            with run.timer("env"):
                advance(2)
        assert run.flush()
        rows = logged(url, "time/env/total")
        assert rows[-1] == (1000, 2000) and len(rows) < 100
        assert run.flush()
        assert logged(url, "time/env/total") == rows
        run.set_step(1001)
        with run.timer("env"):
            advance(1003)
    assert (logged(url, "time/env/total")[-1], logged(url, "time/env/mean")[-1]) == ((1001, 3003), (1001, 3))
    assert logged(url, "time/unused/total") == []


@pytest.mark.parametrize(
    ("ending", "code"), [("pass", 0), ("1 / 0", 1), ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM)]
)
def test_a_program_that_never_calls_finish_logs_its_timers(store, ending, code):
    script = f"""
        import signal, sys, rollbook
        timer = rollbook.init(url=sys.argv[1]).timer("t")
        timer.start()
        print(timer.stop(), flush=True)
        {ending}
    """
    result = python(script, store)
    assert result.returncode == code, result.stderr
    assert logged(store, "time/t/total") == [(0, float(result.stdout))]


def test_a_fork_logs_its_own_time_only(store):
    script = """
        import multiprocessing, sys, time, rollbook
        now = 0
        time.perf_counter = lambda: now
        with rollbook.init(url=sys.argv[1]) as run:
            @run.timer("t")
            def work(seconds):
                global now
                now += seconds
            work(1)
            child = multiprocessing.get_context("fork").Process(target=work, args=(10,))
            child.start()
            child.join()
    """
    result = python(script, store)
    assert result.returncode == 0, result.stderr
    assert sorted(logged(store, "time/t/total")) == [(0, 1), (0, 10)]


def test_an_unpickled_timer_starts_from_zero(store, run, advance):
    with run.timer("t") as timer:
        advance(1)
    other_run, other = pickle.loads(pickle.dumps((run, timer)))
    assert other_run.timer("t") is other
    with other:
        advance(10)
    assert other_run.finish() and run.flush()
    assert sorted(logged(store, "time/t/total")) == [(0, 1), (0, 10)]


def test_a_timer_does_not_keep_a_discarded_run_open():
    other = rollbook.init(mode="offline")
    with other.timer("t"):
        session = weakref.ref(other._session)
    del other
    gc.collect()
    assert session() is None


@pytest.mark.parametrize("strict", [False, True])
def test_stopping_a_timer_that_is_not_running_is_reported(store, strict):
    expect = pytest.raises(rollbook.RollbookError) if strict else pytest.warns(rollbook.RollbookWarning)
    with rollbook.init(url=store, strict=strict) as run, expect:
        run.timer("t").stop()
    assert (run.timer("t").count, rollbook.open(store).run(run.id).dropped) == (0, {"timings": 1})


def test_a_disabled_run_still_times(store, advance):
    with rollbook.init(url=store, mode="disabled") as run, run.timer("t") as timer:
        advance(2)
    assert timer.total == 2 and not store.exists()


@pytest.mark.parametrize("name", ["", None, contextlib.suppress])
def test_a_name_must_be_text(run, name):
    with pytest.raises((TypeError, ValueError), match="a timer's name must be"):
        run.timer(name)
