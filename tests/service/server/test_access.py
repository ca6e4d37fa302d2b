"""Tokens on gRPC and HTTP, and the Host header. TLS is in tests/integration."""

import http.client

import grpc
import pytest

import rollbook
from rollbook.v1 import service_pb2
from rollbook_service import cli
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import record_steps

USER, ADMIN, WRONG = "user-sesame", "admin-sesame", "wrong-sesame"
SERVICE = service_pb2.DESCRIPTOR.services_by_name["RollbookService"]


@pytest.fixture
def guarded(store):
    with serving_in_thread(Settings(store, port=0, http_port=0, token=USER, admin_token=ADMIN)) as running:
        yield running


def is_let_in(server, method, token):
    with raw.channel_to(server.url) as channel:
        try:
            list(
                channel.stream_stream(method)(
                    iter([b""]), metadata=[("authorization", f"Bearer {token}")] * bool(token)
                )
            )
        except grpc.RpcError as error:
            assert "sesame" not in error.details()
            return error.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
    return True


def status_of(server, path, **headers):
    connection = http.client.HTTPConnection(server.http_url.removeprefix("http://"), timeout=30)
    try:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status
    finally:
        connection.close()


def test_each_method_admits_just_the_tokens_that_it_should(guarded):
    tokens = [None, WRONG, USER[:-1], USER + "x", USER, ADMIN]
    wanted = {f"/{SERVICE.full_name}/{method.name}": [USER, ADMIN] for method in SERVICE.methods} | {
        **{
            f"/{SERVICE.full_name}/{method}": [ADMIN]
            for method in ("Delete", "Abandon", "CreateToken", "ListTokens", "RevokeToken")
        },
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": [USER, ADMIN],
        "/rollbook.v1.PortionService/Stage": [USER, ADMIN],
        "/grpc.health.v1.Health/Check": tokens,
    }
    assert {method: [token for token in tokens if is_let_in(guarded, method, token)] for method in wanted} == wanted


def test_a_server_without_an_admin_token_deletes_nothing(server, capsys):
    rollbook.init(id="a", url=server.url).finish()
    assert cli.run(["delete", "a", "--url", server.url, "--yes", "--admin-token", WRONG]) == 1
    assert "start it with --admin-token" in capsys.readouterr().err
    assert len(rollbook.open(server.url).runs()) == 1


def test_no_token_is_ever_written_or_shown(guarded, tmp_path, spool, capfd, caplog, monkeypatch):
    with pytest.warns(Warning, match="the token is wrong") as warned:
        for id, token in [("a", USER), ("b", ADMIN), ("c", WRONG)]:
            with rollbook.init(id=id, url=guarded.url, token=token) as run:
                record_steps(run.recorder(), 0, 3)
    monkeypatch.setenv("ROLLBOOK_TOKEN", USER)
    assert cli.run(["delete", "a", "--url", guarded.url, "--yes"]) == 1
    assert cli.run(["delete", "a", "--url", guarded.url, "--yes", "--admin-token", ADMIN]) == 0
    assert list(spool.rglob("*.seg"))
    shown = [*capfd.readouterr(), caplog.text, repr(run), *(str(warning.message) for warning in warned)]
    assert "sesame" not in "".join(shown)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()] == []


def test_over_http_only_the_probes_are_open(guarded):
    assert [status_of(guarded, path) for path in ("/healthz", "/readyz")] == [200] * 2
    for path, admitted in (("/", 200), ("/metrics", 200), ("/static/main.js", 200), ("/healthz/more", 404)):
        assert status_of(guarded, path) == 401
        statuses = [status_of(guarded, path, Authorization=f"Bearer {token}") for token in (WRONG, "é", USER, ADMIN)]
        assert statuses == [401, 401, admitted, admitted]


def test_on_loopback_a_foreign_host_header_is_refused(server):
    for host in ("localhost", "LOCALHOST:7656", "127.0.0.1:1", "[::1]", "[::1]:7656"):
        assert status_of(server, "/metrics", Host=host) == 200
    for host in ("example.test", "localhost.example.test:7656", "127.0.0.1.example.test", ""):
        assert status_of(server, "/metrics", Host=host) == 403
