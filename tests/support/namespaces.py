"""Runs a function of a test module in a network of its own, with a hosts file and a resolver of its own."""

import inspect
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

_SET_UP = """
ip link set lo up
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/resolv.conf" /etc/resolv.conf
shift
exec "$@"
"""


def run_isolated(function, folder, hosts=""):
    """Calls `function(folder)` in another process, where only loopback is up and names go to `Resolver`."""
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{hosts}")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    program = (
        f"import pathlib, runpy, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        f"runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}](pathlib.Path({str(folder)!r}))"
    )
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec", _SET_UP, "sh", folder]
    done = subprocess.run([*command, sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


class Resolver:
    """A DNS server that gives every name the IPv4 `address`, or with None says that there is no such name."""

    def __init__(self):
        self.address = None
        self.refusals = 0  # of questions for an IPv4 address
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            query, asker = self._socket.recvfrom(512)
            question = query[12 : query.index(0, 12) + 5]
            address, wants_ipv4 = self.address, question[-4:-2] == b"\0\1"
            self.refusals += wants_ipv4 and not address
            answer = b""
            if address and wants_ipv4:
                answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
            header = struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
            self._socket.sendto(query[:2] + header + question + answer, asker)
