"""A kubelet without containers: runs a StatefulSet's pod as a process, on a loopback address of its own."""

import base64
import os
import re
import signal
import ssl
import subprocess
import urllib.request

from support.processes import COMMAND, eventually


def secret_bytes(objects, name, key):
    return base64.b64decode(objects.one("Secret", name)["data"][key])


def environment(objects, pod_name="pod"):
    """The container's variables, with references followed and $(NAME) expanded."""
    found = {}
    for variable in objects.container["env"]:
        source = variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            value = secret_bytes(objects, reference["name"], reference["key"]).decode()
        elif source:
            value = {"metadata.name": pod_name}[source["fieldRef"]["fieldPath"]]
        else:
            value = re.sub(r"\$\((\w+)\)", lambda match: found[match[1]], variable["value"])
        found[variable["name"]] = value
    return found


class Pod:
    """Only two things differ from what was rendered: mount paths lie under `folder`, and addresses are on loopback."""

    def __init__(self, objects, ordinal, folder, subnet):
        stateful = objects.one("StatefulSet")
        self.name, self.address = f"{stateful['metadata']['name']}-{ordinal}", f"{subnet}.{ordinal + 1}"
        self.root = folder / self.name
        self._objects = objects
        self._mounts = [mount["mountPath"] for mount in objects.container["volumeMounts"]]
        # DNS gives a pod a name only under a headless Service.
        assert objects.one("Service", stateful["spec"]["serviceName"])["spec"]["clusterIP"] == "None"
        self._dns_name = f"{self.name}.{stateful['spec']['serviceName']}.{stateful['metadata']['namespace']}.svc"
        self._mount()
        program, *arguments = objects.container["command"]
        assert program == "rollbook"
        env = {name: self._local(value) for name, value in environment(objects, self.name).items()}
        env |= {"HOME": str(self.root), "TMPDIR": self._local("/tmp"), "AWS_EC2_METADATA_DISABLED": "true"}
        env |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        self.process = subprocess.Popen([*COMMAND, *map(self._local, arguments)], env=env, cwd=self.root)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def passes(self, probe):
        assert self.process.poll() is None, "the container has ended"
        request = self._objects.container[probe]["httpGet"]
        url = f"{request['scheme'].lower()}://{self.address}:{self._objects.port(request['port'])}{request['path']}"
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # as a kubelet's is
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=unchecked)
        try:
            with urllib.request.build_opener(*handlers).open(url, timeout=30):
                return True
        except OSError:
            return False

    def wait_until_ready(self):
        eventually(lambda: self.passes("startupProbe"), 60)
        eventually(lambda: self.passes("readinessProbe"))
        assert self.passes("livenessProbe")

    def delete(self):
        """Returns the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(self._objects.pod["spec"]["terminationGracePeriodSeconds"])

    def files_outside_its_mounts(self):
        """Which a read-only root would have refused."""
        paths = (f"/{path.relative_to(self.root)}" for path in self.root.rglob("*") if path.is_file())
        return [path for path in paths if not self._is_mounted(path)]

    def _mount(self):
        volumes = {volume["name"]: volume for volume in self._objects.pod["spec"]["volumes"]}
        for mount in self._objects.container["volumeMounts"]:
            folder = self.root / mount["mountPath"].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            volume = volumes.get(mount["name"])
            if volume is None:  # a claim, as a new ext4 file system looks
                (folder / "lost+found").mkdir(exist_ok=True)
            elif name := volume.get("secret", {}).get("secretName"):
                for key in self._objects.one("Secret", name)["data"]:
                    (folder / key).write_bytes(secret_bytes(self._objects, name, key))
            elif name := volume.get("configMap", {}).get("name"):
                for key, text in self._objects.one("ConfigMap", name)["data"].items():
                    (folder / key).write_text(text)

    def _is_mounted(self, path):
        return any(f"{path}/".startswith(f"{mount}/") for mount in self._mounts)

    def _local(self, text):
        if self._is_mounted(text):
            return f"{self.root}{text}"
        return self.address if text == "0.0.0.0" else text.replace(self._dns_name, self.address)
