"""The chart, rendered by a real helm. test_kubernetes.py installs it."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import rollbook._version
from rollbook_service.cli import serve
from support.chart import CHART, EVERY_OPTION, ROOT, Objects, settings
from support.pods import environment


@pytest.fixture(scope="module")
def helm(require_program):
    program = require_program("helm")

    def run(*arguments: str | Path, succeeds: bool = True) -> str:
        result = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    return run


@pytest.fixture(scope="module")
def render(helm, require_module):
    """`render("a.b=c", ...)` returns the chart's objects, with those values set."""
    yaml = require_module("yaml")

    def run(*values: str, release: str = "lab", file: Path | None = None) -> Objects:
        text = helm("template", release, CHART, "--namespace=rl", *settings(values), *[f"--values={file}"] * bool(file))
        return Objects(yaml.safe_load_all(text))

    return run


@pytest.fixture(scope="module")
def defaults(render):
    return render()


@pytest.fixture(scope="module")
def everything(render):
    return render("replicas=3", "s3.bucket=runs", "tls.existingSecret=certificate", *EVERY_OPTION)


def server_token(objects: Objects) -> str:
    return environment(objects)["ROLLBOOK_TOKEN"]


def selects(selector: dict, item: dict) -> bool:
    return selector.items() <= item["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [[], EVERY_OPTION], ids=["defaults", "every option"])
def test_chart_passes_strict_lint(helm, values):
    helm("lint", "--strict", CHART, *settings(values))


def test_one_replica_serves_a_store_on_its_claimed_volume(defaults):
    spec = defaults.one("StatefulSet")["spec"]
    (claim,) = spec["volumeClaimTemplates"]
    assert spec["replicas"] == 1
    assert defaults.container["command"] == ["rollbook", "serve", "--store", "/data", "--host", "0.0.0.0"]
    assert {"name": claim["metadata"]["name"], "mountPath": "/data"} in defaults.container["volumeMounts"]
    # An empty class name would turn provisioning off instead of choosing the default.
    assert "storageClassName" not in claim["spec"]


def test_the_defaults_need_no_operator_and_expose_nothing(defaults):
    kinds = {"StatefulSet", "Service", "Secret", "ServiceAccount", "PodDisruptionBudget"}
    assert {item["kind"] for item in defaults} == kinds
    assert defaults.one("Service", "lab-rollbook")["spec"]["type"] == "ClusterIP"
    assert defaults.container["securityContext"]["readOnlyRootFilesystem"] is True


def test_service_leads_to_both_ports_of_the_pod(defaults):
    for service in defaults.of("Service"):
        routes = {port["port"]: defaults.port(port["targetPort"]) for port in service["spec"]["ports"]}
        assert routes == {7655: 7655, 7656: 7656}


def test_every_selector_takes_the_pods_of_its_own_release_only(everything, render):
    other = render(release="other")
    selectors = [service["spec"]["selector"] for service in everything.of("Service")]
    selectors += [
        everything.one(kind)["spec"]["selector"]["matchLabels"] for kind in ("StatefulSet", "PodDisruptionBudget")
    ]
    selectors.append(everything.one("NetworkPolicy")["spec"]["podSelector"]["matchLabels"])
    assert [(selects(one, everything.pod), selects(one, other.pod)) for one in selectors] == [(True, False)] * 5


def test_a_users_label_cannot_hide_the_pods_from_their_selector(render):
    objects = render(r"podLabels.app\.kubernetes\.io/name=mine")
    assert selects(objects.one("StatefulSet")["spec"]["selector"]["matchLabels"], objects.pod)


@pytest.mark.parametrize(
    ("probe", "path"), [("startupProbe", "/healthz"), ("livenessProbe", "/healthz"), ("readinessProbe", "/readyz")]
)
def test_probes_ask_the_http_port(defaults, probe, path):
    request = defaults.container[probe]["httpGet"]
    assert (request["path"], defaults.port(request["port"])) == (path, 7656)


def test_service_variables_cannot_be_mistaken_for_settings(render):
    assert render(release="rollbook").pod["spec"]["enableServiceLinks"] is False


def test_every_variable_is_one_that_the_server_reads(render):
    objects = render("s3.bucket=runs", "tls.existingSecret=certificate", "tls.caKey=ca.crt")
    given = {name for name in environment(objects) if name.startswith("ROLLBOOK_")}
    assert given <= {"ROLLBOOK_CACHE", *(option.envvar for option in serve.command.params)}


@pytest.mark.parametrize(
    ("value", "budget"),
    [
        ("replicas=1", "2048Mi"),
        ("resources.limits.memory=1.5Gi", "768Mi"),
        ("resources.limits.memory=3G", "1430Mi"),
        ("resources.limits.memory=1073741824", "512Mi"),
        ("resources.limits=null", None),
        ("memory=3Gi", "3Gi"),
    ],
)
def test_the_servers_budget_is_half_of_the_containers_limit(render, value, budget):
    assert environment(render(value)).get("ROLLBOOK_MEMORY") == budget


def test_the_drain_gives_up_before_the_pod_is_killed(render):
    objects = render("terminationGracePeriodSeconds=30")
    drain_seconds = float(environment(objects)["ROLLBOOK_DRAIN_SECONDS"])
    assert 0 < drain_seconds < objects.pod["spec"]["terminationGracePeriodSeconds"] == 30


def test_each_install_generates_its_own_tokens(render, defaults):
    variables = ("ROLLBOOK_TOKEN", "ROLLBOOK_ADMIN_TOKEN", "ROLLBOOK_METRICS_TOKEN")
    tokens = {environment(objects)[name] for objects in (render(), defaults) for name in variables}
    assert len(tokens) == 6
    assert min(map(len, tokens)) >= 32


@pytest.mark.parametrize("token", ["open: sesame", "12345", "$(POD_NAME)#'\""])
def test_given_token_reaches_the_server(render, token):
    assert server_token(render(f"auth.token={token}")) == token


def test_numbers_in_a_values_file_keep_their_digits(render, tmp_path):
    (tmp_path / "values.yaml").write_text("{auth: {token: 123456789012}, image: {tag: 20260101}}")
    objects = render(file=tmp_path / "values.yaml")
    assert (server_token(objects), objects.container["image"]) == ("123456789012", "rollbook:20260101")


def test_the_values_in_the_docs_render(render, tmp_path):
    (block,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "operating.md").read_text(), re.DOTALL)
    (tmp_path / "values.yaml").write_text(block)
    assert render(file=tmp_path / "values.yaml").one("StatefulSet")["spec"]["replicas"] == 3


