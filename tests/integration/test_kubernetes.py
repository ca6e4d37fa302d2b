"""The chart, installed and upgraded on a real API server, and its pods run as processes from what that server holds."""

import contextlib
import random
import re
import shutil
import subprocess

import pytest

import rollbook
from support import counting
from support.chart import CHART, EVERY_OPTION
from support.kubernetes import Release, running_cluster
from support.minio import KEY, SECRET, Minio
from support.pods import Pod, environment
from support.processes import rollbook_command

TEXT = {"type": "string"}
TEXTS = {"type": "object", "additionalProperties": TEXT}


def fields(**properties):
    return {"type": "object", "properties": properties}


def many(item):
    return {"type": "array", "items": item}


# As much of the Prometheus Operator's two kinds as the chart may use. The API server refuses any other field.
OPERATOR_KINDS = {
    "PrometheusRule": fields(
        groups=many(
            fields(
                name=TEXT,
                rules=many(
                    fields(alert=TEXT, record=TEXT, expr=TEXT, labels=TEXTS, annotations=TEXTS, **{"for": TEXT})
                ),
            )
        )
    ),
    "ServiceMonitor": fields(
        selector=fields(matchLabels=TEXTS),
        endpoints=many(
            fields(
                port=TEXT,
                interval=TEXT,
                scheme=TEXT,
                authorization=fields(type=TEXT, credentials=fields(name=TEXT, key=TEXT)),
                tlsConfig=fields(serverName=TEXT, ca=fields(secret=fields(name=TEXT, key=TEXT))),
                relabelings=many(fields(action=TEXT, targetLabel=TEXT, replacement=TEXT, sourceLabels=many(TEXT))),
            )
        ),
    ),
}


def definition(kind, spec):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": fields(spec=spec)}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [version],
        },
    }


def secret(name, texts):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": texts}


@pytest.fixture(scope="module")
def cluster(require_program, tmp_path_factory):
    for program in ("etcd", "kube-apiserver", "kubectl", "helm", "openssl"):
        require_program(program)
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.create(*(definition(kind, spec) for kind, spec in OPERATOR_KINDS.items()))
        running.run("kubectl", "wait", "--for=condition=Established", "--all", "customresourcedefinitions")
        yield running


@pytest.fixture(scope="module")
def next_chart(tmp_path_factory):
    """The chart as a later version would be, since a version in the wrong label breaks only a real upgrade."""
    folder = shutil.copytree(CHART, tmp_path_factory.mktemp("next") / "rollbook")
    text = re.sub(r"(?m)^(version|appVersion): .*", r"\1: 99.0.0", (folder / "Chart.yaml").read_text())
    (folder / "Chart.yaml").write_text(text)
    return folder


@pytest.fixture
def subnet():
    """The pods listen on their rendered ports, so each needs an address that nothing else has."""
    return f"127.{random.SystemRandom().randint(1, 254)}.{random.SystemRandom().randint(1, 254)}"


def admit_a_pod(release, objects):
    """Make the pod that the StatefulSet's controller would, which is when its labels and security are judged."""
    stateful, template = objects.one("StatefulSet"), objects.pod
    name, (claim,) = stateful["metadata"]["name"], stateful["spec"]["volumeClaimTemplates"]
    labels = {"controller-revision-hash": f"{name}-{'b' * 10}", "statefulset.kubernetes.io/pod-name": f"{name}-99"}
    volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": f"data-{name}-99"}}
    spec = {"hostname": f"{name}-99", "subdomain": stateful["spec"]["serviceName"]}
    release.create(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"{name}-99", "labels": template["metadata"]["labels"] | labels},
            "spec": template["spec"] | spec | {"volumes": [volume, *template["spec"]["volumes"]]},
        }
    )


def exported_by_the_notes(release, variable):
    (line,) = re.findall(rf"export {variable}=.*", release.notes)
    return release.cluster.run("sh", "-c", f'{line}; printf %s "${variable}"')


