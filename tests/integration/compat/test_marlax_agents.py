"""Q-tables through the tracer, and the pickles of earlier experiments."""

import json
import os
import pickle
from collections import OrderedDict, defaultdict
from functools import partial

import numpy as np
import pytest

import rollbook
from support.marlax import ACTIONS, Agent, env_of, frame, log, numbered_tables
from support.processes import python

STATE = (((1, 2), (3, 4)), None)


def write_pickles(log_path, tables, protocol=4):
    (log_path / "qvals").mkdir(parents=True)
    for number, table in enumerate(tables):
        data = table if isinstance(table, bytes) else pickle.dumps(table, protocol)
        (log_path / "qvals" / f"agent_{number}.pkl").write_bytes(data)


def tables_of(agents):
    return [agent.q_table for agent in agents]


def test_agents_come_back_in_agent_order_in_a_new_process(new_tracer, log_path, tracer_url):
    tables = numbered_tables(12)
    new_tracer().export_agents(env_of(tables))
    text = """
        import sys
        from rollbook.compat.marlax import Tracer
        class Agent:
            def __init__(self):
                self.q_table = {}
        print([agent.q_table for agent in Tracer(sys.argv[1]).import_agents(Agent)])
    """
    assert python(text, log_path).stdout.strip() == repr(tables)
    assert len(rollbook.open(tracer_url).runs()[0].writers) == 1


def test_pickled_agents_come_back_in_agent_order(new_tracer, log_path):
    write_pickles(log_path, numbered_tables(12))
    (log_path / "qvals" / "agent_notes.pkl").write_bytes(b"not an agent")
    assert tables_of(new_tracer().import_agents(Agent)) == numbered_tables(12)
    assert os.listdir(log_path) == ["qvals"]


def test_each_table_is_filled_in_place_and_its_default_still_works(new_tracer):
    trained, tracer = Agent(), new_tracer()
    trained.q_table[STATE]["up"] = 0.1
    tracer.export_agents(env_of([trained.q_table] * 2))
    first, second = tracer.import_agents(Agent)
    assert first.q_table is first.first_table and first.q_table == trained.q_table
    assert first.q_table["unseen"] == dict.fromkeys(ACTIONS, 0.0)
    first.q_table[STATE]["up"] = 9.0
    assert second.q_table == trained.q_table == tracer.import_agents(Agent)[0].q_table


@pytest.mark.parametrize(
    ("default", "saved", "unseen"),
    [
        (partial(int, 0), {STATE: 0, "other": 0.5}, lambda table: table["unseen"]),
        (lambda: defaultdict(float), {STATE: {"up": 0.5}}, lambda table: table[STATE]["unseen"]),
    ],
)
def test_single_values_and_rows_with_defaults_come_back(new_tracer, default, saved, unseen):
    tracer = new_tracer()
    tracer.export_agents(env_of([defaultdict(default, saved)]))
    (agent,) = tracer.import_agents(lambda: env_of([defaultdict(default, {"stale": 1})]).agents[0])
    assert agent.q_table == saved
    assert unseen(agent.q_table) == 0


def test_only_the_latest_export_is_imported(new_tracer, log_path, tracer_url):
    write_pickles(log_path, numbered_tables(4, 100))
    new_tracer().export_agents(env_of(numbered_tables(3)))
    new_tracer().export_agents(env_of(numbered_tables(2, 50)))
    assert tables_of(new_tracer().import_agents(Agent)) == numbered_tables(2, 50)


def test_an_export_that_fails_halfway_says_so_and_leaves_the_one_before(new_tracer):
    tracer = new_tracer()
    tracer.export_agents(env_of(numbered_tables(2)))
    with pytest.warns(rollbook.RollbookWarning), pytest.raises(rollbook.RollbookError, match="agent 1's q_table"):
        tracer.export_agents(env_of([*numbered_tables(1, 50), {STATE: "text"}]))
    tracer.close()
    assert tables_of(new_tracer().import_agents(Agent)) == numbered_tables(2)


def test_earlier_pickles_are_still_found_once_frames_are_logged(new_tracer, log_path):
    write_pickles(log_path, numbered_tables(2))
    log(new_tracer(), [frame()], who="testing")
    assert tables_of(new_tracer().import_agents(Agent)) == numbered_tables(2)


