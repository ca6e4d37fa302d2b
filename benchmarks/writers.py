"""Hundreds of writers on one server, a batch a second each: what is stored, and the server's memory and CPU.

So many trainers would leave the server no core. One process therefore replays batches that the SDK made, over a
connection and into a run for each writer.
"""

import asyncio
import contextlib
import os
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import grpc
import numpy as np
from harness import check_rows, cpu_of, duration, peak_mib, ratio, result, scratch, server

import rollbook
from rollbook._log.frames import FrameKind, SegmentReader
from rollbook._transport.channel import ANNOUNCES, announcement
from rollbook.v1 import runs_pb2, service_pb2

LANES = 8
BATCH_STEPS = 1_000
# Two more writers send batches of over 1.5 MiB, so that the peak includes the flush of two full segments.
HEAVY_WRITERS = 2
HEAVY_BATCH_STEPS = 48_000
EPISODE_STEPS = 200


def recorded_batches(count, steps):
    """What a trainer with 4 float32 observations and a logged loss sends in `count` flushes, and then at its end."""
    random, shape = np.random.default_rng(0), (steps // LANES, LANES)
    with scratch() as spool, mock.patch.dict(os.environ, ROLLBOOK_SPOOL=str(spool)):
        with rollbook.init("bench", mode="offline", strict=True) as run:
            recorder, obs = run.vector_recorder(LANES), random.random((count * shape[0] + 1, LANES, 4), np.float32)
            for first in range(0, len(obs) - 1, shape[0]):
                block, ends = obs[first : first + shape[0] + 1], random.random(shape) < 1 / EPISODE_STEPS
                recorder.extend(block[:-1], random.integers(2, size=shape), np.ones(shape), ends, last_obs=block[-1])
                run.log({"loss": random.random()})
                run.flush()
        batches = []
        for path in sorted(spool.glob("*/*.seg")):
            with SegmentReader(path) as segment:
                batches += [segment.payload(frame) for frame in segment.frames() if frame.kind == FrameKind.BATCH]
    return batches


async def write(target, name, batches, connected, start, ends):
    """Send a batch each second from `start` on, whatever the server does. Returns how late each was acknowledged."""
    writer = runs_pb2.Writer(id=name, project="bench", run=name, started_at_micros=time.time_ns() // 1000)
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_retries", 0)]
    async with grpc.aio.insecure_channel(target, options) as channel:
        record = channel.stream_stream(
            "/rollbook.v1.RollbookService/Record", None, service_pb2.RecordResponse.FromString
        )
        call = record(metadata=[ANNOUNCES], wait_for_ready=True, timeout=len(batches) + 300)
        await call.write(service_pb2.RecordRequest(hello=service_pb2.Hello(writer=writer)).SerializeToString())
        await call.read()
        connected.set_result(None)
        began = await start

        async def send():
            for number, batch in enumerate(batches):
                await asyncio.sleep(began + number - time.monotonic())
                for message in filter(None, (announcement(batch), batch)):
                    await call.write(message)

        sender, delays = asyncio.create_task(send()), []
        for number in range(len(batches)):
            if (ack := (await call.read()).ack).refusal or ack.number != number + 1:
                raise RuntimeError(f"batch {number + 1} of {name} was answered with: {ack}")
            delays.append(time.monotonic() - began - number)
        await sender
        if ends and not (await call.read()).HasField("flushed"):
            raise RuntimeError(f"{name} was not told that it is flushed")
    return delays


async def crowd(remote, plans, seconds, ends=True):
    """All connect at once. When all are welcome they begin, spread over a second, and they all end together.

    Returns the delays of each, and the server's CPU seconds at the start, after `seconds`, and at the end.
    """
    target, cpu = remote.url.removeprefix("grpc://"), []
    connected, starts = ([asyncio.Future() for _ in plans] for _ in range(2))

    async def conduct():
        await asyncio.gather(*connected)
        cpu.append(cpu_of(remote.pid))
        for number, start in enumerate(starts):
            start.set_result(time.monotonic() + number / len(starts))
        await asyncio.sleep(seconds)
        cpu.append(cpu_of(remote.pid))

    writers = (
        write(target, *plan, *signals, ends) for plan, *signals in zip(plans.items(), connected, starts, strict=True)
    )
    _, *delays = await asyncio.gather(conduct(), *writers)
    return delays, [*cpu, cpu_of(remote.pid)]


def load(writers, seconds, light, heavy):
    plans = {f"w{number}": light for number in range(writers)}
    plans |= {f"h{number}": heavy for number in range(HEAVY_WRITERS)}
    with scratch() as store, server(store) as remote:
        idle, began = peak_mib(remote.pid), time.monotonic()
        delays, cpu = asyncio.run(crowd(remote, plans, seconds))
        peak, taken = peak_mib(remote.pid), time.monotonic() - began
        for name, batches in plans.items():
            check_rows(store, name, seconds * (BATCH_STEPS if batches is light else HEAVY_BATCH_STEPS))

    name = f"{writers:,} writers, a batch a second each"
    note = f"{idle:.0f} MiB when idle; all {writers * seconds * BATCH_STEPS:,} steps were Parquet after {taken:.0f} s"
    bound = {"at_most": 512} if writers <= 500 else {"stretch": 512}
    yield result(f"{name}: the server's peak", peak, "MiB", note=note, **bound)

    delays = np.array([own[:seconds] for own in delays])  # the rest end a run, while every writer is being flushed
    due = np.arange(seconds) + np.arange(len(plans))[:, None] / len(plans)
    answered = max(1, np.count_nonzero(due + delays <= seconds))
    note = (
        f"{answered / seconds:,.0f} batches a second; {1e3 * (cpu[2] - cpu[0]) / delays.size:.1f} ms with the flushes"
    )
    yield result(f"{name}: the server's CPU for a batch", 1e3 * (cpu[1] - cpu[0]) / answered, "ms", note=note)
    median, slow = np.percentile(delays, [50, 99])
    note, bound = f"99th percentile {duration(slow)}", {"at_most" if writers <= 1_000 else "stretch": 1_000}
    yield result(f"{name}: wait for an acknowledgement", 1e3 * median, "ms", note=note, **bound)


def cpu_for_a_batch(start_server, writers, batches):
    """The seconds of CPU, once each writer has sent its first batch, which also makes its files."""
    seconds = len(batches)
    with scratch() as folder, start_server(folder) as remote:
        plans = {f"w{number}": batches for number in range(writers)}
        _, cpu = asyncio.run(crowd(remote, plans, 1, ends=False))
        remote.kill()
    return max(cpu[2] - cpu[1], 1e-9) / (writers * (seconds - 1))


@contextlib.contextmanager
def bare_server(folder):
    command = [sys.executable, Path(__file__).with_name("bare_server.py"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


def measure(quick):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if most == resource.RLIM_INFINITY else min(most, 4096), most))
    seconds = 1 if quick else 12
    light, heavy = (recorded_batches(seconds, steps) for steps in (BATCH_STEPS, HEAVY_BATCH_STEPS))
    writers, some = (20, recorded_batches(2, BATCH_STEPS)[:2]) if quick else (400, light[:5])
    ours, bare = (partial(cpu_for_a_batch, start, writers, some) for start in (server, bare_server))
    pairs = [(ours(), bare()) for _ in range(1 if quick else 5)]
    yield ratio(
        f"{writers} writers: the server's CPU for a batch, over a bare server's", pairs, at_most=1.5, stretch=1.2
    )
    for writers in (20,) if quick else (500, 1_000):
        yield from load(writers, seconds, light, heavy)
