"""Tags, notes, renaming, regrouping and config updates, in every kind of store."""

import contextlib
import copy
import itertools
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import grpc
import numpy as np
import pytest

import rollbook
from rollbook import analysis
from rollbook._catalog import refresh
from rollbook.v1 import runs_pb2, service_pb2, service_pb2_grpc
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import record_steps
from support.dashboard import MARKUP
from support.processes import python


def record(url, id="r", **options):
    with rollbook.init("p", id=id, url=url, strict=True, **options) as run:
        record_steps(run.recorder(), 0, 3)


def found(url, run="r", **options):
    return rollbook.open(url, **options).run(run)


def labels(run):
    return run.name, run.group, run.tags, run.notes


@pytest.fixture
def settled(monkeypatch):
    """The catalog trusts a run at once, as it does one that ended a while ago."""
    monkeypatch.setattr(refresh, "_RACE_SECONDS", -1.0)


def test_everything_sees_an_edit(url, settled, command, monkeypatch, tmp_path):
    record(url, name="typo", group="pop", tags=["a", "b", "a"], notes="first")
    record(url, "s", group="ppo", tags="best")
    book = rollbook.open(url)
    assert [labels(run) for run in book.runs()] == [("typo", "pop", ("a", "b"), "first"), ("s", "ppo", ("best",), "")]
    run = book.run("typo")
    run.update(name="right", group="ppo", tags="best", notes="one\ntwo")

    with pytest.raises(rollbook.RollbookError, match="no run"):
        book.run("typo")
    assert labels(run) == labels(book.run("right")) == ("right", "ppo", ("best",), "one\ntwo")
    assert [[run.id for run in book.runs(tag=tag)] for tag in ("best", "a", "b")] == [["r", "s"], [], []]
    assert set(analysis.curves(book.runs(), bins=1, resamples=10)["group"].to_pylist()) == {"ppo"}
    query = "select tags, notes, count(*) as n from steps join runs using (run) where name = 'right' group by all"
    assert book.sql(query).to_pylist() == [{"tags": ["best"], "notes": "one\ntwo", "n": 3}]
    monkeypatch.setenv("ROLLBOOK_CACHE", str(tmp_path / "another cache"))
    assert labels(book.run("right")) == labels(run)
    assert command("verify", "--url", url)[0] == 0

    run.update(group=None, tags=[], notes="")
    assert labels(book.runs()[0]) == ("right", None, (), "")


def test_a_catalog_that_was_warm_finds_a_new_name_beside_an_old_one(store, settled):
    record(store, name="a")
    record(store, "s", name="b")
    assert found(store, "a").id == "r"
    found(store, "s").update(name="a")
    with pytest.raises(rollbook.RollbookError, match="several runs are named"):
        found(store, "a")


def test_neither_a_flush_nor_a_restart_undoes_an_edit(url):
    given = {"name": "typo", "group": "pop", "tags": ["old"], "notes": "old"}
    with rollbook.init("p", id="r", url=url, **given) as run:
        assert run.flush()
        found(url).update(name="right", group="ppo", tags=["new"], notes="new")
        assert found(url, "right").state == "running"
    record(url, resume_step=0, **given)
    assert labels(found(url)) == ("right", "ppo", ("new",), "new")
    record(url, resume_step=0, name="other", tags=["old", "resumed"], notes="again")
    record(url, resume_step=0, **given)
    assert labels(found(url)) == ("right", "ppo", ("new", "resumed"), "again")


def test_edits_of_different_fields_at_once_all_hold(url):
    record(url)
    fields = ("name", "group", "tags", "notes")
    with ThreadPoolExecutor(4) as threads:
        for text in ("one", "two", "three"):
            runs = [found(url) for _ in fields]
            list(threads.map(lambda run, field, text=text: run.update(**{field: text}), runs, fields))
            assert labels(found(url)) == (text, text, (text,), text)


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"tags": map(str, itertools.count())}, ValueError, "limit of 64"),
        ({"tags": ["x" * 201]}, ValueError, "at most 200 bytes"),
        ({"tags": [" "]}, ValueError, "not blank"),
        ({"tags": ["a\nb"]}, ValueError, "one line"),
        ({"tags": [1]}, TypeError, "must be text"),
        ({"tags": b"ab"}, TypeError, "list of strings"),
        ({"tags": {"a": 1}}, TypeError, "list of strings"),
        ({"notes": "é" * 8193}, ValueError, "at most 16,384 bytes"),
        ({"notes": "\ud800"}, ValueError, "valid text"),
        ({"notes": ["a"]}, TypeError, "must be text"),
        ({"name": ""}, ValueError, "not empty"),
    ],
)
def test_wrong_input_is_refused_and_changes_nothing(store, wrong, error, message):
    record(store)
    with pytest.raises(error, match=message):
        rollbook.init(url=store, **wrong)
    with pytest.raises(error, match=message):
        found(store).update(group="changed", **wrong)
    assert [labels(run) for run in rollbook.open(store).runs()] == [("r", None, (), "")]


