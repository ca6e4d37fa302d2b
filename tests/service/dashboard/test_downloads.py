"""Files over HTTP: whole or visibly not, a few at a time, and without holding up the queries."""

import contextlib
import hashlib
import http.client
import json

import pytest

import rollbook
from rollbook_service.dashboard import downloads, routes
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.dashboard import ask, request
from support.processes import eventually

LARGE = bytes(range(256)) * (160 << 10)  # more than the sockets hold
RUN = ["raw", "r1"]


def version(number, pieces, name="f", kind="file", whole=None, **more):
    """A batch with `pieces`, and a version that says that it is `whole`."""
    whole = b"".join(pieces) if whole is None else whole
    chunks = [
        {"file": number, "offset": sum(map(len, pieces[:at])), "size": len(data), "data": data}
        for at, data in enumerate(pieces)
    ]
    facts = {"size": len(whole), "sha256": hashlib.sha256(whole).hexdigest(), "saved_at_micros": 1}
    return {"file_chunks": chunks, "files": [{"file": number, "name": name, "kind": kind, **facts, **more}]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """It sends one download at a time."""
    batches = [
        version(0, [b"<html>", b"</html>"], name='../a"\r\nb: é.html'),
        version(1, []),
        version(2, [b"ab", b"cX"], whole=b"abcd"),
        version(3, [b"aX", b"cd", b"ef"], whole=b"abcd"),
        version(4, [b"X"], whole=b"a", kind="image"),
        version(5, [b'{"counts": 1}'], kind="histogram"),
        version(6, [json.dumps({"counts": [1] * 1000, "edges": list(range(1001))}).encode()], kind="histogram", step=1),
        *(version(10 + step, [b"x"], name="many", step=step) for step in range(60)),
    ]
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(routes, "Downloads", lambda open_book, **_: downloads.Downloads(open_book, 1, 0.5))
            server = stack.enter_context(
                serving_in_thread(Settings(tmp_path_factory.mktemp("store"), port=0, http_port=0))
            )
        with raw.Call(server.url) as call:
            for batch in batches:
                assert not call.send(**batch)
        with rollbook.init("p", id="large", url=server.url) as run:
            run.save(LARGE, name="large")
        yield server.http_url


def get(http_url, number, method="GET"):
    return request(http_url, method, f"/download?project=raw&run=r1&writer=w1&file={number}")


def test_a_file_is_only_ever_a_download_whatever_its_name(served):
    response, body = get(served, 0)
    assert body == b"<html></html>"
    assert [response.getheader(name) for name in ("content-type", "content-length", "x-content-type-options")] == [
        "application/octet-stream",
        "13",
        "nosniff",
    ]
    assert response.getheader("content-disposition") == (
        "attachment; filename=\".._2Fa__0D_0Ab___.html\"; filename*=UTF-8''..%252Fa%22%250D%250Ab%3A%20%C3%A9.html"
    )
    assert get(served, 0, "HEAD")[0].getheader("content-length") == "13"
    assert [get(served, number)[0].status for number in (1, 9, -1, "x", 10**30)] == [200, 404, 400, 400, 400]
    assert request(served, "GET", "/download")[0].status == 400


def test_a_damaged_file_never_arrives_whole(served, caplog):
    for number in (2, 3):
        with pytest.raises(http.client.IncompleteRead):
            get(served, number)
    assert "fails its checksum" in caplog.text
    response, body = get(served, 4)
    assert (response.status, b"fails its checksum" in body) == (500, True)


def test_a_download_holds_up_no_query_and_gives_up_its_turn_when_its_client_leaves_or_stalls(served, monkeypatch):
    (large,) = ask(served, "files", run=["p", "large"])["page"]
    path = f"/download?project=p&run=large&writer={large['writer']}&file={large['file']}"

    def begin():
        connection = http.client.HTTPConnection(served.removeprefix("http://"), timeout=100)
        connection.request("GET", path)
        return contextlib.closing(connection), connection.getresponse()

    connection, response = begin()
    with connection, response:
        assert get(served, 0)[0].status == 503
        assert ask(served, "files", run=RUN)["count"] == 64
    eventually(lambda: get(served, 0)[0].status == 200, 20)
    assert request(served, "GET", path)[1] == LARGE

    monkeypatch.setattr(downloads, "_STALLED_SECONDS", 0.2)
    connection, response = begin()
    with connection, response:
        eventually(lambda: get(served, 0)[0].status == 200, 20)
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_files_are_listed_a_page_at_a_time(served):
    def steps(**choices):
        return [row["step"] for row in ask(served, "files", run=RUN, find="MAN", **choices)["page"]]

    assert (steps(), steps(offset=50, sort="name"), steps(latest=True)) == (
        list(range(59, 9, -1)),
        list(range(50, 60)),
        [59],
    )


def test_a_damaged_value_is_named_and_leaves_the_others_of_its_name(served):
    def content(kind, **more):
        return ask(served, "media_version", run=RUN, name="f", kind=kind, **more)["content"]

    assert "fails its checksum" in content("image")["problem"]
    assert "not a valid histogram" in content("histogram", step=0)["problem"]
    assert content("histogram") == {"counts": [4] * 250, "edges": list(range(0, 1001, 4)), "not_finite": 0}
    (only,) = ask(served, "histograms", run=RUN, name="f")
    assert only["quantiles"] == pytest.approx([0, 50, 250, 500, 750, 950, 1000])


def test_a_run_without_media_or_files_has_empty_lists(served):
    with_none = ask(served, "media", runs=[["p", "large"]])
    assert (with_none["page"], with_none["stops"], ask(served, "media", runs=[])["count"]) == ([], [], 0)
    assert ask(served, "media_version", run=RUN, name="none", kind="text")["version"] is None
    assert ask(served, "histograms", run=RUN, name="none") == []
    assert ask(served, "files", run=RUN, find="none")["page"] == []