def test_agents_in_another_store_are_not_replaced_by_older_pickles(new_tracer, log_path, store, monkeypatch):
    write_pickles(log_path, numbered_tables(2))
    monkeypatch.setenv("ROLLBOOK_URL", str(store))
    new_tracer().export_agents(env_of(numbered_tables(2, 50)))
    monkeypatch.delenv("ROLLBOOK_URL")
    with pytest.raises(rollbook.RollbookError, match="set ROLLBOOK_URL as it was"):
        new_tracer().import_agents(Agent)


def test_having_no_agents_is_an_error_that_says_what_to_call(new_tracer):
    tracer = new_tracer()
    for _ in range(2):
        with pytest.raises(rollbook.RollbookError, match="call export_agents first"):
            tracer.import_agents(Agent)
        log(tracer, [frame()])


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"project": "marlax", "run": 7})])
def test_a_damaged_pointer_is_named_and_kept(new_tracer, log_path, text):
    log_path.mkdir()
    (log_path / "rollbook.json").write_text(text)
    with pytest.raises(rollbook.RollbookError, match=r"rollbook\.json is damaged"):
        new_tracer()._init_logger(10, 0)
    assert (log_path / "rollbook.json").read_text() == text


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_defaultdicts_and_numpy_values_are_read(new_tracer, log_path, protocol):
    numpy_state = (((np.int64(1), np.int32(2)),), np.str_("ul"))
    tables = [
        defaultdict(partial(int, 0), {STATE: 0, numpy_state: np.float64(0.1)}),
        defaultdict(partial(defaultdict, float), {STATE: defaultdict(float, up=np.float32(0.1), down=-np.inf)}),
        OrderedDict({STATE: dict.fromkeys(ACTIONS, 0.25)}),
        {STATE: np.array([0.5, 1.5], ">f4")},
    ]
    write_pickles(log_path, tables, protocol)
    found = tables_of(new_tracer().import_agents(Agent))
    assert found[:3] == tables[:3]
    assert type(found[1][STATE]["up"]) is np.float32
    assert found[3][STATE].tolist() == [0.5, 1.5]


def test_a_pickle_from_numpy_1_is_read(new_tracer, log_path):
    data = pickle.dumps({STATE: np.float64(0.1)}, 2).replace(b"numpy._core", b"numpy.core")
    write_pickles(log_path, [data])
    assert tables_of(new_tracer().import_agents(Agent)) == [{STATE: 0.1}]


class Asks:
    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ({STATE: Asks(os.mkdir, "ran")}, "mkdir"),
        ({STATE: Asks(eval, "open('ran', 'w')")}, "builtins.eval"),
        (defaultdict(partial(os.mkdir, "ran")), "mkdir"),
        ({STATE: Asks(partial(int, 0))}, "functools.partial"),
        ({STATE: np.array([None])}, "numpy.dtype(O8)"),
        (b"cmodule_that_runs\nname\n.", "module_that_runs.name"),
        (b"cnumpy\ndtype.type\n.", "numpy.dtype.type"),
    ],
)
def test_a_pickle_that_asks_for_more_is_refused_by_name(new_tracer, log_path, tmp_path, monkeypatch, table, name):
    (tmp_path / "module_that_runs.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    write_pickles(log_path, [table])
    with pytest.raises(rollbook.RollbookError, match=r"agent_0\.pkl asks for .* nothing in it ran") as refused:
        new_tracer().import_agents(Agent)
    assert name in str(refused.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("table", [b"", pickle.dumps(numbered_tables(1)[0])[:-9], [1.0]])
def test_a_pickle_that_is_no_q_table_is_named(new_tracer, log_path, table):
    write_pickles(log_path, [table])
    with pytest.raises(rollbook.RollbookError, match=r"agent_0\.pkl cannot be read as a Q-table"):
        new_tracer().import_agents(Agent)


def test_a_missing_pickle_does_not_shift_the_other_agents(new_tracer, log_path):
    write_pickles(log_path, numbered_tables(3))
    (log_path / "qvals" / "agent_1.pkl").unlink()
    with pytest.raises(rollbook.RollbookError, match=r"agent_1\.pkl is missing"):
        new_tracer().import_agents(Agent)


@pytest.mark.parametrize("table", [{1: float}, {1: {"up": float}}, {(1, float): 0.0}])
def test_a_name_that_is_allowed_as_a_default_is_refused_by_name_as_data(new_tracer, log_path, table):
    (log_path / "qvals").mkdir(parents=True)
    (log_path / "qvals" / "agent_0.pkl").write_bytes(pickle.dumps(table))
    with pytest.raises(rollbook.RollbookError, match=r"asks for 'builtins\.float'"):
        new_tracer().import_agents(Agent)
