"""Between batches, a writer's call leaves the GIL to the loop, and still hears of what befalls it."""

import re
import sys
import threading
import time
from pathlib import Path

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.taps import stored


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_thread_that_reads_responses_does_not_poll(server):
    def wake_ups():
        status = Path(f"/proc/self/task/{reader.native_id}/status").read_text()
        return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[1])

    others = set(threading.enumerate())
    with rollbook.init(url=server.url) as run:
        (reader,) = (thread for thread in set(threading.enumerate()) - others if thread.name == "rollbook-send")
        run.log({"loss": 1.0})
        assert run.flush()
        time.sleep(0.1)
        before = wake_ups()
        time.sleep(0.8)  # in which gRPC would wake it eight times
        assert wake_ups() - before < 4


def test_a_call_that_breaks_while_it_is_idle_is_made_again(store):
    with serving_in_thread(Settings(store, port=0, http_port=0)) as first:
        url = first.url
        run = rollbook.init(url=url)
        run.log({"loss": 1.0}, step=1)
        assert run.flush()
    with serving_in_thread(Settings(store, port=int(url.rpartition(":")[2]), http_port=0)), run:
        run.log({"loss": 0.5}, step=2)
        assert run.flush()
    assert stored(store).metrics()["value"].to_pylist() == [1.0, 0.5]
