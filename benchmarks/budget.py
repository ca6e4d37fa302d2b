"""The server's peak over its `--memory`, while large writers send at once, readers stall, and flushes fail slowly."""

import contextlib
import multiprocessing
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from harness import check_rows, peak_mib, result, scratch

import rollbook
from rollbook._transport.address import parse_address
from rollbook._transport.channel import RECORD, open_channel
from rollbook._transport.connect import connect
from rollbook.v1 import columns_pb2, service_pb2, service_pb2_grpc

MIB = 1 << 20
STEP_BYTES = 1 << 16


def serve(store, memory, is_failing, pipe):
    """`rollbook serve`, on a disk where a part takes half a second and then fails, while `is_failing` is set."""
    from rollbook_service.cli.heap import keep_arrow_on_the_heap

    keep_arrow_on_the_heap()
    from rollbook._log.disk import Disk
    from rollbook_service.cli import serve

    rename = Disk.rename

    def slowly(disk, source, target):
        if target.suffix == ".parquet" and is_failing.is_set():
            time.sleep(0.5)
            raise OSError("the disk is failing")
        rename(disk, source, target)

    Disk.rename, serve.print_line = slowly, pipe.send
    serve.logging.disable()
    serve.command.main(["--store", str(store), "--port", "0", "--http-port", "0", "--memory", f"{memory}MiB"])


def batches(size):
    """One with so many bytes of observations that do not compress, and one that ends the writer."""

    def numbers(array):
        return columns_pb2.Column(
            kind="KIND_ARRAY", dtype=array.dtype.name, shape=array.shape[1:], data=array.tobytes()
        )

    rows, zero = size // STEP_BYTES, np.zeros(1, np.int64)
    spans = {"count": 1, "rows": numbers(zero + rows), **dict.fromkeys(("episode", "t"), numbers(zero))}
    spans |= dict.fromkeys(("lane", "life"), numbers(zero.astype(np.int32)))
    steps = {"stream": "s", "phase": "train", "rows": rows, "spans": spans}
    steps |= dict.fromkeys(("terminated", "truncated"), numbers(np.zeros(rows, bool)))
    steps["obs"] = numbers(np.random.default_rng(0).integers(0, 256, (rows, STEP_BYTES), np.uint8))
    first = {"number": 1, "streams": [{"id": "s", "phase": "train", "lanes": 1}], "steps": [steps]}
    last = {"number": 2, "status": {"end": "END_FINISHED"}}
    return [service_pb2.RecordRequest(batch=batch).SerializeToString() for batch in (first, last)]


def write(url, name, payloads, announces, together, acknowledged):
    requests, address = queue.SimpleQueue(), parse_address(url)
    hello = {"writer": {"id": name, "project": "bench", "run": name}}
    requests.put(service_pb2.RecordRequest(hello=hello).SerializeToString())
    with contextlib.closing(connect(address) if announces else open_channel(address)) as link:
        record = link.record if announces else link.stream_stream(RECORD, None, service_pb2.RecordResponse.FromString)
        responses = record(iter(requests.get, None))
        next(responses)
        together.wait()
        for payload in payloads:
            requests.put(payload)
            if refusal := next(responses).ack.refusal:
                raise SystemExit(refusal)
        acknowledged.release()
        next(responses)
        requests.put(None)


def stall(url, stack):
    """Begin a scan, and take no more of it."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    channel = stack.enter_context(grpc.insecure_channel(url.removeprefix("grpc://"), options))
    request = service_pb2.ScanRequest(runs=[{"project": "bench", "id": "read"}], table="steps")
    next(call := service_pb2_grpc.RollbookServiceStub(channel).Scan(request))
    next(call)
    return call


def peak(memory, announces, writers, readers, size):
    context, payloads = multiprocessing.get_context("spawn"), batches(size)
    is_failing, (ours, theirs) = context.Event(), context.Pipe()
    with scratch() as store, contextlib.ExitStack() as stack:
        with rollbook.init("bench", id="read", url=store) as run:
            obs, zeros = (
                np.random.default_rng(0).random((size // 512 + 1, 1, 512), np.float32),
                np.zeros((size // 512, 1)),
            )
            run.vector_recorder(1).extend(obs[:-1], zeros, zeros, zeros > 0, last_obs=obs[-1])
        (process := context.Process(target=serve, args=(store, memory, is_failing, theirs))).start()
        threads = stack.enter_context(ThreadPoolExecutor(writers + readers))
        stack.callback(process.join)
        stack.callback(process.kill)
        url = "grpc://" + ours.recv().partition("grpc://")[2].partition(",")[0]
        is_failing.set()
        began, together, acknowledged = time.monotonic(), threading.Barrier(writers), threading.Semaphore(0)
        stalled = [threads.submit(stall, url, stack) for _ in range(readers)]
        names = [f"w{number}" for number in range(writers)]
        writing = [threads.submit(write, url, name, payloads, announces, together, acknowledged) for name in names]
        if not all(acknowledged.acquire(timeout=120) for _ in names):
            raise SystemExit("a writer got no acknowledgement")
        taken, _ = time.monotonic() - began, [call.result() for call in stalled]
        time.sleep(writers / 20)
        is_failing.clear()
        for name, one in zip(names, writing, strict=True):
            one.result()
            check_rows(store, name, size // STEP_BYTES)
        most = peak_mib(process.pid)
    kind = "writers" if announces else "writers that do not announce their batches"
    name = f"{writers} {kind}, {size // MIB} MiB each, {readers} stalled readers: the peak over --memory {memory}MiB"
    note = f"{most:.0f} MiB; all were acknowledged after {taken:.0f} s"
    return result(name, most / memory, "times", note=note, at_most=1.25, stretch=1.1)


def measure(quick):
    if quick:
        return [peak(256, True, 2, 2, MIB)]
    return (
        peak(memory, announces, 60, 30, 30 * MIB) for memory, announces in ((1024, True), (512, True), (1024, False))
    )
