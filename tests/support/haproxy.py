"""A real HAProxy on loopback that deals calls out in turn."""

import socket
import subprocess

from support.minio import free_port
from support.processes import eventually

# It balances each gRPC call by itself, as an ingress does, so even one connection meets every replica.
_CONFIG = """
defaults
    mode http
    retries 3
    option redispatch 1
    timeout connect 2s
    timeout client 1h
    timeout server 1h
listen rollbook
    bind 127.0.0.1:{port} proto h2
    balance roundrobin
"""


class Haproxy:
    def __init__(self, folder, ports):
        self._port = free_port()
        self.url = f"grpc://127.0.0.1:{self._port}"
        self._config = folder / "haproxy.cfg"
        servers = [f"    server at{port} 127.0.0.1:{port} proto h2 check inter 200ms fall 2 rise 1\n" for port in ports]
        self._config.write_text(_CONFIG.format(port=self._port) + "".join(servers))

    def __enter__(self):
        self._process = subprocess.Popen(["haproxy", "-db", "-q", "-n", "200", "-f", self._config])
        eventually(self._listens)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, "HAProxy did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
