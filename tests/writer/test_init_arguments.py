"""Wrong arguments to `init` raise at once, and importing the SDK is light."""

import json

import numpy as np
import pytest

import rollbook
from support.disks import files_of
from support.processes import python


@pytest.mark.parametrize(
    ("arguments", "kind", "remedy"),
    [
        ({"project": 3}, TypeError, "pass a string"),
        ({"project": ""}, ValueError, "not empty"),
        ({"name": "x" * 1001}, ValueError, "limit is 1,000"),
        ({"id": "\ud800"}, ValueError, "valid text"),
        ({"group": ["a"]}, TypeError, "group must be text"),
        ({"config": [1]}, TypeError, "a mapping, a dataclass or an argparse.Namespace"),
        ({"config": {"data": "x" * 2**20}}, ValueError, "limit is 1 MiB"),
        ({"config": {"data": [bytes(2**20)] * 5}}, ValueError, "more than 4,194,304 bytes"),
        ({"config": {"data": np.full(2**19, "left")}}, ValueError, "more than 4,194,304 bytes"),
        ({"resume_step": 5}, ValueError, "pass its id="),
        ({"resume_step": -1, "id": "r"}, ValueError, "from 0"),
        ({"resume_step": 1.5, "id": "r"}, TypeError, "whole number"),
        ({"url": 7655}, TypeError, "grpc://host:port"),
        ({"url": "http://127.0.0.1:1"}, ValueError, "grpc://host:port"),
        ({"url": "grpc://127.0.0.1:99999"}, ValueError, "write it as"),
        ({"url": "grpc://"}, ValueError, "write it as"),
        ({"url": "grpc://fd00::7:7655"}, ValueError, "without brackets"),
        ({"url": "::1:7655"}, ValueError, "without brackets"),
        ({"token": b"t"}, TypeError, "token must be text"),
        ({"token": "a\nb"}, ValueError, "printable ASCII"),
        ({"mode": "dryrun"}, ValueError, "'online', 'offline', 'disabled'"),
        ({"strict": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_wrong_argument_raises_before_anything_is_written(tmp_path, arguments, kind, remedy):
    with pytest.raises(kind, match=remedy):
        rollbook.init(**arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["ROLLBOOK_MODE", "ROLLBOOK_SPOOL_BYTES"])
def test_a_wrong_environment_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "10 GB")
    with pytest.raises(ValueError, match=name):
        rollbook.init()


def test_a_file_cannot_be_a_store(store):
    store.write_text("mine")
    with pytest.raises(rollbook.RollbookError, match="pass another url"):
        rollbook.init(url=store)
    assert store.read_text() == "mine"


def test_a_writer_keeps_its_user_and_commit_and_nothing_else_of_the_environment(store, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_USER", "ada")
    monkeypatch.setenv("ROLLBOOK_TOKEN", "do-not-keep")
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (tmp_path / ".git/packed-refs").write_text(f"{'ab' * 20} refs/heads/main\n")
    rollbook.init(url=store).finish()
    writer = json.loads(next(store.glob("*/_writers/*/*.json")).read_text())["writer"]
    assert (writer["user"], writer["git_commit"]) == ("ada", "ab" * 20)
    assert not any(b"do-not-keep" in data for data in files_of(store).values())


def test_on_windows_the_import_says_what_to_do():
    error = python("import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import rollbook").stderr
    assert error.splitlines()[-1].startswith("ImportError: Rollbook runs on Linux and macOS, and not on Windows")


def test_recording_to_a_server_loads_no_heavy_library(server):
    script = """
        import sys, rollbook
        with rollbook.init(url=sys.argv[1]) as run:
            run.log({"n": 1})
        print(sorted({"pyarrow", "pandas", "duckdb", "gymnasium", "rollbook_service"} & set(sys.modules)))
    """
    assert python(script, server.url).stdout == "[]\n"