def test_a_key_with_nothing_after_it_means_none(render, tmp_path):
    (tmp_path / "values.yaml").write_text("""
        podLabels:
        podAnnotations:
        resources:
        tolerations:
        ingress: {http: {host: lab.example, annotations: }}
        monitoring: {prometheusRule: {enabled: true, labels: , without: }}
    """)
    objects = render(file=tmp_path / "values.yaml")
    assert not objects.container["resources"]
    assert len(objects.of("Ingress")) == len(objects.of("PrometheusRule")) == 1


@pytest.mark.parametrize("key", ["auth.token", "auth.admin.token"])
def test_new_token_replaces_the_pod_without_showing_in_it(render, key):
    before, after = render(f"{key}=first-token").pod, render(f"{key}=second-token").pod
    assert before != after
    assert "first-token" not in str(before)


def test_the_chart_makes_no_secret_or_account_that_the_user_brings_or_declines(render):
    objects = render(
        "auth.existingSecret=ours,auth.metrics.existingSecret=its",
        "auth.admin.enabled=false",
        "serviceAccount.existingName=recorder",
    )
    assert objects.of("Secret") == objects.of("ServiceAccount") == []
    assert objects.pod["spec"]["serviceAccountName"] == "recorder"
    assert "ROLLBOOK_ADMIN_TOKEN" not in str(objects.container)


def test_without_keys_s3_is_left_to_the_service_accounts_identity(everything):
    account = everything.one("ServiceAccount", everything.pod["spec"]["serviceAccountName"])
    assert account["metadata"]["annotations"] == {"role": "recorder"}
    assert not [name for name in environment(everything) if name.startswith("AWS_")]


def test_image_defaults_to_this_release(defaults):
    assert defaults.container["image"] == f"rollbook:{rollbook._version.__version__}"


def test_image_and_volume_follow_the_values(render):
    objects = render("image.repository=lab/rl", "image.tag=7", "persistence.size=1Ti", "persistence.storageClass=ssd")
    (claim,) = objects.one("StatefulSet")["spec"]["volumeClaimTemplates"]
    assert objects.container["image"] == "lab/rl:7"
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Ti"
    assert claim["spec"]["storageClassName"] == "ssd"


def test_long_release_names_leave_room_for_the_pod_labels_and_stay_apart(render):
    names = {render(release="r" * 52 + last).one("StatefulSet")["metadata"]["name"] for last in "ab"}
    assert [len(name) <= 52 for name in names] == [True, True]