@pytest.mark.filterwarnings("ignore:.*takes no batches")  # the trainer may notice the upgrade
def test_the_defaults_serve_and_keep_their_tokens_and_runs_through_an_upgrade(cluster, next_chart, subnet, tmp_path):
    release = Release(cluster, "rollbook")
    objects = release.deploy("install")
    admit_a_pod(release, objects)
    token, admin = (exported_by_the_notes(release, name) for name in ("ROLLBOOK_TOKEN", "ROLLBOOK_ADMIN_TOKEN"))
    with Pod(objects, 0, tmp_path, subnet) as pod:
        pod.wait_until_ready()
        url = f"grpc://{pod.address}:{objects.port('grpc')}"
        with pytest.raises(rollbook.RollbookError, match="token"):
            rollbook.open(url).runs()
        run = rollbook.init(id="a", url=url, token=token)
        counting.record_steps(run.recorder(), 0, 10)
        assert run.flush()
        assert pod.delete() == 0
    assert counting.globbed(pod.root / "data") == list(range(10))

    counting.record_steps(run.recorder(), 10, 20)
    objects = release.deploy("upgrade", chart=next_chart)
    assert objects.container["image"] == "rollbook:99.0.0"
    with Pod(objects, 0, tmp_path, subnet) as pod:
        pod.wait_until_ready()
        assert run.finish()
        (stored,) = rollbook.open(url, token=token).runs()
        assert counting.read(stored) == list(range(20))
        verified = rollbook_command("verify", "--url", pod.root / "data")
        assert verified.returncode == 0, verified.stdout + verified.stderr
        assert "admin" in rollbook_command("delete", "a", "--yes", "--url", url, "--admin-token", token).stderr
        assert rollbook_command("delete", "a", "--yes", "--url", url, "--admin-token", admin).returncode == 0
    assert counting.globbed(pod.root / "data") == []
    assert pod.files_outside_its_mounts() == []


