"""A real Kubernetes API server over a real etcd, on loopback. It has no nodes and no controllers, so no pod runs."""

import contextlib
import json
import os
import secrets
import subprocess

from support.chart import CHART, Objects, settings
from support.minio import free_port
from support.processes import eventually

_KINDS = "statefulsets,services,secrets,configmaps,serviceaccounts,pdb,ingresses,networkpolicies"


class Cluster:
    def __init__(self, folder, port, token):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "certs/apiserver.crt"},
                }
            ],
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "kubeconfig").chmod(0o600)
        # Nothing of the user's, so that no command can reach a cluster of theirs.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def attempt(self, *command, text=None):
        return subprocess.run(command, env=self.env, input=text, capture_output=True, text=True, timeout=100)

    def run(self, *command, text=None):
        done = self.attempt(*command, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, *objects, namespace="default"):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.run("kubectl", "create", f"--namespace={namespace}", "--filename=-", text=text)


class Release:
    """Of the chart, in a new namespace that admits only pods of the `restricted` security standard."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.namespace = cluster, name, f"team-{secrets.token_hex(3)}"
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def helm(self, verb, *values, chart=CHART):
        """`install` or `upgrade`. Returns the finished process."""
        return self.cluster.attempt("helm", verb, self.name, chart, f"--namespace={self.namespace}", *settings(values))

    def deploy(self, verb, *values, chart=CHART):
        """The same, which must succeed. Returns the namespace's objects, and keeps what helm printed as `notes`."""
        done = self.helm(verb, *values, chart=chart)
        assert done.returncode == 0, done.stderr
        self.notes = done.stdout
        return self.objects()

    def objects(self, kinds=_KINDS):
        return Objects(json.loads(self.kubectl("get", kinds, "--output=json"))["items"])

    def kubectl(self, *arguments):
        return self.cluster.run("kubectl", f"--namespace={self.namespace}", *arguments)

    def create(self, *objects):
        self.cluster.create(*objects, namespace=self.namespace)


@contextlib.contextmanager
def running_cluster(folder):
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=folder, check=True, capture_output=True)
    commands = [
        f"""etcd --data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}""",
        f"""kube-apiserver --etcd-servers={etcd} --cert-dir=certs --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens.csv
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-account-issuer=https://localhost --service-cluster-ip-range=10.0.0.0/24""",
    ]
    cluster, processes = Cluster(folder, port, token), []

    def is_ready():
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()
        has_certificate = (folder / "certs" / "apiserver.crt").exists()
        return has_certificate and cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

    try:
        with (folder / "log").open("wb") as log:
            for command in commands:
                processes.append(subprocess.Popen(command.split(), cwd=folder, env=cluster.env, stdout=log, stderr=log))
        eventually(is_ready, 100)
        yield cluster
    finally:
        for process in processes:
            process.kill()
            process.wait()