def test_each_ingress_leads_to_its_port_in_that_ports_protocol(everything):
    routes = {}
    for ingress in everything.of("Ingress"):
        (rule,) = ingress["spec"]["rules"]
        backend = rule["http"]["paths"][0]["backend"]["service"]
        ports = {port["name"]: port["port"] for port in everything.one("Service", backend["name"])["spec"]["ports"]}
        protocol = ingress["metadata"]["annotations"]["nginx.ingress.kubernetes.io/backend-protocol"]
        routes[rule["host"]] = (ports[backend["port"]["name"]], protocol)
    assert routes == {"record.lab.example": (7655, "GRPCS"), "runs.lab.example": (7656, "HTTPS")}


def test_a_network_policy_with_no_clients_admits_only_the_replicas(render, tmp_path):
    (tmp_path / "values.yaml").write_text("networkPolicy: {enabled: true, clients: []}")
    policy = render(file=tmp_path / "values.yaml").one("NetworkPolicy")["spec"]
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}], "ports": [{"port": 7655}]}]


def test_each_pod_is_scraped_once_under_the_job_that_the_rules_and_the_dashboard_select(everything, require_module):
    monitor = everything.one("ServiceMonitor")["spec"]
    (endpoint,) = monitor["endpoints"]
    (service,) = (one for one in everything.of("Service") if selects(monitor["selector"]["matchLabels"], one))
    assert {port["name"]: port["port"] for port in service["spec"]["ports"]}[endpoint["port"]] == 7656
    assert endpoint["scheme"] == "https"
    (job,) = (one["replacement"] for one in endpoint["relabelings"] if one["targetLabel"] == "job")
    assert job == "rl/lab-rollbook"

    def narrowed(name):
        return (CHART / "files" / name).read_text().replace("job='rollbook'", f"job='{job}'")

    assert everything.one("PrometheusRule")["spec"] == require_module("yaml").safe_load(narrowed("alerts.yaml"))
    (dashboard,) = map(json.loads, everything.one("ConfigMap")["data"].values())
    assert dashboard["panels"] == json.loads(narrowed("grafana-dashboard.json"))["panels"]


@pytest.mark.parametrize("values", [[], ["auth.metrics.existingSecret=ours", "auth.metrics.existingSecretKey=k"]])
def test_prometheus_presents_the_token_that_may_only_scrape(render, values):
    objects = render("monitoring.serviceMonitor.enabled=true", *values)
    (endpoint,) = objects.one("ServiceMonitor")["spec"]["endpoints"]
    (variable,) = (one for one in objects.container["env"] if one["name"] == "ROLLBOOK_METRICS_TOKEN")
    assert endpoint["authorization"] == {"type": "Bearer", "credentials": variable["valueFrom"]["secretKeyRef"]}


def test_an_alert_can_be_left_out(render, everything):
    def alerts(objects):
        groups = objects.one("PrometheusRule")["spec"]["groups"]
        return {rule.get("alert") or rule["record"] for group in groups for rule in group["rules"]}

    fewer = render("monitoring.prometheusRule.enabled=true", "monitoring.prometheusRule.without={RollbookRunFailed}")
    assert alerts(everything) - alerts(fewer) == {"RollbookRunFailed"}


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ("replicas=2", "more than one replica needs S3: each would keep a store on its own volume"),
        ("s3.endpoint=http://minio:9000", "s3.endpoint is set and s3.bucket is not"),
        ("s3.bucket=s3://runs", "bucket"),
        ("replicaCount=3", "replicaCount"),
        ("persistence.size=20", "size"),
        ("terminationGracePeriodSeconds=5", "terminationGracePeriodSeconds"),
        ("auth.token=s\u00e9same", "token"),
        ("auth.token=a,auth.existingSecret=b", "auth.token and auth.existingSecret are both set"),
        ("auth.token=a,auth.metrics.token=a", "Prometheus could read runs"),
        ("resources.limits.memory=300Mi", "at least 512Mi"),
        ("auth.token=a,auth.admin.token=a", "every trainer could delete"),
        ("auth.existingSecret=a,auth.admin.existingSecret=a", "every trainer could delete"),
        ("tls.caKey=ca.crt", "would speak plain text"),
        ("serviceAccount.existingName=a,serviceAccount.annotations.b=c", "Annotate that account yourself"),
        ("ingress.grpc.host=lab.example,ingress.http.host=lab.example", "Give each its own"),
        ("monitoring.prometheusRule.enabled=true,monitoring.prometheusRule.without={Typo}", "Typo, which is no alert"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_reason(helm, values, reason):
    assert reason in helm("template", "lab", CHART, f"--set={values}", succeeds=False)
