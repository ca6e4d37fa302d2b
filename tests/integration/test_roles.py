"""Named tokens: every RPC and route with every role, whose a run is, and how a change reaches the replicas."""

import contextlib
import json
import re
from urllib.parse import urlencode

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2

import rollbook
from rollbook._store.store import Store
from rollbook.v1 import portions_pb2, service_pb2
from rollbook_service.access import named_tokens, tokens
from rollbook_service.access.callers import WRITE, Caller
from rollbook_service.access.run_owners import check_change
from rollbook_service.dashboard import answers
from rollbook_service.server import Settings, lifetime, serving_in_thread
from support import raw_client as raw
from support.counting import record_steps
from support.dashboard import request
from support.processes import eventually

ROLES = ["metrics", "read", "write", "admin"]
REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)
SERVICE = "/rollbook.v1.RollbookService/"
RUN = {"project": "p", "id": "r"}
NEW = {"project": "p", "id": "new"}
ANY, OWN, ALL = "any project", "that project", "all projects"
# For each method: the least role, which projects the token must be for, and a request about the project `p`.
METHODS = {
    f"{SERVICE}Record": ("write", OWN, None),
    f"{SERVICE}ListRuns": ("read", OWN, service_pb2.ListRunsRequest(project="p")),
    f"{SERVICE}Scan": ("read", OWN, service_pb2.ScanRequest(runs=[RUN], table="steps")),
    f"{SERVICE}Verify": ("read", OWN, service_pb2.VerifyRequest(run=RUN)),
    f"{SERVICE}ReadJournal": ("read", OWN, service_pb2.ReadJournalRequest(runs=[RUN])),
    f"{SERVICE}Edit": ("write", OWN, service_pb2.EditRequest(run=NEW)),
    f"{SERVICE}Delete": ("write", OWN, service_pb2.DeleteRequest(run=NEW)),
    f"{SERVICE}ListReplicas": ("read", ANY, service_pb2.ListReplicasRequest()),
    f"{SERVICE}Abandon": ("admin", ALL, service_pb2.AbandonRequest()),
    f"{SERVICE}CreateToken": ("admin", ALL, service_pb2.CreateTokenRequest()),
    f"{SERVICE}ListTokens": ("admin", ALL, service_pb2.ListTokensRequest()),
    f"{SERVICE}RevokeToken": ("admin", ALL, service_pb2.RevokeTokenRequest()),
    "/rollbook.v1.PortionService/Stage": ("write", ANY, portions_pb2.StageRequest()),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (
        "read",
        ANY,
        reflection_pb2.ServerReflectionRequest(),
    ),
    "/grpc.health.v1.Health/Check": (None, ANY, service_pb2.ListTokensRequest()),
}
# For each route: the least role, which projects the token must be for, and how to ask for it.
ROUTES = {
    "/healthz": (None, ANY, "GET", "/healthz"),
    "/readyz": (None, ANY, "GET", "/readyz"),
    "/metrics": ("metrics", ANY, "GET", "/metrics"),
    "/": ("read", ANY, "GET", "/"),
    "/static/{name}": ("read", ANY, "GET", "/static/main.js"),
    "/static/plotly.min.js": ("read", ANY, "HEAD", "/static/plotly.min.js"),
    "/api/{query}": ("read", ANY, "POST", "/api/runs"),
    "/download": ("read", OWN, "GET", "/download?project=p&run=r&writer=w&file=0"),
    "/video": ("read", OWN, "GET", "/video?project=p&run=r&writer=w&file=0"),
}
# These are answered before any route is looked for.
SESSION = [("read", ANY, "GET", "/session"), (None, ANY, "DELETE", "/session")]
QUERIES = {"runs": ANY, "table": ANY} | dict.fromkeys(
    ["run", "metrics", "curve", "episodes", "episode", "steps", "qtables", "qtable"], OWN
)
QUERIES |= dict.fromkeys(["run_episodes", "lives", "value", "matches"], OWN)
QUERIES |= dict.fromkeys(["files", "media", "media_version", "histograms", "episode_video"], OWN)
ARGUMENTS = {"run": ["p", "r"], "runs": [["p", "r"]], "metric": "score", "stream": "s", "agent": "a", "episode": 0}


