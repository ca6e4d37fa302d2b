"""A real S3 server on loopback, which a test can stop, freeze and bring back."""

import itertools
import os
import signal
import socket
import ssl
import subprocess
import urllib.request

from support.processes import eventually

KEY, SECRET = "rollbook", "rollbook-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Minio:
    """`env` points an S3 client at it, and at nothing else. It serves TLS if `certs` has public.crt and private.key."""

    def __init__(self, folder, certs=None):
        self.port = free_port()
        self.endpoint = f"{'https' if certs else 'http'}://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self._folder, self._certs = folder, certs
        self._process = None
        self._numbers = itertools.count()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Return once it answers, on the port and with the objects that it had before."""
        if self._process is not None:
            self.thaw()
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        command = ["minio", "server", self._folder / "data", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        command += ["--certs-dir", self._certs or self._folder / "certs"]
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        env |= {f"MINIO_{name}": value for name, value in settings.items()}
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        eventually(self._is_ready, 60)

    def stop(self):
        """Kill it, so that connections are refused."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        """Connections are taken, and never answered."""
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def filesystem(self):
        """A pyarrow client of its own, to look at the objects without Rollbook."""
        from pyarrow.fs import S3FileSystem

        trusted = {"tls_ca_file_path": str(self._certs / "public.crt")} if self._certs else {}
        return S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            **trusted,
        )

    def bucket(self):
        """The s3:// URL of a new bucket."""
        name = f"bucket-{next(self._numbers)}"
        self.filesystem().create_dir(name)
        return f"s3://{name}"

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        trusted = ssl.create_default_context(cafile=self._certs / "public.crt") if self._certs else None
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusted)
        )
        try:
            with opener.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False
