"""`run.log`, and what `import rollbook` loads."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rollbook
from support.processes import python


class Tensor:
    def item(self):
        return 7


def logged(url):
    rows = rollbook.open(url).runs()[0].metrics().to_pylist()
    return [(row["name"], row["step"], row["value"]) for row in rows]


def test_nested_dicts_and_anything_with_item_are_logged(url):
    with rollbook.init(url=url, strict=True) as run:
        run.log({"a": {"b": {"c": 1}, 2: True}, "array": np.float16([0.5]), "none": None, "tensor": Tensor()})
    assert logged(url) == [("a/2", 0, 1), ("a/b/c", 0, 1), ("array", 0, 0.5), ("tensor", 0, 7)]


def test_the_step_is_the_clock_unless_it_is_given(store):
    with rollbook.init(url=store, strict=True) as run:
        run.vector_recorder(4).step(None, None, 0, False)
        run.recorder(phase="eval").step(0, None, 0, False)
        run.log({"x": 1})
        for step in (0, np.int32(5), 6.0, Tensor()):
            run.log({"x": 2}, step=step)
        assert run.step == 4
    assert logged(store) == [("x", 0, 2), ("x", 4, 1), ("x", 5, 2), ("x", 6, 2), ("x", 7, 2)]


def test_nan_and_the_infinities_stay_what_they_are(url):
    with rollbook.init(url=url, strict=True) as run:
        run.log({"a": math.nan, "b": math.inf, "c": -math.inf})
    assert [repr(value) for _, _, value in logged(url)] == ["nan", "inf", "-inf"]


@pytest.mark.parametrize(
    "bad", ["0.5", [1, "2"], np.ones(65), 1j, 10**400, object()], ids=lambda bad: type(bad).__name__
)
def test_a_bad_value_is_warned_about_once_and_counted_and_the_others_are_kept(store, bad):
    with pytest.warns(rollbook.RollbookWarning, match="'bad'") as warnings, rollbook.init(url=store) as run:
        for step in range(2):
            run.log({"bad": bad, "good": 1}, step)
    assert len([warning for warning in warnings if warning.category is rollbook.RollbookWarning]) == 1
    assert logged(store) == [("good", 0, 1), ("good", 1, 1)]
    assert rollbook.open(store).run(run.id).dropped == {"metrics": 2}


@pytest.mark.parametrize(("values", "step"), [(0.5, None), ({"x": 1}, np.nan), ({"x": 1}, "3"), ({"x": 1}, np.ones(2))])
def test_a_bad_call_raises_only_in_a_strict_run(store, values, step):
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="not recorded"):
        run.log(values, step)
    assert logged(store) == []
    with rollbook.init(url=store, strict=True) as run, pytest.raises(rollbook.RollbookError, match="not recorded"):
        run.log(values, step)


def test_a_dict_that_holds_itself_loses_no_other_value(store):
    values = {"x": 1}
    values["again"] = values
    with rollbook.init(url=store) as run, pytest.warns(rollbook.RollbookWarning, match="not recorded"):
        run.log(values)
    assert logged(store) == [("x", 0, 1)]


def test_analysis_and_compat_load_on_first_use():
    script = """
        import sys, rollbook
        print([name for name in ("rollbook.analysis", "rollbook.compat", "pyarrow", "pandas") if name in sys.modules])
        print(rollbook.analysis.lives.__name__, rollbook.compat.__name__, hasattr(rollbook, "analyses"))
    """
    assert python(script).stdout.splitlines() == ["[]", "lives rollbook.compat False"]


def test_a_strict_run_raises_at_the_call_whatever_its_thread_is_called(store):
    with rollbook.init(url=store, strict=True) as run, ThreadPoolExecutor(1, "rollbook-x") as thread:
        assert isinstance(thread.submit(run.log, {"loss": "text"}).exception(), rollbook.RollbookError)
