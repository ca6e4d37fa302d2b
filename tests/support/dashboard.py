"""Asks a dashboard over plain HTTP, and readers that misbehave, for its workers to be given."""

import contextlib
import http.client
import json
import os
import warnings
from functools import partial

import rollbook
from rollbook_service.dashboard import Dashboard
from rollbook_service.server import lifetime

MARKUP = """=<img src=x onerror="alert('1')"> & </b>"""


def request(http_url, method, path, body=None, **headers):
    """The response, and its body."""
    connection = http.client.HTTPConnection(http_url.removeprefix("http://"), timeout=100)
    try:
        connection.request(method, path, body, {name.replace("_", "-"): text for name, text in headers.items()})
        response = connection.getresponse()
        return response, response.read()
    finally:
        connection.close()


def answer(http_url, query, **arguments):
    """The status and the reply, which must be strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    response, body = request(http_url, "POST", f"/api/{query}", json.dumps(arguments), content_type="application/json")
    return response.status, json.loads(body, parse_constant=refuse)


def ask(http_url, query, **arguments):
    status, reply = answer(http_url, query, **arguments)
    assert status == 200, reply
    return reply["result"]


def read_with(monkeypatch, reader, *arguments):
    """Servers started from now on give their dashboard this reader."""
    monkeypatch.setattr(lifetime, "Dashboard", lambda _: Dashboard(partial(reader, *arguments)))


def warning_reader(store, note):
    """Warns of what the file `note` says, for as long as it exists. It fails while `note` is a folder."""
    with contextlib.suppress(FileNotFoundError):
        warnings.warn(f"rollbook: {note.read_text()}", rollbook.RollbookWarning, stacklevel=1)
    return rollbook.open(store)


def spinning_reader(store, folder):
    """While `folder` has a file `spin`, it leaves its process id there and never lets go of the GIL."""
    if (folder / "spin").exists():
        (folder / f"{os.getpid()}.pid").touch()
        sum(range(10**18))
    return rollbook.open(store)
