"""Fixtures that find outside programs and heavy libraries. A missing one fails the test in CI and skips it elsewhere.

Ask for them here instead of importing them at the top of a test module, so that the module loads without them.
"""

import importlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NoReturn

import pytest

import rollbook
from support.minio import Minio

PATIENCE_MILLISECONDS = 90_000

# Tianshou would compile its buffers' functions at every import, for far longer than the tests use them.
os.environ["NUMBA_DISABLE_JIT"] = "1"


def _missing(reason: str) -> NoReturn:
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def require_program() -> Callable[[str], str]:
    """`require_program("helm")` returns the path of that program on PATH."""

    def require(name: str) -> str:
        return shutil.which(name) or _missing(f"{name} is not on PATH; see docs/contributing.md for how to install it")

    return require


@pytest.fixture(scope="session")
def loopback_only(require_program: Callable[[str], str]) -> None:
    """For tests that start Ray, which listens on every interface and looks up a public address."""
    links = subprocess.check_output([require_program("ip"), "-brief", "link", "show", "up"], text=True)
    if re.findall(r"^\S+", links, re.MULTILINE) != ["lo"]:
        _missing("Ray needs a network of its own: unshare --net sh -c 'ip link set lo up && make integration'")


@pytest.fixture
def run(store):
    with rollbook.init("trainer", url=str(store)) as run:
        yield run


@pytest.fixture
def read(run, store):
    """`read()` finishes `run`, and returns it as it is stored."""

    def read():
        run.finish()
        return rollbook.open(store).run(run.id)

    return read


@pytest.fixture
def tap(tmp_path):
    """A folder for the files of `EpisodeFiles`."""
    return tmp_path / "tap"


@pytest.fixture(scope="session")
def _shared_minio(require_program: Callable[[str], str], tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    require_program("minio")
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def minio(_shared_minio: Minio, monkeypatch: pytest.MonkeyPatch) -> Minio:
    """A running MinIO, which the AWS_* variables name. A test may stop or freeze it, and takes a new `bucket()`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in _shared_minio.env.items():
        monkeypatch.setenv(name, value)
    _shared_minio.start()
    return _shared_minio


@pytest.fixture(scope="session")
def require_module() -> Callable[[str], ModuleType]:
    """`require_module("jax.numpy")` imports and returns that module. One that is installed but broken always fails."""

    def require(name: str) -> ModuleType:
        package = name.partition(".")[0]
        spec = importlib.util.find_spec(package)
        # Any folder of that name, such as build/, is found as a namespace package, which has no origin.
        if spec is None or spec.origin is None:
            _missing(f"{package} is not installed; install it with: make install-all")
        return importlib.import_module(name)

    return require


@pytest.fixture(scope="module")
def playwright_api(require_module):
    return require_module("playwright.sync_api")


@pytest.fixture(scope="module")
def expect(playwright_api):
    playwright_api.expect.set_options(timeout=PATIENCE_MILLISECONDS)
    return playwright_api.expect


@pytest.fixture(scope="module")
def browser(playwright_api, require_program):
    # The headless shell has the same engine, and does not draw a browser's window and menus around each page.
    program = shutil.which("chromium-headless-shell") or require_program("chromium")
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def problems():
    """A test that expects some takes them out."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, problems):
    with browser.new_context(viewport={"width": 1400, "height": 1300}) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        own = ("http://127.0.0.1:", "blob:http://127.0.0.1:", "data:")
        page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
        yield page
