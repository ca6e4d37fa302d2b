"""IPv6, and names that come and go. Each case runs in a network of its own, which has only loopback."""

import socket
import subprocess
import warnings

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import read, record_steps
from support.namespaces import Resolver, run_isolated
from support.processes import eventually

LAB = "fd00::7"


def serving(folder, host, **settings):
    return serving_in_thread(Settings(folder / "store", host=host, no_auth=True, **settings))


def check_both_ports(host):
    assert raw.http_get(f"http://{host}:7656/readyz") == "ready\n"
    run = rollbook.init(url=f"{host}:7655")
    record_steps(run.recorder(), 0, 3)
    assert run.finish()
    assert read(rollbook.open(f"grpc://{host}").run(run.id)) == [0, 1, 2]


def every_kind_of_host(folder):
    subprocess.run(["ip", "address", "add", LAB, "dev", "lo", "nodad"], check=True)
    for host, reached_at in {
        "0.0.0.0": ["127.0.0.1", f"[{LAB}]"],
        "::": ["127.0.0.1", "[::1]"],
        "localhost": ["127.0.0.1", "[::1]"],
        "[::1]": ["[::1]"],
        "six.test": ["six.test"],
    }.items():
        with serving(folder, host):
            for address in reached_at:
                check_both_ports(address)
    with serving(folder, "127.0.0.1"), pytest.raises(ConnectionRefusedError):
        socket.create_connection((LAB, 7656))


def without_ipv6(folder):
    subprocess.run(["ip", "address", "del", "::1", "dev", "lo"], check=True)
    for host in ("0.0.0.0", "localhost"):
        with serving(folder, host):
            check_both_ports("127.0.0.1")
    with pytest.raises(rollbook.RollbookError, match=r"cannot listen on \[::1\]:7655"), serving(folder, "::1"):
        pass


def replicas_without_ipv4(folder):
    subprocess.run(["ip", "address", "add", LAB, "dev", "lo", "nodad"], check=True)
    subprocess.run(["ip", "address", "del", "127.0.0.1/8", "dev", "lo"], check=True)
    with (
        serving(folder, "0.0.0.0", journal=folder / "a", advertise=f"{LAB}:7655"),
        serving(folder, "0.0.0.0", journal=folder / "b", advertise=LAB, port=8655, http_port=0),
    ):
        check_both_ports(f"[{LAB}]")
        for own, other in ((7655, 8655), (8655, 7655)):
            with rollbook.init(url=f"[::1]:{own}") as run:
                record_steps(run.recorder(), 0, 3)
                assert run.flush()
                assert read(rollbook.open(f"[::1]:{other}").run(run.id)) == [0, 1, 2]  # only its owner has them


def a_name_that_comes_late_and_moves(folder):
    warnings.simplefilter("ignore", rollbook.RollbookWarning)
    resolver = Resolver()
    run = rollbook.init(url="grpc://runs.lab.test")
    recorder = run.recorder()
    for first, address in ((0, "127.0.0.2"), (3, "127.0.0.3")):
        resolver.address, resolver.refusals = None, 0
        record_steps(recorder, first, first + 3)
        # A resolver that backs off as gRPC's does asks for the eighth time after 40 s, and then waits for 27 more.
        eventually(lambda: resolver.refusals >= 8, 25)
        with serving(folder, address):
            resolver.address = address
            assert run.flush(timeout=20)
    with serving(folder, address):
        assert run.finish()
    assert read(rollbook.open(folder / "store").run(run.id)) == list(range(6))


@pytest.mark.parametrize(
    "case", [every_kind_of_host, without_ipv6, replicas_without_ipv4, a_name_that_comes_late_and_moves]
)
def test_a_run_is_stored_with(case, require_program, tmp_path):
    require_program("unshare")
    require_program("ip")
    run_isolated(case, tmp_path, hosts=f"{LAB} six.test\n")
