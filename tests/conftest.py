"""Fixtures for every test: a clean environment, a store, and real servers on free loopback ports."""

import gc
import os

# The threads of NumPy and torch spin in every process that starts. OMP_NUM_THREADS would take Arrow's threads too.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import pytest
from hypothesis import HealthCheck, settings

from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support.processes import ServerProcess

_KEPT = ("ROLLBOOK_PURE_PYTHON", "ROLLBOOK_CACHE")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    """No test sees the user's settings, spool or working directory."""
    for name in [name for name in os.environ if name.startswith("ROLLBOOK_") and name not in _KEPT]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ROLLBOOK_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setenv("ROLLBOOK_QUIET", "1")  # so that anything on standard error is a complaint
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """The catalogs of the tests' stores stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The garbage collector need not search the libraries that earlier files loaded, which takes up to a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def store(tmp_path):
    """The folder of the test's store."""
    return tmp_path / "store"


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def server(store):
    """A gRPC server on `store`, in a thread of this process. It has `url` and `http_url`."""
    with serving_in_thread(Settings(store, port=0, http_port=0)) as running:
        yield running


@pytest.fixture(params=["folder", "grpc"])
def url(request, store):
    """`store`, once in-process and once through a server."""
    return str(store) if request.param == "folder" else request.getfixturevalue("server").url


@pytest.fixture
def command(capsys):
    """Runs a `rollbook` command in this process, and returns its status, its output and its errors."""

    def run(*arguments):
        capsys.readouterr()
        return (cli.run(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def serve(store):
    """Starts `rollbook serve --store <store>` as a process, with any further arguments. All are ended afterwards."""
    started = []

    def start(*arguments, **options):
        started.append(ServerProcess(store, *arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