def test_a_server_checks_what_another_client_sends(server):
    with pytest.raises(grpc.RpcError, match="limit of 64"), raw.Call(server.url, raw.writer(tags=["a"] * 65)):
        pass
    with raw.Call(server.url) as call:
        for values, batch, refusal in [("[1]", 1, "must be a mapping"), ("{}", 0, "config_batch"), ('{"a":1}', 3, "")]:
            said = call.send(config_updates={"updates": [{"values": values}]}, status={"config_batch": batch})
            assert refusal in said and bool(said) == bool(refusal)
        call.finish()
    unknown = runs_pb2.Edit.FromString(b"\xf8\x07\x01")
    with raw.channel_to(server.url) as channel:
        for id, edit, message in [("r1", {"name": ""}, "empty"), ("r1", unknown, "upgrade"), ("no", {}, "no run")]:
            request = service_pb2.EditRequest(run={"project": "raw", "id": id}, edit=edit)
            with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
                list(service_pb2_grpc.RollbookServiceStub(channel).Edit(request))
    assert (found(server.url, "r1").name, found(server.url, "r1").config) == ("r1", {"a": 1})


def test_only_a_runs_user_or_an_admin_edits_it(store, command):
    with serving_in_thread(Settings(store, port=0, http_port=0, admin_token="root")) as server:
        where = ("--url", server.url, "--admin-token", "root")
        ann, bob = (command("token", "create", name, "--role", "write", *where)[1].strip() for name in ("ann", "bob"))
        record(server.url, token=ann)
        with pytest.raises(rollbook.RollbookError, match=r"belongs to 'ann'.* to edit it"):
            found(server.url, token=bob).update(group="bob's")
        found(server.url, token=ann).update(name="ann's")
        assert command("edit", "r", "--notes", "seen", *where)[0] == 0
    assert labels(found(store)) == ("ann's", None, (), "seen")


def test_an_edit_is_copied_and_deleted_with_its_run(store, tmp_path, command):
    record(store)
    (run := found(store)).update(name="edited")
    kept = shutil.copytree(store, tmp_path / "copy")
    assert found(kept, "edited").id == "r"
    assert command("delete", "edited", "--yes", "--url", store)[0] == 0
    with pytest.raises(rollbook.RollbookError, match="may have been deleted"):
        run.update(name="late")
    assert not list(store.glob("p/_writers/*"))

    record(store)
    shutil.copytree(kept / "p/_writers/r/edits", store / "p/_writers/r/edits")
    assert found(store).name == "r"  # that edit was of another run


def test_a_damaged_edit_is_reported_and_mended_by_another(store, command):
    record(store)
    found(store).update(name="edited")
    (store / "p/_writers/r/edits/name.json").write_text("{")
    status, said, _ = command("verify", "--url", store)
    assert (found(store).state, status, "edit the run's name again" in said) == ("damaged", 1, True)
    assert command("edit", "r", "--name", "mended", "--url", store)[0] == 0
    assert found(store, "mended").state == "finished"


def test_a_run_of_format_1_can_be_edited(store):
    (marker,) = (Path(__file__).parents[1] / "data/format-1").rglob("_format.json")
    shutil.copytree(marker.parent, store)
    run = rollbook.open(store).runs()[0]
    assert (run.tags, run.notes) == ((), "")
    run.update(tags="old")
    assert [tagged.id for tagged in rollbook.open(store).runs(tag="old")] == [run.id]
    assert json.loads((store / "_format.json").read_text()) == {"format": 2}


def test_the_command_edits_and_show_prints_it_as_text(store, command):
    record(store, group="g", tags=["a", "b"], config={"opt": {"lr": 0.1, "eps": 1}, "gone": None})
    record(store, resume_step=3, config={"opt": {"lr": 0.05, "eps": 1}})
    edit = ("edit", "r", "--url", store)
    said = command(*edit, "--name", "n", "--group", "", "--tag", "c", "--untag", "a", "--notes", "x\n\x1b[2J", "--json")
    assert json.loads(said[1])["tags"] == ["b", "c"]
    assert labels(found(store)) == ("n", None, ("b", "c"), "x\n\x1b[2J")
    lines = [" ".join(line.split()) for line in command("show", "n", "--url", store)[1].splitlines()]
    assert {"tags b, c", "x", "\\x1b[2J", "opt/lr 0.1 0.05", "gone null (not set)"} <= set(lines)
    assert any(line.endswith("resumed from step 3") for line in lines)
    for wrong, message in [((), "say what to change"), (("--untag", "z"), "has no tag"), (("--tag", ""), "not blank")]:
        status, _, complaint = command(*edit, *wrong)
        assert status and message in complaint and "unexpected" not in complaint


