"""A bucket that throttles, lies behind a proxy, or takes no trailing checksums."""

import base64
import collections
import os
import re
import subprocess
import time

import numpy as np
import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.counting import read, record_steps
from support.docs import ROOT
from support.minio import Minio, free_port
from support.processes import python
from support.s3_proxy import SLOW_DOWN, S3Proxy
from support.tunnel import Tunnel


@pytest.fixture(autouse=True)
def _no_proxy_of_the_users(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def front(minio, monkeypatch):
    with S3Proxy(minio) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


def record(store, tmp_path):
    settings = Settings(store, tmp_path / "journal", port=0, http_port=0)
    with serving_in_thread(settings) as server, rollbook.init("p", id="a", url=server.url) as run:
        record_steps(run.recorder(), 0, 3)


def throttle(front, chosen):
    """From the first request that is `chosen`, all are told to slow down for 1.5 seconds. Returns those that were."""
    refused, until = [], []

    def before(request):
        if not until and chosen(request):
            until.append(time.monotonic() + 1.5)
        if until and time.monotonic() < until[0]:
            refused.append(request)
            return SLOW_DOWN
        return False

    front.before = before
    return refused


def test_each_kind_of_request_outlasts_a_bucket_that_says_to_slow_down(minio, front, tmp_path):
    store, frames = minio.bucket(), np.random.default_rng(0).integers(0, 256, (2, 1 << 20), np.uint8)
    refused = throttle(front, lambda request: request.startswith("PUT"))
    settings = Settings(store, tmp_path / "journal", port=0, http_port=0)
    with serving_in_thread(settings) as server, rollbook.init("p", id="a", url=server.url) as run:
        (recorder := run.recorder()).reset(frames[0])
        recorder.step(0, frames[1], 1.0, True)
    assert refused
    for pattern in (r"GET \S+\?", r"HEAD .*/_writers/", r"GET [^?]*/steps/"):
        refused = throttle(front, re.compile(pattern).match)
        assert np.array_equal(rollbook.open(store).run("a").rollout(0).arrays()["obs"], frames[:1])
        assert 2 < max(collections.Counter(refused).values()) < 15


def test_a_failure_of_another_kind_is_not_waited_for(minio, front):
    front.before = lambda request: True
    with pytest.raises(rollbook.RollbookError, match="internal error"):
        rollbook.open(minio.bucket()).runs()
    assert len(front.requests) == 2


def test_a_bucket_is_reached_through_the_proxy_for_its_scheme(minio, require_program, monkeypatch, tmp_path):
    (certs := tmp_path / "certs").mkdir()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout private.key -out public.crt"
    names = "-subj /CN=minio -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require_program("openssl"), *request.split(), *names.split()], cwd=certs, check=True)
    with Minio(tmp_path / "secure", certs) as secure, Tunnel(secure.port) as tunnel:
        store, closed = secure.bucket(), f"127.0.0.1:{free_port()}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{closed}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certs / "public.crt"))
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{tunnel.address}")
        monkeypatch.setenv("HTTP_PROXY", closed)
        monkeypatch.setenv("NO_PROXY", "10.0.0.0/8, .lab.test,27.0.0.1,")
        record(store, tmp_path)
        assert read(rollbook.open(store).run("a")) == [0, 1, 2]
        assert tunnel.heads[0].startswith(f"CONNECT {closed} ")
        assert base64.b64encode(b"me:p@ss").decode() in tunnel.heads[0]


def test_no_proxy_goes_round_a_proxy_that_errors_name_without_its_password(minio, monkeypatch, tmp_path):
    record(store := minio.bucket(), tmp_path)
    closed = f"127.0.0.1:{free_port()}"
    for proxy, cause in ((f"me:sesame@{closed}", f"the proxy {closed}"), (f"socks5://me:sesame@{closed}", "must be")):
        monkeypatch.setenv("http_proxy", proxy)
        with pytest.raises(rollbook.RollbookError, match=f"{cause}.*NO_PROXY") as error:
            rollbook.open(store).runs()
        assert "sesame" not in str(error.value)
    for exceptions in ("*", "a.test, 127.0.0.1", "127.0.0.0/8", f"127.0.0.1:{minio.port}"):
        monkeypatch.setenv("NO_PROXY", exceptions)
        assert len(rollbook.open(store).runs()) == 1


def test_the_documented_setting_suits_a_server_without_trailing_checksums(minio, front, tmp_path):
    script = """
        import pathlib, sys, numpy as np, rollbook
        from rollbook_service.server import Settings, serving_in_thread
        with serving_in_thread(Settings(sys.argv[1], pathlib.Path("journal"), port=0, http_port=0)) as server:
            run = rollbook.init("p", id="a", url=server.url)
            (recorder := run.recorder()).reset(np.random.randint(0, 256, 12 << 20, np.uint8))  # it goes in pieces
            recorder.step(7, None, 1.0, True)
            assert run.finish()
    """
    front.takes_trailers, store = False, minio.bucket()
    (setting,) = re.findall(r"`(AWS_REQUEST_CHECKSUM\w+=\w+)`", (ROOT / "docs" / "buckets.md").read_text())
    assert setting in python(script, store).stderr
    done = python(script, store, env=os.environ | dict([setting.split("=")]))
    assert done.returncode == 0, done.stderr
    assert read(rollbook.open(store).run("a")) == [7]
