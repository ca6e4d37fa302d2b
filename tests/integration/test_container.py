"""What can be checked of the Dockerfile and the Compose file without Docker."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import PurePath

import pytest

import rollbook
from support.chart import CHART, ROOT
from support.minio import free_port
from support.processes import COMMAND, eventually

PACKAGES = ("client/rollbook", "service/rollbook_service")


def instruction(name):
    (found,) = re.findall(rf"^{name} (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    return found


@pytest.fixture
def load(require_module):
    return lambda path: require_module("yaml").safe_load(path.read_text())


def test_the_images_command_with_composes_settings_serves_and_passes_the_health_check(load, store):
    service = load(ROOT / "compose.yaml")["services"]["rollbook"]
    image = dict(pair.split("=", 1) for pair in instruction("ENV").split())
    assert service["volumes"] == [f"runs:{image['ROLLBOOK_STORE']}"]
    assert image["ROLLBOOK_HOST"] == "0.0.0.0"
    # As Compose fills them in when only the required one is set.
    given = {name: "sesame" if ":?" in value else "" for name, value in service["environment"].items()}
    ports = {"7655": str(free_port()), "7656": str(free_port())}
    assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports]

    def local(text):
        return re.sub("765[56]", lambda match: ports[match[0]], text)

    env = os.environ | {name: local(value) for name, value in image.items()} | given
    env |= {"ROLLBOOK_STORE": str(store), "ROLLBOOK_CACHE": str(store / "_cache"), "ROLLBOOK_HOST": "127.0.0.1"}
    env |= {"ROLLBOOK_PORT": ports["7655"], "ROLLBOOK_HTTP_PORT": ports["7656"]}
    form, program, *check = service["healthcheck"]["test"]
    assert (form, program, json.loads(instruction("ENTRYPOINT"))) == ("CMD", "python", ["rollbook"])

    def is_healthy():
        return subprocess.run([sys.executable, *map(local, check)], capture_output=True).returncode == 0

    assert not is_healthy()
    with subprocess.Popen([*COMMAND, *json.loads(instruction("CMD"))], env=env) as server:
        try:
            eventually(is_healthy, 60)
            rollbook.init(id="in-a-container", url=env["ROLLBOOK_URL"], token="sesame").finish()
            # As `docker compose exec rollbook rollbook runs` does.
            assert "in-a-container" in subprocess.check_output([*COMMAND, "runs", "--json"], env=env, text=True)
        finally:
            server.terminate()
    assert server.returncode == 0


def test_composes_prometheus_finds_its_configuration_its_rules_and_its_token(load, require_program, tmp_path):
    compose = load(ROOT / "compose.yaml")
    services = compose["services"]
    for source, target, *_ in (volume.split(":") for volume in services["prometheus"]["volumes"]):
        if PurePath(target).parent == PurePath("/etc/prometheus"):
            shutil.copy(ROOT / source, tmp_path / PurePath(target).name)
    (secret,) = services["prometheus"]["secrets"]
    variable = compose["secrets"][secret]["environment"]
    assert services["rollbook"]["environment"]["ROLLBOOK_TOKEN"].startswith(f"${{{variable}:")
    (tmp_path / secret).write_text("sesame")
    config = tmp_path / "prometheus.yml"
    config.write_text(config.read_text().replace("/run/secrets", str(tmp_path)))
    checked = subprocess.check_output([require_program("promtool"), "check", "config", "prometheus.yml"], text=True)
    assert "1 rule files found" in checked
    (job,) = load(tmp_path / "prometheus.yml")["scrape_configs"]
    assert job["authorization"] == {"credentials_file": str(tmp_path / secret)}
    host, port = job["static_configs"][0]["targets"][0].split(":")
    assert f"127.0.0.1:{port}:{port}" in services[host]["ports"]
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service["ports"])


def test_the_chart_runs_as_the_images_user(load):
    context = load(CHART / "values.yaml")["podSecurityContext"]
    assert instruction("USER") == f"{context['runAsUser']}:{context['runAsGroup']}"


@pytest.mark.package_index
@pytest.mark.timeout(600)
def test_the_build_context_is_enough_for_a_whole_wheel(tmp_path):
    lines = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert lines[0] == "*"
    left_out = shutil.ignore_patterns(*(line.removeprefix("**/") for line in lines if line.startswith("**/")))
    (context := tmp_path / "context").mkdir()
    for path in (path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])):
        if path.is_dir():
            shutil.copytree(path, context / path.relative_to(ROOT), ignore=left_out)
        else:
            shutil.copy(path, context)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", context], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        built = set(archive.namelist())
    for package in (ROOT / package for package in PACKAGES):
        for path in package.rglob("*.*"):
            name = str(path.relative_to(package.parent))
            if path.suffix == ".c":  # the build goes on without it if it cannot be compiled
                assert any(re.fullmatch(rf"{name[:-2]}\..*so", one) for one in built), name
            elif path.suffix not in (".pyc", ".so"):
                assert name in built
