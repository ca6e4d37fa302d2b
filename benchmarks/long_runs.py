"""What a long run costs: a flush after 20,000 parts, a scan past superseded steps, one step, and the latest Q-table."""

import contextlib
import json
import time
from functools import partial

import numpy as np
from harness import alternate, ratio, scratch, seconds
from writers import recorded_batches

import rollbook
from rollbook._store.store import Store
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.ingest.journals import GUEST, Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import RecordCall

FLUSHES = 45  # pairs of them, which pass through several of a record's pages


def flushes(parts, quick):
    """The long writer's record has the entries of so many parts, and the folders have as many files."""
    batches = recorded_batches(FLUSHES + 1, 1_000)
    with scratch() as root, contextlib.ExitStack() as stack:
        (store := Store(root)).create()
        journals = Journals(store, store.journal, role=GUEST, flush_seconds=900, workers=0, observer=Observer())
        record = runs_pb2.WriterRecord(writer={"id": "long", "project": "bench", "run": "long"})
        (root / "bench/metrics/long").mkdir(parents=True)
        for number in range(parts):
            part = record.parts.add(
                table="metrics", path=f"metrics/long/long-0-{number:08}.parquet", rows=1, size_bytes=9
            )
            (root / "bench" / part.path).touch()
            if len(record.parts) == 64 or number == parts - 1:
                store.write_record(record, is_expected=True)

        def flush(call, batch):
            call.answer(batch)
            call.journal.close_segment()
            return seconds(lambda: call.journal.flush(lambda _: 0))

        def opened(name):
            call = stack.enter_context(contextlib.closing(RecordCall(journals, Observer())))
            hello = {"writer": {"id": name, "project": "bench", "run": name}}
            call.answer(service_pb2.RecordRequest(hello=hello).SerializeToString())
            return call

        long, own, names = opened("long"), iter(batches), (f"new{number}" for number in range(FLUSHES + 1))

        def early():
            """The second flush of a new writer, since the first also makes its folders."""
            flush(call := opened(next(names)), batches[0])
            return flush(call, batches[1])

        pairs = alternate(lambda: flush(long, next(own)), early, quick, FLUSHES)
        counted = json.loads((root / "bench/_writers/long/long.json").read_text())["pages"]["rows"]["metrics"]
        if int(counted) < parts - 64:
            raise SystemExit(f"the long writer's record has only {counted} parts")
    return ratio(f"a flush after {parts:,} parts, over a new writer's", pairs, at_most=1.5, stretch=1.1)


def extend(run, steps, lanes, share_of_ends):
    random, recorder = np.random.default_rng(0), run.vector_recorder(lanes)
    for _ in range(10):
        shape = (steps // lanes // 10, lanes)
        obs, ends = random.random((shape[0] + 1, lanes, 4), np.float32), random.random(shape) < share_of_ends
        recorder.extend(obs[:-1], random.integers(2, size=shape), np.ones(shape), ends, last_obs=obs[-1])
        run.flush()


def resumed(steps, quick):
    with scratch() as store:
        with rollbook.init("bench", id="r", url=store, strict=True) as run:
            extend(run, steps, 16, 1 / 200)
        time.sleep(0.01)
        with rollbook.init("bench", id="r", url=store, resume_step=steps - 5_000, strict=True) as run:
            extend(run, 8_000, 16, 1 / 200)

        def scan(columns, superseded):
            reader = rollbook.open(store).run("r").scan("steps", columns=columns, superseded=superseded)
            return sum(batch.num_rows for batch in reader)

        if not 5_000 <= scan(["t"], True) - scan(["t"], False) < 20_000:
            raise SystemExit("the wrong steps are hidden")
        for name, columns in (("all columns", None), ("one column", ["reward"])):
            hidden, plain = (partial(seconds, partial(scan, columns, flag)) for flag in (False, True))
            name = f"scanning {name} of a resumed run of {steps:,} steps, over the same with superseded=True"
            yield ratio(name, alternate(hidden, plain, quick, 7), at_most=2, stretch=1.1)


def one_of_many(steps, versions, quick):
    with scratch() as store:
        for id, size, count in (("long", steps, versions), ("short", steps // 10, versions // 10)):
            with rollbook.init("bench", id=id, url=store, strict=True) as run:
                extend(run, size, 1, 0)
                for version in range(count):
                    run.save_qtable(np.random.default_rng(version).random((steps // 100, 4)))
        reads = {
            f"the last step of an episode of {steps:,}": lambda run: run.rollout(0)[-1],
            f"the latest of {versions} Q-tables": lambda run: run.qtable().table,
        }
        for name, read in reads.items():
            long, short = (partial(seconds, partial(read, rollbook.open(store).run(id))) for id in ("long", "short"))
            yield ratio(f"{name}, over that of a tenth as many", alternate(long, short, quick, 7))


def measure(quick):
    yield flushes(200 if quick else 20_000, quick)
    yield from resumed(32_000 if quick else 10_000_000, quick)
    yield from one_of_many(*((2_000, 10) if quick else (2_000_000, 100)), quick)
