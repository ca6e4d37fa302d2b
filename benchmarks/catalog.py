"""What a small read costs among 10,000 runs, over what it costs among 1,000; and a list of all, over reading them.

Twenty runs are recorded. The others are copies of one's record under other names, which is all that a list reads.
"""

import contextlib
import json
import os
import shutil
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from harness import Unavailable, alternate, ratio, result, scratch, seconds, server

import rollbook
from rollbook._reading.folder import FolderSource
from rollbook._store.store import RunFolder, Store
from rollbook_service.dashboard.answers import QUERIES
from rollbook_service.dashboard.queries import curves
from rollbook_service.dashboard.queries.arguments import Arguments

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.minio import Minio
from support.s3_proxy import S3Proxy

RECORDED = 20
CURVE = {"runs": [["bench", f"real{number}"] for number in range(RECORDED)], "metric": "score"}
SETTLING_SECONDS = 2.1  # the catalog does not rely on a file's time before that
TARGET = {"at_most": 1.5, "stretch": 1.1}


def record(store):
    random = np.random.default_rng(0)
    for number in range(RECORDED):
        config = {"seed": number, **{f"setting{key}": key / 7 for key in range(20)}}
        with rollbook.init(
            "bench", id=f"real{number}", name=f"name{number}", group="g", config=config, url=store
        ) as run:
            obs, ends = random.random((501, 4, 4), np.float32), random.random((500, 4)) < 0.05
            run.vector_recorder(4).extend(obs[:-1], ends * 1, np.ones((500, 4)), ends, last_obs=obs[-1])


def grown(recorded, store, size):
    shutil.copytree(recorded, store)
    (path,) = store.glob("bench/_writers/real0/*.json")
    stored = json.loads(path.read_text())
    for number in range(size - RECORDED):
        stored["writer"] |= {"run": f"copy{number}", "name": f"copy {number}", "started_at_micros": 10**15 + number}
        (folder := store / f"bench/_writers/copy{number}").mkdir()
        (folder / path.name).write_text(json.dumps(stored, indent=1))
    return store


def reads(url, ask):
    return {
        "a run by name": lambda: rollbook.open(url).run("name7"),
        "SQL on one run": lambda: rollbook.open(url).sql("select avg(length) from episodes where run = 'real7'"),
        "a dashboard curve of 20 runs": lambda: ask("curve", CURVE),
        "the list's first page": lambda: (ask("runs", {"limit": 1}), ask("table", {})),
    }


def in_this_process(store, query, arguments):
    with mock.patch.object(curves, "_CHARTS", curves.Charts()):  # which would remember the sums
        return QUERIES[query](rollbook.open(store), Arguments(arguments))


def over_http(http_url, query, arguments):
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{http_url}/api/{query}", json.dumps(arguments).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return response.read()


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def in_folders(stores, sizes, quick):
    cold = [seconds(rollbook.open(store).runs) for store in stores]
    large, small = (reads(store, partial(in_this_process, store)) for store in stores)
    for name in large:
        pairs = alternate(partial(cpu_seconds, large[name]), partial(cpu_seconds, small[name]), quick)
        yield ratio(f"{name}: CPU among {sizes}", pairs, **TARGET)

    def from_records():
        store = Store(stores[0])
        source, keys = FolderSource(store), store.record_keys(None, None)
        return [source.summary(RunFolder(*key.split("/")[::2]), [key], has_tombstone=False) for key in keys]

    pairs = alternate(lambda: seconds(rollbook.open(stores[0]).runs), lambda: seconds(from_records), quick, 3)
    note = f"building the catalog took {cold[0]:.1f} s"
    yield ratio(
        "listing all with a warm catalog, over reading their records", pairs, at_most=0.1, stretch=0.02, note=note
    )


def requests_in_bucket(minio, store, folder):
    """For each read. The server's own regular looks at its tokens and replicas are left out."""
    bucket, files = minio.bucket(), minio.filesystem()

    def upload(path):
        with files.open_output_stream(f"{bucket[5:]}/{path.relative_to(store)}", compression=None) as stream:
            stream.write(path.read_bytes())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(upload, filter(Path.is_file, store.rglob("*"))))
    time.sleep(SETTLING_SECONDS)
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(S3Proxy(minio))
        stack.enter_context(mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.endpoint))
        remote, counts = stack.enter_context(server(bucket, "--journal", folder)), {}
        rollbook.open(remote.url).runs()
        for name, read in reads(remote.url, partial(over_http, remote.http_url)).items():
            proxy.requests.clear()
            read()
            counts[name] = sum("bench/" in request for request in proxy.requests)
    return counts


def measure(quick):
    counts = (40, 30) if quick else (10_000, 1_000)
    sizes = "{:,} runs over {:,}".format(*counts)
    with scratch() as folder:
        record(folder / "recorded")
        stores = [grown(folder / "recorded", folder / str(size), size) for size in counts]
        time.sleep(0 if quick else SETTLING_SECONDS)
        yield from in_folders(stores, sizes, quick)
        if shutil.which("minio") is None:
            raise Unavailable("the requests to a bucket are counted on MinIO; see docs/contributing.md")
        with Minio(folder / "minio") as minio, mock.patch.dict(os.environ, minio.env):
            large, small = (requests_in_bucket(minio, store, folder / f"journal{store.name}") for store in stores)
    for name in large:
        note = f"{large[name]} over {small[name]}"
        yield result(f"{name}: S3 requests among {sizes}", large[name] / small[name], "times", note=note, **TARGET)
