"""Runs whose rows count upwards, so that a lost or doubled one shows; and the files as they are without Rollbook."""

import struct
import zlib
from typing import NamedTuple

import pyarrow.parquet as pq


def record_steps(recorder, first, stop):
    """One episode, whose actions are the numbers from `first` to before `stop`."""
    recorder.reset(first)
    for number in range(first, stop):
        recorder.step(number, number + 1, 1.0, number == stop - 1)


def globbed(store, table="steps", column="action"):
    """A column of every file that matches `*.parquet`, sorted."""
    paths = store.glob(f"**/{table}/**/*.parquet")
    return sorted(value for path in paths for value in pq.ParquetFile(path).read([column])[column].to_pylist())


def read(run, table="steps", column="action"):
    """The same by Rollbook's reader."""
    return sorted(getattr(run, table)(columns=[column])[column].to_pylist())


class Frame(NamedTuple):
    start: int
    end: int
    kind: int
    number: int
    payload: bytes


def frames_of(segment):
    """A sound segment's frames, read as docs/storage.md describes them."""
    frames, start = [], 0
    while start < len(segment):
        magic, version, kind, length, number, _, payload_crc, crc = struct.unpack_from("<2sBBIQqII", segment, start)
        payload = segment[start + 32 : start + 32 + length]
        assert (magic, version) == (b"RB", 2)
        assert (payload_crc, crc) == (zlib.crc32(payload), zlib.crc32(segment[start : start + 28]))
        frames.append(Frame(start, start + 32 + length, kind, number, payload))
        start = frames[-1].end
    return frames


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << offset % 8
    path.write_bytes(data)
