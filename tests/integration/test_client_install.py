"""`pip install ./client`, in fresh environments: it records, and says what to install for all else."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rollbook
from rollbook_service import cli

ROOT = Path(__file__).resolve().parents[2]
REMEDY = "`pip install .` in a clone of Rollbook"

pytestmark = [pytest.mark.package_index, pytest.mark.timeout(600)]

TRAINER = """
import sys
import numpy as np
import rollbook

with rollbook.init(name=sys.argv[1], url=sys.argv[2], mode=sys.argv[1], config={"gamma": np.float32(0.5)}, strict=True,
                   progress=True) as run:
    single = run.recorder(name="single")
    single.reset({"image": np.zeros((40, 40), np.uint8)}, seed=2**63)
    info = {"big": 2**64 - 1, "text": "é"}
    single.step(np.float16(0.5), {"image": np.ones((40, 40), np.uint8)}, 1.5, True, info=info)
    vector = run.vector_recorder(2, name="vector")
    vector.reset(np.zeros((2, 3), np.float32))
    vector.step(np.arange(2), np.ones((2, 3), np.float32), np.array([2.0, 3.0]), True)
    block, ends = np.ones((2, 2, 3), np.float32), np.array([[0, 0], [1, 1]], bool)
    vector.extend(block, np.zeros((2, 2), int), np.full((2, 2), 2.0), ends, last_obs=block[0])
    agents = run.agent_recorder(name="agents", teams={"red": [0]})
    agents.reset({0: 1.0})
    agents.step({0: 1}, {0: 2.0}, {0: 5.0}, {"__all__": True}, messages=[(0, 0, "hi")])
    agents.annotate(win=True)
    assert agents.summary().reward == 5
    run.log({"loss": np.float32(0.25)})
    run.save_qtable(np.eye(2))
    assert run.flush()
"""


def run(*command, check=True):
    # Installs compile nothing, so each process would otherwise compile NumPy anew.
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.python, self.command = folder / "bin" / "python", folder / "bin" / "rollbook"
        (self.packages,) = folder.glob("lib/*/site-packages")

    def install(self, *arguments):
        run(sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", "--no-compile", *arguments)

    def installed(self):
        return sorted(importlib.metadata.distributions(path=[str(self.packages)]), key=lambda found: found.name)

    def rollbook(self):
        (found,) = (found for found in self.installed() if found.name == "rollbook")
        return found


@pytest.fixture(scope="module")
def build(require_module, tmp_path_factory):
    """Builds a wheel or an sdist, always in one environment with just what the client asks for."""
    builder = require_module("build").ProjectBuilder
    environment = Environment(tmp_path_factory.mktemp("builder"))
    environment.install(*builder(ROOT / "client").build_system_requires)
    return lambda source, kind: builder(source, str(environment.python)).build(kind, tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def wheel(build, tmp_path_factory):
    """It is built from the source archive, so a file missing from either shows."""
    folder = tmp_path_factory.mktemp("source")
    run("tar", "-xf", build(ROOT / "client", "sdist"), "-C", folder, "--strip-components=1")
    return build(folder, "wheel")


@pytest.fixture(scope="module")
def newest(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("newest"))
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module")
def oldest(wheel, newest, tmp_path_factory):
    if sys.version_info >= (3, 12):
        pytest.skip("the oldest NumPy has no wheel for this Python")
    floors = [requirement.replace(">=", "==") for requirement in newest.rollbook().requires]
    assert all("==" in floor for floor in floors), floors
    environment = Environment(tmp_path_factory.mktemp("oldest"))
    environment.install("--only-binary", ":all:", wheel, *floors)
    return environment


@pytest.mark.parametrize("versions", ["oldest", "newest"])
def test_it_records_to_a_server_and_offline(request, server, versions):
    environment = request.getfixturevalue(versions)
    for mode in ("online", "offline"):
        assert "Warning" not in run(environment.python, "-c", TRAINER, mode, server.url).stderr
    assert [stored.name for stored in rollbook.open(server.url).runs()] == ["online"]
    assert cli.run(["sync", "--url", server.url]) == 0
    for stored in map(rollbook.open(server.url).run, ("online", "offline")):
        assert (stored.state, stored.dropped, stored.config) == ("finished", {}, {"gamma": 0.5})
        assert stored.episodes()["total_reward"].to_pylist() == [1.5, 2, 3, 4, 4, 5]
        single = stored.rollout(0, "single")
        assert (single.seed, single.values("info")) == (2**63, [{"big": 2**64 - 1, "text": "é"}])
        np.testing.assert_array_equal(single.arrays()["action"], np.array([0.5], np.float16), strict=True)
        np.testing.assert_array_equal(single.arrays()["next_obs"]["image"], np.ones((1, 40, 40), np.uint8), strict=True)
        assert stored.rollout(0, "agents")[0].messages == [(0, 0, "hi")]
        assert stored.metrics()["value"].to_pylist() == [0.25]
        assert stored.qtable().table.tolist() == [[1, 0], [0, 1]]


def test_it_has_the_compiled_capture_and_builds_without_it_where_there_is_no_compiler(wheel, build, monkeypatch):
    def compiled(path):
        with zipfile.ZipFile(path) as archive:
            return [name for name in archive.namelist() if name.endswith(".so")]

    assert len(compiled(wheel)) == 2
    monkeypatch.setenv("CC", "no-such-compiler")
    pure = build(ROOT / "client", "wheel")
    assert pure.endswith("-py3-none-any.whl")
    assert not compiled(pure)


def test_it_brings_only_what_recording_needs(newest):
    names = {found.name.lower().replace("_", "-") for found in newest.installed()}
    assert names - {"typing-extensions"} == {"grpcio", "numpy", "platformdirs", "protobuf", "rollbook"}
    assert newest.rollbook().read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    assert (newest.packages / "rollbook" / "py.typed").exists()
    assert not (newest.packages / "rollbook_service").exists()


@pytest.mark.parametrize(
    "code",
    [
        "rollbook.init()",
        "rollbook.open('grpc://127.0.0.1:1')",
        "from rollbook import Book",
        "from rollbook.analysis import curves",
        "from rollbook.compat.marlax import Tracer",
    ],
)
def test_all_else_says_what_to_install(newest, code):
    last = run(newest.python, "-c", f"import rollbook; {code}", check=False).stderr.splitlines()[-1]
    assert "NotInstalled" in last and REMEDY in last
    assert not os.path.exists("rollbook-data")


@pytest.mark.parametrize("versions", ["oldest", "newest"])
def test_it_has_the_compiled_capture_where_there_is_a_compiler(request, require_program, versions):
    require_program("gcc")
    run(request.getfixturevalue(versions).python, "-c", "import rollbook._columns._copies, rollbook._capture._buffer")


def test_the_command_says_what_to_install(newest):
    done = run(newest.command, "sync", check=False)
    assert done.returncode == 1 and REMEDY in done.stderr and len(done.stderr.splitlines()) == 1


def test_the_whole_project_and_the_client_replace_each_other(build, wheel, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.install("--no-deps", wheel)
    needs = environment.rollbook().requires
    environment.install("--no-deps", build(ROOT, "wheel"))
    assert environment.rollbook().version == rollbook.__version__
    assert set(needs) < set(environment.rollbook().requires)
    assert "rollbook_service.cli" in environment.command.read_text()
    environment.install("--no-deps", wheel)
    assert environment.rollbook().version == f"{rollbook.__version__}+client"
    assert not list(environment.packages.glob("rollbook_service/**/*.py"))
