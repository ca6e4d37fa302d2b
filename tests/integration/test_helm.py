"""The chart, rendered by a real helm."""

import base64
import subprocess
from pathlib import Path

import pytest

import rollbook._version

CHART = Path(__file__).resolve().parents[2] / "helm" / "rollbook"


@pytest.fixture
def helm(require_program):
    program = require_program("helm")

    def run(*arguments: str | Path) -> str:
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def render(helm, require_module):
    """`render("a.b=c", ...)` returns the chart's objects, by kind, with those values set."""
    yaml = require_module("yaml")

    def run(*values: str, release: str = "lab") -> dict[str, dict]:
        text = helm("template", release, CHART, *(f"--set={value}" for value in values))
        objects = list(yaml.safe_load_all(text))
        assert sorted(item["kind"] for item in objects) == ["Secret", "Service", "StatefulSet"]
        return {item["kind"]: item for item in objects}

    return run


def pod(objects: dict[str, dict]) -> dict:
    return objects["StatefulSet"]["spec"]["template"]


def container(objects: dict[str, dict]) -> dict:
    (only,) = pod(objects)["spec"]["containers"]
    return only


def container_port(objects: dict[str, dict], name: str) -> int:
    return {port["name"]: port["containerPort"] for port in container(objects)["ports"]}[name]


def server_token(objects: dict[str, dict]) -> str:
    """Follow the container's ROLLBOOK_TOKEN into the Secret, as Kubernetes would."""
    (variable,) = (item for item in container(objects)["env"] if item["name"] == "ROLLBOOK_TOKEN")
    reference = variable["valueFrom"]["secretKeyRef"]
    assert reference["name"] == objects["Secret"]["metadata"]["name"]
    return base64.b64decode(objects["Secret"]["data"][reference["key"]]).decode()


def test_chart_passes_strict_lint(helm):
    helm("lint", "--strict", CHART)


def test_one_replica_serves_a_store_on_its_claimed_volume(render):
    objects = render()
    spec = objects["StatefulSet"]["spec"]
    (claim,) = spec["volumeClaimTemplates"]
    assert spec["replicas"] == 1
    assert container(objects)["command"] == ["rollbook", "serve", "--store", "/data", "--host", "0.0.0.0"]
    assert container(objects)["volumeMounts"] == [{"name": claim["metadata"]["name"], "mountPath": "/data"}]
    # An empty class name would turn provisioning off instead of choosing the default.
    assert "storageClassName" not in claim["spec"]


def test_service_leads_to_both_ports_of_the_pod(render):
    objects = render()
    service = objects["Service"]["spec"]
    labels = pod(objects)["metadata"]["labels"]
    assert service["selector"] == objects["StatefulSet"]["spec"]["selector"]["matchLabels"]
    assert service["selector"].items() <= labels.items()
    assert not service["selector"].items() <= pod(render(release="other"))["metadata"]["labels"].items()
    routes = {port["port"]: container_port(objects, port["targetPort"]) for port in service["ports"]}
    assert routes == {7655: 7655, 7656: 7656}


@pytest.mark.parametrize(
    ("probe", "path"), [("startupProbe", "/healthz"), ("livenessProbe", "/healthz"), ("readinessProbe", "/readyz")]
)
def test_probes_ask_the_http_port(render, probe, path):
    objects = render()
    request = container(objects)[probe]["httpGet"]
    assert (request["path"], container_port(objects, request["port"])) == (path, 7656)


def test_service_variables_cannot_be_mistaken_for_settings(render):
    assert pod(render(release="rollbook"))["spec"]["enableServiceLinks"] is False


def test_each_install_generates_its_own_token(render):
    first, second = server_token(render()), server_token(render())
    assert first != second
    assert len(first) >= 32


@pytest.mark.parametrize("token", ["open: sesame", "12345"])
def test_given_token_reaches_the_server(render, token):
    assert server_token(render(f"auth.token={token}")) == token


def test_new_token_replaces_the_pod_without_showing_in_it(render):
    before, after = pod(render("auth.token=first-token")), pod(render("auth.token=second-token"))
    assert before != after
    assert "first-token" not in str(before)


def test_image_defaults_to_this_release(render):
    assert container(render())["image"] == f"rollbook:{rollbook._version.__version__}"


def test_image_and_volume_follow_the_values(render):
    objects = render("image.repository=lab/rl", "image.tag=7", "persistence.size=1Ti", "persistence.storageClass=ssd")
    (claim,) = objects["StatefulSet"]["spec"]["volumeClaimTemplates"]
    assert container(objects)["image"] == "lab/rl:7"
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Ti"
    assert claim["spec"]["storageClassName"] == "ssd"


def test_longest_release_name_leaves_room_for_the_pod_labels(render):
    assert len(render(release="r" * 53)["StatefulSet"]["metadata"]["name"]) <= 52
