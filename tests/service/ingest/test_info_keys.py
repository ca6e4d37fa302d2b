"""Info keys are bounded across a writer's messages, so that no client can make a flush too wide to finish."""

import pytest

import rollbook
from rollbook._base import limits
from support import raw_client as raw


def steps(keys, episode, stream=raw.STREAM):
    message = raw.steps(episode=episode)
    message.stream = stream
    del message.info.fields[:]
    message.info.fields.extend(raw.numbers("int64", [1, 2, 3], key=f"k{key}") for key in keys)
    return message


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(limits, "INFO_KEYS", 10)
    monkeypatch.setattr(limits, "NESTED_COLUMNS", 25)


def test_a_stream_cannot_pass_the_limit_a_message_at_a_time(server):
    with raw.Call(server.url) as call:
        assert call.send(streams=[raw.stream(), raw.stream("other")], steps=[steps(range(6), 0)]) == ""
        assert "11 info keys; the limit is 10" in call.send(steps=[steps(range(6, 9), 1), steps(range(9, 11), 2)])
        assert call.send(steps=[steps([0, 20, 21, 22, 23], 3)]) == ""  # the refused keys took no room
        assert call.send(steps=[steps(range(30, 40), 0, "other")]) == ""
        call.finish()
    assert rollbook.open(server.url).run("r1").steps().num_rows == 9


def test_ever_new_streams_with_ever_new_keys_are_flushed_a_few_at_a_time(server, store):
    with raw.Call(server.url) as call:
        assert call.send(streams=[raw.stream(f"s{number}") for number in range(9)]) == ""
        for number in range(9):
            assert call.send(steps=[steps(range(10 * number, 10 * number + 10), 0, f"s{number}")]) == ""
        call.finish()
    assert len(list(store.glob("raw/steps/**/*.parquet"))) == 3
    assert rollbook.open(store).run("r1").steps().num_rows == 27
