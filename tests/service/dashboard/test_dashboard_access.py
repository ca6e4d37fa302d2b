"""The dashboard behind a token: signing in, the cookie, and what the browser is told."""

from urllib.parse import urlencode

import pytest
from starlette.requests import Request

from rollbook_service.access.tokens import Tokens
from rollbook_service.server import Settings, serving_in_thread
from rollbook_service.server.sign_in import SignIn
from support.dashboard import request

TOKEN = "open & sesame=1"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serving_in_thread(Settings(tmp_path_factory.mktemp("store"), port=0, http_port=0, token=TOKEN)) as server:
        yield server.http_url


def sign_in(address, token):
    return request(address, "POST", "/", urlencode({"token": token}))


def statuses(address, **headers):
    """A query of the wrong type gets past the guard, and starts no worker."""
    routes = [("GET", "/"), ("GET", "/static/main.js"), ("HEAD", "/static/plotly.min.js"), ("POST", "/api/runs")]
    return [request(address, *route, **headers)[0].status for route in routes]


def test_every_route_needs_the_token_or_its_cookie(address):
    response, _ = sign_in(address, f" {TOKEN}\n")
    cookie, *attributes = response.getheader("set-cookie").split("; ")
    assert (response.status, response.getheader("location")) == (303, "./")
    assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
    assert "sesame" not in cookie
    assert statuses(address, cookie=cookie) == statuses(address, authorization=f"Bearer {TOKEN}") == [200] * 3 + [415]

    name, _, value = cookie.partition("=")
    for other in ("", f"{name}=", f"{name}=9{value}", f"{name}={value[:-1]}", f"{name}=é.é"):
        assert statuses(address, cookie=other) == [401] * 4
    assert statuses(address, cookie=cookie, host="example.test") == [403] * 4


def test_a_wrong_token_gets_the_form_again_and_no_cookie(address):
    for token in ("", TOKEN[:-1], "<sesame>", "é", "x" * 20_000):
        response, page = sign_in(address, token)
        assert (response.status, response.getheader("set-cookie")) == (401, None)
        assert b"That token is wrong" in page
        assert b"sesame" not in page


def test_a_cookie_holds_for_a_week_on_any_server_with_that_token(address):
    cookie = sign_in(address, TOKEN)[0].getheader("set-cookie").partition(";")[0]
    expiry = int(cookie.partition("=")[2].partition(".")[0])
    visit = Request({"type": "http", "headers": [(b"cookie", cookie.encode())]})
    assert SignIn(Tokens(TOKEN, None), lambda: expiry - 1).caller(visit)
    assert not SignIn(Tokens(TOKEN, None), lambda: expiry).caller(visit)
    assert not SignIn(Tokens("renewed", None), lambda: expiry - 1).caller(visit)


@pytest.mark.parametrize("token", [TOKEN, "wrong"])
def test_no_page_may_load_from_outside_or_run_inline_code(address, token):
    response, _ = request(address, "GET", "/", authorization=f"Bearer {token}", accept="text/html")
    policy = response.getheader("content-security-policy")
    sources = {source for rule in policy.split(";") for source in rule.split()[1:] if not source.startswith("'sha256-")}
    assert "default-src 'none'" in policy
    assert sources <= {"'none'", "'self'", "data:", "blob:"}
    assert all(rule.split()[0] == "media-src" for rule in policy.split(";") if "blob:" in rule)


def test_only_the_pages_own_files_are_served(address):
    for path in ("/static/..", "/static/../routes.py", "/static/..%2Froutes.py", "/static/none.js", "/static/%00"):
        assert request(address, "GET", path, authorization=f"Bearer {TOKEN}")[0].status == 404
