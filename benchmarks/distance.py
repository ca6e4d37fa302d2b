"""The rate at which one writer's backlog is stored over a round trip of 150 ms, as a share of what could be had.

That is the lower of two rates: gRPC's own at that distance, with default options and a server that throws the bytes
away, and Rollbook's at no distance. The distance is a proxy on loopback that holds everything back for 75 ms each way.
"""

import asyncio
import contextlib
import multiprocessing
import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from harness import alternate, check_rows, figure, peak_mib, ratio, scratch, server
from writers import recorded_batches

from rollbook._transport.address import parse_address
from rollbook._transport.connect import connect
from rollbook.v1 import runs_pb2, service_pb2

ROUND_TRIP_SECONDS = 0.15
PAIRS = 3


async def delay(reader, writer):
    waiting = asyncio.Queue()

    async def deliver():
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (item := await waiting.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
                await writer.drain()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            waiting.put_nowait((time.monotonic() + ROUND_TRIP_SECONDS / 2, data))
    waiting.put_nowait((0, b""))
    await delivering


def proxy(port, pipe):
    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(delay(reader, far_writer), delay(far_reader, writer))

    async def serve():
        listener = await asyncio.start_server(join, "127.0.0.1", 0, limit=1 << 20)
        pipe.send(listener.sockets[0].getsockname()[1])
        await listener.serve_forever()

    asyncio.run(serve())


def sink(pipe):
    handler = grpc.stream_stream_rpc_method_handler(lambda requests, _: (b"" for _ in requests))
    plain = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("plain", {"Sink": handler})])
    port = plain.add_insecure_port("127.0.0.1:0")
    plain.start()
    pipe.send(port)
    plain.wait_for_termination()


@contextlib.contextmanager
def port_of(function, *arguments):
    """Runs `function` in a process, and gives the port that it listens on."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(*arguments, theirs))
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def seconds_until_answered(call, hello, batches):
    """From the answer to `hello` until that to the last batch. It returns only when the call has ended."""
    welcomed, times = threading.Event(), []

    def requests():
        yield hello
        welcomed.wait()
        yield from batches

    for _ in call(requests()):
        times.append(time.perf_counter())
        welcomed.set()
    return times[len(batches)] - times[0]


def compare(steps, count, quick):
    batches = recorded_batches(count, steps)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(scratch())
        remote = stack.enter_context(server(store))
        near = int(remote.url.rpartition(":")[2])
        far = stack.enter_context(port_of(proxy, near))
        theirs = stack.enter_context(port_of(proxy, stack.enter_context(port_of(sink))))

        def plain():
            with grpc.insecure_channel(f"127.0.0.1:{theirs}", [("grpc.enable_http_proxy", 0)]) as channel:
                return seconds_until_answered(channel.stream_stream("/plain/Sink"), b"", batches)

        def recorded(port):
            name = os.urandom(8).hex()
            writer = runs_pb2.Writer(id=name, project="bench", run=name, started_at_micros=time.time_ns() // 1000)
            hello = service_pb2.RecordRequest(hello={"writer": writer}).SerializeToString()
            with contextlib.closing(connect(parse_address(f"127.0.0.1:{port}"))) as transport:
                taken = seconds_until_answered(transport.record, hello, batches)
            check_rows(store, name, steps * count)
            return taken

        rounds = alternate(lambda: (plain(), recorded(near)), lambda: recorded(far), quick, PAIRS)
        size, peak = sum(map(len, batches)), peak_mib(remote.pid)
    name = f"{size / 1e6:,.0f} MB in batches of {size / count / 1e3:,.0f} kB at 150 ms, share of the attainable rate"
    columns = zip(*((*bounds, taken) for bounds, taken in rounds), strict=True)
    rates = [figure(size / 1e6 / statistics.median(column)) for column in columns]
    note = "MB/s: gRPC alone {}, Rollbook near {} and far {}".format(*rates) + f"; the server peaks at {peak:.0f} MiB"
    return ratio(name, [(max(bounds), taken) for bounds, taken in rounds], at_least=0.6, stretch=0.9, note=note)


def measure(quick):
    for steps, count in [(1_000, 4)] if quick else [(28_000, 200), (1_000, 1_000)]:
        yield compare(steps, count, quick)
