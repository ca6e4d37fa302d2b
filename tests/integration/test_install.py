"""Rollbook works outside the checkout, installed into a fresh environment with none of the extras."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = [pytest.mark.package_index, pytest.mark.timeout(600)]


def run(*command: str | Path, cwd: Path) -> None:
    """Run `command` in `cwd`, without the caller's Rollbook settings or import path, and require that it succeeds."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ROLLBOOK_", "PYTHONPATH"))}
    env["ROLLBOOK_SPOOL"] = str(cwd / "spool")
    result = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory) -> Path:
    """It starts empty, and keeps the dependencies that the first install brings."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    return folder


def rows_stored_by_demo(requirement: str | Path, venv: Path, folder: Path) -> dict[str, int]:
    """Install `requirement`, run the demo in `folder`, and return the number of Parquet rows in each main table."""
    pip = (sys.executable, "-m", "pip", "--python", venv / "bin/python", "--quiet")
    run(*pip, "uninstall", "--yes", "rollbook", cwd=folder)
    assert not list(venv.glob("lib/*/site-packages/rollbook*"))
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    run(venv / "bin/rollbook", "demo", cwd=folder)
    return {
        table: sum(pq.read_metadata(part).num_rows for part in folder.glob(f"rollbook-data/*/{table}/**/*.parquet"))
        for table in ("steps", "episodes", "qtables")
    }


@pytest.fixture(scope="module")
def wheel(require_module, tmp_path_factory) -> Path:
    """The wheel of the work tree. It is built from the source archive, so a file missing from either shows."""
    require_module("build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_wheel_holds_both_packages_with_type_markers_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"rollbook", "rollbook_service"}
    assert "rollbook/py.typed" in names
    assert "rollbook_service/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_demo_runs_when_installed_from_a_wheel(wheel, venv, tmp_path):
    rows = rows_stored_by_demo(wheel, venv, tmp_path)
    assert all(rows.values()), rows


def test_demo_runs_when_installed_from_a_git_url(require_program, venv, tmp_path):
    """pip clones the repository, so this tests the last commit and not the work tree."""
    require_program("git")
    rows = rows_stored_by_demo(f"git+{ROOT.as_uri()}", venv, tmp_path)
    assert all(rows.values()), rows