def certificates(folder, names):
    """As a Secret from cert-manager holds them."""
    folder.mkdir()
    (folder / "names").write_text(f"subjectAltName={','.join(names)}\n")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for line in (
        f"req -x509 {key} -keyout ca.key -out ca.crt -subj /CN=authority -days 2",
        f"req {key} -keyout tls.key -out tls.csr -subj /CN=server",
        "x509 -req -in tls.csr -CA ca.crt -CAkey ca.key -set_serial 2 -extfile names -days 2 -out tls.crt",
    ):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)
    return {name: (folder / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}


@pytest.fixture
def private_s3(require_program, tmp_path):
    """A MinIO with a certificate of its own making, and that certificate."""
    require_program("minio")
    (folder := tmp_path / "minio-certs").mkdir()
    line = "req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=s3 -days 2"
    command = [require_program("openssl"), *line.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with Minio(tmp_path / "minio", folder) as server:
        yield server, (folder / "public.crt").read_text()


def test_three_replicas_on_s3_with_every_option_serve_one_store(
    cluster, next_chart, private_s3, subnet, tmp_path, monkeypatch
):
    release, (minio, authority) = Release(cluster, "lab"), private_s3
    bucket = minio.bucket().removeprefix("s3://")
    # Clients here reach two of the pods by address. The third can be checked only against the Service's name.
    names = [f"DNS:lab-rollbook.{release.namespace}.svc", f"IP:{subnet}.1", f"IP:{subnet}.2"]
    release.create(
        secret("certificate", certificates(tmp_path / "pem", names)),
        secret("bucket", {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}),
        secret("ours", {"for.trainers": "sesame\n"}),
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "s3-ca"}, "data": {"ca.crt": authority}},
    )
    values = [
        f"s3.bucket={bucket},s3.prefix=/rl/runs/,s3.region=us-east-1,s3.endpoint={minio.endpoint}",
        "s3.existingSecret=bucket,s3.caConfigMap=s3-ca,tls.existingSecret=certificate,tls.caKey=ca.crt",
        "auth.existingSecret=ours,auth.existingSecretKey=for.trainers",
        *EVERY_OPTION,
    ]
    installed = release.deploy("install", "replicas=3", *values)
    objects = release.deploy("upgrade", "replicas=3", *values, chart=next_chart)
    assert environment(objects) == environment(installed)
    assert [len(objects.of(kind)) for kind in ("Ingress", "NetworkPolicy", "PodDisruptionBudget")] == [2, 1, 1]
    assert len(release.objects("servicemonitors,prometheusrules")) == 2
    admit_a_pod(release, objects)

    monkeypatch.setenv("ROLLBOOK_CA_CERT", str(tmp_path / "pem" / "ca.crt"))
    monkeypatch.setenv("ROLLBOOK_TOKEN", exported_by_the_notes(release, "ROLLBOOK_TOKEN"))
    with contextlib.ExitStack() as stack:
        count = objects.one("StatefulSet")["spec"]["replicas"]
        pods = [stack.enter_context(Pod(objects, ordinal, tmp_path, subnet)) for ordinal in range(count)]
        for pod in pods:
            pod.wait_until_ready()
        first, second, _ = (f"grpcs://{pod.address}:{objects.port('grpc')}" for pod in pods)
        with rollbook.init(id="a", url=first) as run:
            counting.record_steps(run.recorder(), 0, 10)
            assert run.flush()
            # These rows are only in the first replica's journal, so the second has to reach it.
            assert counting.read(rollbook.open(second).run("a")) == list(range(10))
        assert [pod.delete() for pod in pods] == [0, 0, 0]
    assert minio.filesystem().get_file_info(f"{bucket}/rl/runs/default/steps/a").type.name == "Directory"
    assert [pod.files_outside_its_mounts() for pod in pods] == [[], [], []]

    # Scaling must not restart the replicas that stay.
    assert release.deploy("upgrade", "replicas=2", *values, chart=next_chart).pod == objects.pod
    forgetful = release.helm("upgrade", "image.tag=2")  # one value makes helm forget the rest
    assert forgetful.returncode != 0
    assert f'the store would change from "s3://{bucket}/rl/runs" to "/data"' in forgetful.stderr


def test_a_new_volume_size_is_refused_with_a_remedy_that_works(cluster):
    release = Release(cluster, "lab")
    before = release.deploy("install", "persistence.size=2048Mi")
    release.deploy("upgrade", "persistence.size=2048Mi")  # which the server has respelled as 2Gi
    refused = release.helm("upgrade", "persistence.size=1Ti")
    assert refused.returncode != 0
    remedy = re.search(r"persistence.size would change.*first run: (kubectl .*)", refused.stderr)[1]
    # No garbage collector runs here to take away the finalizer that orphaning adds.
    cluster.run(*remedy.split(), "--wait=false")
    release.kubectl("patch", "statefulset", "lab-rollbook", "--type=merge", '--patch={"metadata":{"finalizers":null}}')
    after = release.deploy("upgrade", "persistence.size=1Ti")
    (claim,) = after.one("StatefulSet")["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Ti"
    assert environment(after)["ROLLBOOK_TOKEN"] == environment(before)["ROLLBOOK_TOKEN"]


def test_a_generated_token_can_be_taken_over_and_is_not_deleted_on_the_way(cluster):
    release = Release(cluster, "rollbook")
    before = release.deploy("install")
    refused = release.helm("upgrade", "auth.existingSecret=rollbook")
    cluster.run(*re.search(r"would now delete.*first run: (kubectl .*)", refused.stderr)[1].split())
    assert environment(release.deploy("upgrade", "auth.existingSecret=rollbook")) == environment(before)


@pytest.mark.parametrize("name", ["r" * 53, "2026", "1.lab"], ids=["longest", "a number", "with a dot"])
def test_any_release_name_gives_objects_and_pods_that_kubernetes_admits(cluster, name):
    release = Release(cluster, name)
    admit_a_pod(release, release.deploy("install", *EVERY_OPTION))
