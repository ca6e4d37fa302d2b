"""How a browser presents the token: once, in a form, for a cookie that stands for it.

The cookie is an expiry and its signature. It opens the HTTP routes only, holds on every server with the same tokens,
and is void once its token is changed or revoked.
"""

import base64
import hashlib
import hmac
import html
import time
from collections.abc import Callable
from urllib.parse import parse_qs, quote, unquote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from rollbook._base.errors import Forbidden
from rollbook_service.access.callers import READ, Caller
from rollbook_service.access.tokens import NotYetKnown, Tokens, Unknown
from rollbook_service.dashboard.bodies import read_body

_LIFETIME_SECONDS = 7 * 24 * 3600
_PROBLEM_SECONDS = 60
_MOST_FORM_BYTES = 16_384
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { display: grid; place-content: center; min-height: 90vh; background: light-dark(#f6f7f9, #101318) }
form { display: grid; gap: 10px; width: min(340px, 86vw) }
h1, p { margin: 0 }
input, button { font: inherit; padding: 8px 10px; border: 1px solid #8888; border-radius: 6px }
button { background: #2563eb; border-color: #2563eb; color: white; cursor: pointer }
[role=alert] { color: light-dark(#b91c1c, #f87171) }
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
# With no action the form keeps the address's fragment, so a link to a view survives signing in.
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in · Rollbook</title><link rel="icon" href="data:,"><style>{style}</style>
<form method="post"><h1>Rollbook</h1>
<p>This server wants a token, such as the one that your trainers have as <code>ROLLBOOK_TOKEN</code>.</p>
<input name="username" value="rollbook" autocomplete="username" hidden><label for="token">Token</label>
<input id="token" name="token" type="password" autocomplete="current-password" required autofocus>
{problem}<button>Sign in</button></form></html>
"""


class SignIn:
    def __init__(self, tokens: Tokens, now: Callable[[], float] = time.time) -> None:
        self._tokens = tokens
        self._now = now
        # A host's ports share their cookies, so servers with different tokens need different names.
        self._cookie = f"rollbook-{tokens.signature('cookie name')[:8]}"
        self._problem_cookie = f"{self._cookie}-problem"

    def caller(self, request: Request) -> Caller | None:
        """Whose cookie the request has, if it has a valid one."""
        expiry, _, signature = request.cookies.get(self._cookie, "").partition(".")
        for caller in self._tokens.callers() if signature else ():
            if hmac.compare_digest(signature.encode(errors="replace"), self._signature(expiry, caller).encode()):
                return caller if int(expiry) > self._now() else None
        return None

    def form(self, request: Request) -> Response:
        """It says once why the last token was refused."""
        response = _form(unquote(request.cookies.get(self._problem_cookie, "")))
        if self._problem_cookie in request.cookies:
            _set_cookie(request, response, self._problem_cookie, "", 0)
        return response

    async def submit(self, request: Request) -> Response:
        try:
            body = await read_body(request, _MOST_FORM_BYTES) or b""
        except ClientDisconnect:
            body = b""
        token = parse_qs(body.decode(errors="replace")).get("token", [""])[0].strip()
        try:
            caller = await self._tokens.identify_anew(token)
            caller.need(READ, "open the dashboard")
        except Unknown:
            return self._refuse(request, "That token is wrong. Ask whoever runs this server for it.")
        except (Forbidden, NotYetKnown) as error:
            return self._refuse(request, f"{str(error)[0].upper()}{str(error)[1:]}.")
        expiry = str(int(self._now()) + _LIFETIME_SECONDS)
        response = RedirectResponse("./", 303)
        _set_cookie(request, response, self._cookie, f"{expiry}.{self._signature(expiry, caller)}", _LIFETIME_SECONDS)
        return response

    def status(self, request: Request) -> Response:
        """Whether the browser has a cookie to give up, and the name of its token."""
        caller = self.caller(request)
        known = {"is_signed_in": caller is not None, "name": caller.name if caller else ""}
        return JSONResponse(known, headers={"cache-control": "no-store"})

    def sign_out(self, request: Request) -> Response:
        response = JSONResponse({"is_signed_in": False, "name": ""})
        _set_cookie(request, response, self._cookie, "", 0)
        return response

    def _refuse(self, request: Request, problem: str) -> Response:
        """A browser is sent back to the form. Its history then has no POST, which Back would ask to send again."""
        if not is_browser(request):
            return _form(problem)
        response = RedirectResponse("./", 303)
        _set_cookie(request, response, self._problem_cookie, quote(problem, safe=""), _PROBLEM_SECONDS)
        return response

    def _signature(self, expiry: str, caller: Caller) -> str:
        return self._tokens.signature(f"signed in until {expiry}", caller)


def is_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _form(problem: str) -> Response:
    page = _PAGE.format(style=_STYLE, problem=f'<p role="alert">{html.escape(problem)}</p>' if problem else "")
    headers = {"www-authenticate": "Bearer", "content-security-policy": _POLICY, "cache-control": "no-store"}
    return HTMLResponse(page, 401, headers)


def _set_cookie(request: Request, response: Response, name: str, value: str, seconds: int) -> None:
    is_secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(name, value, max_age=seconds, secure=is_secure, httponly=True, samesite="lax")
