"""The Helm chart, and ways to look at the objects that it makes."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "helm" / "rollbook"
EVERY_OPTION = [
    "ingress.grpc.host=record.lab.example",
    "ingress.grpc.tlsSecret=public",
    "ingress.http.host=runs.lab.example",
    "ingress.className=nginx",
    "networkPolicy.enabled=true",
    "networkPolicy.monitors[0].namespaceSelector.matchLabels.team=watchers",
    "monitoring.serviceMonitor.enabled=true",
    "monitoring.prometheusRule.enabled=true",
    "monitoring.grafanaDashboard.enabled=true",
    "image.pullSecrets[0]=registry",
    "nodeSelector.disk=ssd",
    "tolerations[0].operator=Exists",
    "podLabels.team=rl",
    "podAnnotations.owner=rl",
    "service.annotations.owner=rl",
    "serviceAccount.annotations.role=recorder",
]


def settings(values):
    return [f"--set={value}" for value in values]


class Objects(list):
    """Kubernetes objects, as dicts."""

    def of(self, kind):
        return [item for item in self if item["kind"] == kind]

    def one(self, kind, name=None):
        (found,) = (item for item in self.of(kind) if name in (None, item["metadata"]["name"]))
        return found

    @property
    def pod(self):
        return self.one("StatefulSet")["spec"]["template"]

    @property
    def container(self):
        (only,) = self.pod["spec"]["containers"]
        return only

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}[name]
