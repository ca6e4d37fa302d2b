"""Images travel as their changes from frame to frame. They must come back as exactly as any other value."""

import copy
import pickle

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.v1 import columns_pb2
from support import raw_client as raw
from support.exactness import assert_same, play
from support.taps import stored


def frames(count, shape=(72, 80, 3), dtype=np.uint8, seed=0):
    """Mostly a few pixels change; now and then none does, or all do."""
    rng = np.random.default_rng(seed)
    image, found = np.zeros(shape, dtype), []
    for _ in range(count):
        pixels = rng.choice([0, 5, 40, 4 * image.size], p=[0.1, 0.6, 0.28, 0.02])
        image.flat[rng.integers(image.size, size=pixels)] = rng.integers(100, size=pixels)
        found.append(image.copy())
    return found


def with_strangers(given):
    for at, stranger in enumerate([None, 3, b"ab", given[0][:7], given[0].astype(np.int8), given[1][::-1]]):
        given[10 + 9 * at] = stranger
    return given


CASES = {
    "a long episode": lambda: frames(300),
    "floats": lambda: [np.where(image == 7, np.nan, -image) for image in frames(40, (64, 64), np.float32)],
    "64-bit integers": lambda: [image - 2**62 for image in frames(20, (64, 64), np.int64)],
    "no whole number of words": lambda: frames(20, (129, 129)),
    "changes in the last words": lambda: [np.sort(image, None) for image in frames(20, (16_408,))],
    "not aligned": lambda: [np.frombuffer(b"-" + image.tobytes(), np.uint8, offset=1) for image in frames(20)],
    "small": lambda: frames(60, (84, 84)),
    "noise": lambda: list(np.random.default_rng(0).integers(256, size=(20, 128, 128), dtype=np.uint8)),
    "in a dict": lambda: [{"pixels": image, "speed": 1.5} for image in frames(30)],
    "not contiguous": lambda: [image.T for image in frames(30)],
    "among other values": lambda: with_strangers(frames(70)),
    "among many shapes": lambda: [image[: 72 - at // 3 * (at % 3 == 2)] for at, image in enumerate(frames(120))],
}


@pytest.mark.parametrize("case", CASES)
def test_images_come_back_as_given(store, case):
    given = CASES[case]()
    with rollbook.init(url=store, strict=True) as run:
        play(run, obs=given, flush_after={0, 5, 6, 200})
    assert_same(stored(store).rollout(0).values("obs"), given)


def test_frames_in_one_reused_buffer_are_plain_bytes_in_parquet_across_episodes_and_copies(url, store):
    given, screen = frames(91), np.zeros((72, 80, 3), np.uint8)
    with rollbook.init(url=url, strict=True) as run:
        recorder = run.recorder()
        for at, image in enumerate(given):
            screen[...] = image
            if at:
                recorder.step(0, screen, 1.0, at % 30 == 0)
            if at % 30 == 0:
                recorder.reset(screen)
            if at % 7 == 0:
                copy.deepcopy(recorder).step(0, 255 - screen, 0.0, False)
    steps, finals = (pq.read_table(next(store.glob(f"*/{table}/*/*"))) for table in ("steps", "finals"))
    assert steps["obs"].to_pylist() == [image.tobytes() for image in given[:-1]]
    assert finals["obs"].to_pylist() == [image.tobytes() for image in given[30::30]]


def test_short_episodes_that_each_begin_on_a_new_image_keep_their_last_ones(store):
    levels = np.random.default_rng(0).integers(256, size=(30, 128, 128), dtype=np.uint8)
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        for level in levels:
            recorder.reset(level)
            recorder.step(0, level, 1.0, True)
    for table in ("steps", "finals"):
        assert pq.read_table(next(store.glob(f"*/{table}/*/*")))["obs"].to_pylist() == [*map(bytes, levels)]


def test_a_pickled_recorder_goes_on_from_its_latest_frame(store):
    given = frames(20)
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.recorder()
        recorder.reset(given[0])
        for image in given[1:10]:
            recorder.step(0, image, 1.0, False)
        twin_run, twin = pickle.loads(pickle.dumps((run, recorder)))
        for image in given[10:]:
            twin.step(0, image, 1.0, False)
        assert twin_run.finish()
    assert_same([rollout.values("obs") for rollout in stored(store).rollouts()], [given[:9], given[9:19]])


def test_each_lanes_images_come_back_and_take_little_room_in_the_journal(store):
    given = np.stack([frames(41, seed=seed) for seed in (1, 2)], axis=1)
    with rollbook.init(url=store, strict=True) as run:
        recorder = run.vector_recorder(2)
        recorder.reset(given[0])
        for images in given[1:]:
            recorder.step(0, images, 1.0, False)
        assert run.flush()
        assert 0 < sum(path.stat().st_size for path in store.rglob("*.seg")) < given.nbytes / 4
    for lane, rollout in enumerate(stored(store).rollouts()):
        assert_same(rollout.arrays()["obs"], given[:-1, lane])


def as_changes(**other):
    """Three values of 4,096 bytes, from the protos alone: word 1 changes in the second, and word 511 in the third."""
    fields = {"kind": columns_pb2.KIND_ARRAY, "dtype": "uint8", "shape": [4096], "data": bytes(4096) + b"12345678" * 2}
    return columns_pb2.Column(**fields | {"changed": b"\x02" + bytes(126) + b"\x80"} | other)


@pytest.mark.parametrize(("side", "counts"), [(256, [500, 100, 100, 100, 100, 100, 100]), (128, [700, 1450])])
def test_many_streams_of_still_images_stay_within_what_a_batch_may_stand_for(url, store, side, counts):
    """Frames that hardly change are tiny on the wire, and a batch may stand for only 128 MiB of them."""
    screen = np.zeros((side, side, 4), np.uint8)
    with rollbook.init(url=url, strict=True) as run:
        for count in counts:
            recorder = run.recorder()
            recorder.reset(screen)
            for t in range(count):
                screen[0, 0, 0] = t % 251
                recorder.step(0, screen, 1.0, t == count - 1)
    found = stored(store)
    assert found.dropped == {}
    assert len(found.steps(columns=["t"])) == sum(counts)


def test_bits_that_only_fill_the_last_byte_of_the_changes_mean_nothing(server, store):
    """Two later values of 513 words take 1,026 bits. The last of those is set, and so are the six after it."""
    steps = raw.steps()
    steps.obs.CopyFrom(as_changes(shape=[4104], data=bytes(4104) + b"12345678", changed=bytes(128) + b"\xfe"))
    with raw.Call(server.url) as call:
        assert not call.send(streams=[raw.stream()], steps=[steps])
        call.finish()
    found = pq.read_table(next(store.glob("*/steps/*/*")))["obs"].to_pylist()
    assert found == [bytes(4104), bytes(4104), bytes(4096) + b"12345678"]


def test_another_clients_changes_are_unpacked_or_refused_with_the_cause(server, store):
    wrong = [
        ("obs", as_changes(changed=bytes(127)), "obs.changed has the wrong length"),
        ("obs", as_changes(data=bytes(4096)), "needs 4,112 bytes of data"),
        ("obs", as_changes(shape=[4100]), "a multiple of 8"),
        ("obs", as_changes(shape=[2**26]), "obs.changed has the wrong length"),
        ("obs", as_changes(dtype="bool"), "only for observations that are numbers"),
        ("obs", as_changes(present=b"\0"), "obs.changed has the wrong length"),
        ("obs", as_changes(changed=bytes(2**21 + 1)), "the limit is 128 MiB"),
        ("action", as_changes(), "only for observations"),
    ]
    with raw.Call(server.url) as call:
        for name, column, cause in [*wrong, ("obs", as_changes(), "")]:
            steps = raw.steps()
            getattr(steps, name).CopyFrom(column)
            refusal = call.send(streams=[raw.stream()], steps=[steps])
            assert cause in refusal if cause else not refusal
        call.finish()
    second = bytes(8) + b"12345678" + bytes(4080)
    found = pq.read_table(next(store.glob("*/steps/*/*")))["obs"].to_pylist()
    assert found == [bytes(4096), second, second[:-8] + b"12345678"]