def test_a_config_update_is_masked_and_readable_while_the_run_is_live(url, store):
    with rollbook.init("p", id="r", url=url, config={"lr": 0.1, "net": {"width": 8, "depth": 2}}) as run:
        with pytest.warns(rollbook.RollbookWarning, match="hf_token"):
            run.config.update({"net": {"width": 16}, "hf_token": "hunter2hunter2", 3: (Path("a"),)})
        run.config["net"]["width"] = 0
        expected = {"lr": 0.1, "net": {"width": 16}, "hf_token": "***", 3: ("a",)}
        for _ in range(3):  # the update is then no longer in the last batch
            run.log({"loss": 1})
            assert run.flush()
            assert run.config == found(url).config == rollbook.open(url).runs()[0].config == expected
        for step in range(1000):
            run.config.update({"lr": step})
    assert found(url).config == expected | {"lr": 999}
    assert found(url).config_changes == []
    assert not any(b"hunter2" in path.read_bytes() for path in store.rglob("*") if path.is_file())
    with pytest.warns(rollbook.RollbookWarning, match="after the run had finished"):
        run.config.update({"late": 1})


def test_a_config_refuses_what_init_would_and_is_saved_as_a_dict():
    run = rollbook.init(mode="disabled", config={"a": "x" * 600_000}, token="secret-token")
    with pytest.raises(ValueError, match="1 MiB"):
        run.config.update({"b": "x" * 600_000})
    with pytest.raises(TypeError, match="must be a mapping"):
        run.config.update([1])
    with pytest.raises(TypeError, match="cannot be assigned to"):
        run.config["a"] = 1
    run.config.update({"a": 1})
    assert pickle.dumps(run.config).count(b"secret-token") == 0
    assert [(type(one), one) for one in (copy.deepcopy(run.config), pickle.loads(pickle.dumps(run.config)))] == [
        (dict, {"a": 1})
    ] * 2


def test_updates_from_a_worker_and_offline_arrive_and_the_latest_of_each_key_holds(store, command):
    worker = """
import pickle, sys
run = pickle.loads(bytes.fromhex(sys.argv[1]))
assert run.config == {"a": 0, "b": 1}
run.config.update({"a": 2, "b": 2})
"""
    with rollbook.init("p", id="r", url=store, mode="offline", config={"a": 0}, tags="t", notes="n") as run:
        run.config.update({"b": 1})
        done = python(worker, pickle.dumps(run).hex(), env=os.environ | {"ROLLBOOK_QUIET": ""})
        assert (done.returncode, done.stderr) == (0, "")
        run.config.update({"a": 3})
    assert command("sync", "--url", store)[0] == 0
    assert (found(store).config, labels(found(store))) == ({"a": 3, "b": 2}, ("r", None, ("t",), "n"))


def test_a_resumed_attempts_changes_are_listed_once(store):
    same = {"rate": float("nan"), "weights": np.arange(3)}
    record(store, config=same | {"lr": 0.1})
    record(store)
    for step in (1, 2):
        with rollbook.init("p", id="r", url=store, resume_step=step, config={"lr": 0.2, "new": 1} | same):
            pass
    (change,) = found(store).config_changes
    assert (change["resume_step"], change["before"], change["after"]) == (1, {"lr": 0.1}, {"lr": 0.2, "new": 1})
    assert found(store).config["lr"] == 0.1


def test_replicas_and_a_reader_of_their_bucket_agree(minio, tmp_path):
    bucket = minio.bucket()
    with contextlib.ExitStack() as stack:
        settings = (Settings(bucket, tmp_path / name, port=0, http_port=0, advertise="127.0.0.1") for name in "ab")
        a, b = (stack.enter_context(serving_in_thread(one)).url for one in settings)
        with rollbook.init("p", id="r", url=a, name="typo", tags="t") as run:
            run.config.update({"lr": 1})
            for _ in range(2):
                run.log({"loss": 1})
                assert run.flush()
            assert found(b, "typo").config == {"lr": 1}
            found(b).update(name="right")
            found(bucket).update(notes="direct")
            assert labels(found(a, "right")) == ("right", None, ("t",), "direct")
        for url in (a, b, bucket):
            run = found(url, "right")
            assert (labels(run), run.config) == (("right", None, ("t",), "direct"), {"lr": 1})


def test_the_dashboard_shows_tags_notes_and_changes_as_text_and_follows_an_edit(server, page, expect):
    record(server.url, tags=[MARKUP], notes=MARKUP, config={"lr": 0.1})
    record(server.url, resume_step=3, config={"lr": 0.05, MARKUP: MARKUP})
    page.goto(f"{server.http_url}/#/run?{urlencode({'project': 'p', 'run': 'r'})}")
    expect(page.locator(".run-tags .badge")).to_have_text([MARKUP])
    expect(page.locator(".run-notes")).to_have_text(MARKUP)
    cells = page.locator("section", has_text="What later attempts changed").locator("td.code")
    expect(cells).to_have_text(["lr", "0.1", "0.05", MARKUP, "(not set)", MARKUP])
    found(server.url).update(name="renamed", notes="edited")
    expect(page.locator(".run-notes")).to_have_text("edited")
    expect(page.locator("h1")).to_have_text("renamed")