def create(store, name, role, *projects):
    token = service_pb2.CreateTokenRequest(token={"name": name, "role": f"ROLE_{role.upper()}", "projects": projects})
    return named_tokens.create(Store(store), token.token)


def record(url, token, id="r", project="p", **options):
    with rollbook.init(project, id=id, url=url, token=token, strict=True, **options) as run:
        record_steps(run.recorder(), 0, 3)


def bearer(token):
    return [("authorization", f"Bearer {token}")] * bool(token)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server, its HTTP routes, and a token for each role and project, where None is all."""
    store, made = tmp_path_factory.mktemp("store"), []
    secrets = {
        (role, own): create(store, f"{role} {own}", role, *filter(None, [own]))
        for role in ROLES
        for own in (None, "p", "q")
    }
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            http_server = lifetime.HttpServer
            patch.setattr(lifetime, "HttpServer", lambda *given: made.append(http_server(*given)) or made[0])
            server = stack.enter_context(serving_in_thread(Settings(store, port=0, http_port=0, admin_token="root")))
        yield server, made[0].routes, secrets | {(None, None): None}


def is_allowed(role, own, least, projects):
    has_role = least is None or (role is not None and ROLES.index(role) >= ROLES.index(least))
    return has_role and own in {ANY: (None, "p", "q"), OWN: (None, "p"), ALL: (None,)}[projects]


def test_every_method_and_route_has_a_row(lab):
    services = [*service_pb2.DESCRIPTOR.services_by_name.values(), *portions_pb2.DESCRIPTOR.services_by_name.values()]
    methods = {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}
    assert methods == {method for method in METHODS if "rollbook" in method}
    assert {route.path for route in lab[1]} == set(ROUTES)
    assert set(answers.QUERIES) == set(QUERIES)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_admits_just_its_roles_and_projects_and_a_refusal_names_the_role(lab, method):
    (server, _, secrets), (least, projects, message) = lab, METHODS[method]
    with raw.channel_to(server.url) as channel:
        for number, ((role, own), secret) in enumerate(secrets.items()):
            sent = message or service_pb2.RecordRequest(hello={"writer": raw.writer(project="p", run=f"r{number}")})
            refusal = None
            try:
                list(channel.stream_stream(method)(iter([sent.SerializeToString()]), metadata=bearer(secret)))
            except grpc.RpcError as error:
                refusal = error.details() if error.code() in REFUSALS else None
            assert (refusal is None) == is_allowed(role, own, least, projects), (role, own, refusal)
            assert refusal is None or f"role {least}" in refusal


def test_a_route_admits_just_its_roles_and_projects_by_header_and_by_cookie(lab):
    server, _, secrets = lab
    record(server.url, "root")
    queries = [("read", projects, "POST", f"/api/{query}") for query, projects in QUERIES.items()]
    rows = [*ROUTES.values(), *SESSION, *queries]
    for (role, own), secret in secrets.items():
        cookie = request(server.http_url, "POST", "/", urlencode({"token": secret}))[0].getheader("set-cookie")
        assert (cookie is not None) == is_allowed(role, own, "read", ANY)
        for headers in (dict(bearer(secret)), *[{"cookie": str(cookie).partition(";")[0]}] * bool(cookie)):
            for least, projects, verb, path in rows:
                body = json.dumps(ARGUMENTS) if verb == "POST" else None
                response, text = request(server.http_url, verb, path, body, content_type="application/json", **headers)
                is_refused = response.status in (401, 403)
                assert is_refused != is_allowed(role, own, least, projects), (role, own, path, text)
                assert not is_refused or verb == "HEAD" or f"role {least}".encode() in text


def test_a_token_for_one_project_learns_nothing_of_another(lab, command, monkeypatch):
    server, _, secrets = lab
    secret = secrets["read", "q"]
    record(server.url, "root", "own", "q")
    with rollbook.init("hidden", id="unseen", url=server.url, token="root") as run:
        record_steps(run.recorder(), 0, 3)
        run.flush()
        book = rollbook.open(server.url, token=secret)
        assert (
            [run.id for run in book.runs()] == book.sql("select distinct run from steps")["run"].to_pylist() == ["own"]
        )
        with pytest.raises(rollbook.RollbookError, match=r"it has 'own'$"):
            book.run("unseen")
        listing = request(
            server.http_url,
            "POST",
            "/api/runs",
            '{"limit": 9}',
            content_type="application/json",
            **dict(bearer(secret)),
        )[1]
        assert (b"own" in listing, b"hidden" in listing) == (True, False)
        assert ["hidden" in raw.http_get(f"{server.http_url}/metrics", token) for token in (secret, "root")] == [
            False,
            True,
        ]
        with raw.channel_to(server.url) as channel, pytest.raises(grpc.RpcError, match="all projects"):
            everything = service_pb2.ReadJournalRequest(runs=[{}]).SerializeToString()
            list(channel.unary_stream(f"{SERVICE}ReadJournal")(everything, metadata=bearer(secret)))
    monkeypatch.setenv("ROLLBOOK_TOKEN", secret)
    assert command("verify", "--url", server.url)[:2] == (0, "Checked 1 run: all is whole\n")


@pytest.fixture
def replicas(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_REFRESH_SECONDS", 0.3)
    settings = {"port": 0, "http_port": 0, "advertise": "127.0.0.1", "token": "shared", "admin_token": "root"}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serving_in_thread(Settings(store, tmp_path / name, **settings))) for name in "ab"]


def refusal(url, token, writer, **hello):
    try:
        with raw.Call(url, writer, bearer(token), **hello) as call:
            return call.send()
    except grpc.RpcError as error:
        assert error.code() in REFUSALS, error
        return error.details()


def test_only_a_runs_user_or_an_admin_may_join_or_delete_it_through_any_replica(replicas, store, command, monkeypatch):
    a, b = (replica.url for replica in replicas)
    ana, bo = (
        command("token", "create", name, "--role", "write", "--url", a, "--admin-token", "root")[1].strip()
        for name in ("ana", "bo")
    )
    with raw.Call(a, raw.writer(user="someone", owner="bo"), bearer(ana)) as call:
        call.send()
        for url in (a, b):  # the second forwards the first writer's calls
            for id in ("w1", "w2"):
                for token in (bo, "shared"):
                    assert "belongs to 'ana'" in refusal(url, token, raw.writer(id, user="ana", owner="ana"))
            assert refusal(url, ana, raw.writer(), journal=call.welcome.journal) == ""
        assert refusal(b, "root", raw.writer("w0")) == refusal(b, ana, raw.writer("w3")) == ""
        assert "belongs to 'ana'" in refusal(b, bo, raw.writer("w4"))
    for url in (a, b):
        assert {writer["user"] for writer in rollbook.open(url, token=bo).run("r1").writers} == {"ana", ""}

    assert refusal(a, "shared", raw.writer(run="old", user="bo")) == refusal(a, bo, raw.writer("w2", run="old")) == ""
    assert "belongs to 'bo'" in refusal(a, ana, raw.writer("w3", run="old"))
    for token, cause in ((bo, "belongs to 'ana'"), ("shared", "role admin"), (ana, "")):
        monkeypatch.setenv("ROLLBOOK_TOKEN", token)
        status, _, error = command("delete", "r1", "--url", b, "--yes")
        assert (status, cause in error) == (bool(cause), True)
    assert [run.id for run in rollbook.open(a).runs()] == ["old"]


def test_a_revoked_token_ends_its_calls_and_its_cookie_on_every_replica_and_loses_no_batch(
    replicas, store, command, monkeypatch
):
    a, b = replicas
    monkeypatch.setenv("ROLLBOOK_ADMIN_TOKEN", "root")
    secret = json.loads(
        command("token", "create", "ana", "--role", "write", "--project", "p", "--url", a.url, "--json")[1]
    )["token"]
    assert re.search(r"ana +write +'p'", command("token", "list", "--url", b.url)[1])
    assert not [path for path in store.parent.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    cookie = request(b.http_url, "POST", "/", urlencode({"token": secret}))[0].getheader("set-cookie").partition(";")[0]
    assert request(a.http_url, "GET", "/", cookie=cookie)[0].status == 200
    with pytest.warns(rollbook.RollbookWarning), rollbook.init("p", id="r", url=b.url, token=secret) as run:
        record_steps(recorder := run.recorder(), 0, 3)
        assert run.flush()
        assert command("token", "revoke", "ana", "--url", a.url)[0] == 0
        eventually(lambda: request(b.http_url, "GET", "/", cookie=cookie)[0].status == 401, 5)
        record_steps(recorder, 3, 5)
        assert not run.flush(5)
    monkeypatch.setenv(
        "ROLLBOOK_TOKEN", command("token", "create", "ana", "--role", "write", "--url", store)[1].strip()
    )
    assert command("sync", "--url", a.url)[0] == 0
    assert rollbook.open(a.url).run("r").steps()["action"].to_pylist() == list(range(5))


def test_mistakes_about_tokens_name_their_cause(store, command):
    record(store, None)
    assert command("token", "create", "ana", "--role", "read", "--url", store)[0] == 0
    for arguments, cause in {
        ("create", "ana", "--role", "admin"): "revoke it first",
        ("create", "ana ", "--role", "read"): "would pass for another name",
        ("create", "", "--role", "read"): "1 to 1,000 bytes",
        ("create", "bo", "--role", "read", "--project", ""): "1 to 1,000 bytes",
        ("create", "bo", "--role", "owner"): "'metrics', 'read', 'write', 'admin'",
        ("revoke", "anna"): "there are 'ana'",
    }.items():
        status, out, error = command("token", *arguments, "--url", store)
        assert (bool(status), out, cause in error) == (True, "", True), error
    assert "there is no store" in command("token", "create", "bo", "--role", "read", "--url", store / "typo")[2]


def test_a_server_with_only_an_admin_token_wants_a_token_once_it_has_ever_had_a_named_one(store, command):
    with serving_in_thread(Settings(store, port=0, http_port=0, admin_token="root", metrics_token="scrape")) as server:
        assert refusal(server.url, None, raw.writer()) == ""
        assert "has the role metrics" in refusal(server.url, "scrape", raw.writer())
        for arguments in (["create", "ana", "--role", "write"], ["revoke", "ana"]):
            assert command("token", *arguments, "--url", server.url, "--admin-token", "root")[0] == 0
            assert "wants a token" in refusal(server.url, None, raw.writer())


@pytest.mark.parametrize("no_auth", [False, True])
def test_a_server_that_wants_no_token_refuses_a_wrong_or_revoked_one_once_some_have_names(store, no_auth):
    settings = Settings(store, port=0, http_port=0, no_auth=no_auth)
    with serving_in_thread(settings) as server:
        assert refusal(server.url, "left over", raw.writer()) == ""
    secret = create(store, "ana", "write")
    named_tokens.revoke(Store(store), "ana")
    with serving_in_thread(settings) as server:
        assert refusal(server.url, None, raw.writer()) == ""
        for token in (secret, secret[1:]):
            assert "wrong, or has been revoked" in refusal(server.url, token, raw.writer())


def test_a_run_stays_its_first_writers_whoever_joins_it_and_whatever_they_state(store):
    def join(token, id, run, user="", earlier=0):
        writer = raw.writer(id, run=run, user=user, owner="bo", run_user="bo")
        writer.started_at_micros -= earlier
        return refusal(server.url, token, writer)

    settings = Settings(store, port=0, http_port=0, token="shared", admin_token="root")
    with serving_in_thread(settings) as server:
        for run in ("old", "older"):
            assert join("shared", "w5", run, "ana") == join("shared", "w4", run, "bo", earlier=-1) == ""
    ana, bo, boss = (create(store, *token) for token in (("ana", "write"), ("bo", "write"), ("boss", "admin")))
    with serving_in_thread(settings) as server:
        assert join(ana, "zz", "new") == ""
        record(store, None, "new", "raw")
        assert "belongs to 'ana'" in join("shared", "w1", "new")
        assert "belongs to 'ana'" in join(bo, "w4", "old")
        assert join("shared", "w1", "old", "bo", earlier=10**9) == join(boss, "w1", "older", earlier=10**9) == ""
        for run in ("new", "old", "older"):
            assert (join(ana, "w2", run), "belongs to 'ana'" in join(bo, "w3", run)) == ("", True)
            with pytest.raises(rollbook.RollbookError, match="belongs to 'ana'"):
                check_change(Store(store), Caller(WRITE, "bo"), "raw", run, "delete")
    assert [run.user for run in rollbook.open(store).runs()] == ["ana"] * 3
