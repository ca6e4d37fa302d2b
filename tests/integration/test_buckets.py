"""A store in a real S3 bucket: it reads as a folder does, outlasts outages, and names a wrong setting."""

import pickle

import numpy as np
import pyarrow.dataset
import pyarrow.fs
import pytest

import rollbook
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support.counting import read, record_steps

pytestmark = pytest.mark.filterwarnings("ignore:.*takes no batches")


@pytest.fixture
def store(minio):
    return f"{minio.bucket()}/lab/rl"


@pytest.fixture
def server(store, tmp_path):
    with serving_in_thread(Settings(store, tmp_path / "journal", port=0, http_port=0, admin_token="root")) as running:
        yield running


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return (cli.run(list(map(str, arguments))), *capsys.readouterr())

    return run


def objects(minio, url):
    found = minio.filesystem().get_file_info(pyarrow.fs.FileSelector(url[5:], recursive=True, allow_not_found=True))
    return sorted(info.path for info in found if info.is_file)


def in_parquet(minio, store, run):
    """The observations of a run of the project `p`, as pyarrow alone finds them."""
    parts = [path for path in objects(minio, f"{store}/p/steps/{run}") if path.endswith(".parquet")]
    tables = pyarrow.dataset.dataset(parts, filesystem=minio.filesystem()).to_table()
    return sorted(tables["obs"].to_pylist()) if parts else []


def record(url, id, count=3):
    with rollbook.init("p", id=id, url=url) as run:
        record_steps(run.recorder(), 0, count)
        run.log({"loss": 1.0})
        run.save_qtable(np.eye(2))


def test_a_bucket_reads_as_its_server_does_with_every_command(minio, server, store, command, tmp_path):
    record(server.url, "a", 5)
    record(server.url, "Seed/1")
    assert in_parquet(minio, store, "a") == list(range(5))
    book, served = rollbook.open(store + "/"), rollbook.open(server.url)
    assert [(run.id, run.state) for run in book.runs()] == [("a", "finished"), ("Seed/1", "finished")]
    assert book.run("a").steps().equals(served.run("a").steps())
    assert read(pickle.loads(pickle.dumps(book)).run("a")) == list(range(5))
    assert book.run("a").qtable().table.tolist() == [[1, 0], [0, 1]]
    assert len(book.run("Seed/1").rollout(0)) == 3
    query = "select run, count(*) n from steps group by run order by n"
    assert book.sql(query).to_pylist() == [{"run": "Seed/1", "n": 3}, {"run": "a", "n": 5}]
    for arguments in (["runs"], ["show", "a"], ["sql", query], ["verify"], ["delete", "a", "--dry-run"]):
        answers = [
            command(*arguments, "--json", "--url", url, *["--admin-token", "root"] * ("delete" in arguments))
            for url in (store, server.url)
        ]
        assert answers[0] == answers[1]
        assert answers[0][0] == 0
    assert command("export", "a", "--format", "jsonl", "--out", tmp_path / "a.jsonl", "--url", store)[0] == 0
    assert (tmp_path / "a.jsonl").stat().st_size
