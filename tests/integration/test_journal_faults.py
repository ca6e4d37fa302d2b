"""Whatever befalls the journal's disk, each acknowledged row is stored once, or its loss is reported."""

import json
import shutil
import time
import warnings

import pytest

import rollbook
from rollbook._store.store import Store
from rollbook._transport.interface import CallFailed
from rollbook.v1 import runs_pb2, service_pb2
from rollbook_service.ingest.journals import SERVER, Journals
from rollbook_service.ingest.observer import Observer
from rollbook_service.ingest.record_call import RecordCall
from support.counting import flip, frames_of, globbed, read, record_steps
from support.disks import FillingDisk, MortalDisk, WatchedDisk, files_of, restore

WRITER = runs_pb2.Writer(id="w", project="p", run="r")


def sealed_batches(spool, with_steps):
    """Three batches, which hold the metric values 0, 1 and 2, and a fourth that ends the writer."""
    with rollbook.init(mode="offline") as run:
        recorder = run.recorder() if with_steps else None
        for number in range(3):
            if recorder:
                record_steps(recorder, number, number + 1)
            run.log({"n": number})
            run.flush()
    (segment,) = spool.glob("*/*.seg")
    merged = [service_pb2.RecordRequest()]
    for frame in frames_of(segment.read_bytes())[1:]:  # on a slow machine, the timer seals further batches
        merged[-1].MergeFromString(frame.payload)
        merged[-1].batch.number = len(merged)
        if merged[-1].batch.metrics:
            merged.append(service_pb2.RecordRequest())
    assert len(merged) == 4
    for request in merged:  # all tables are flushed alike, and each one more multiplies the cases
        for table in ("finals", "episodes", "clock"):
            request.batch.ClearField(table)
    return [request.SerializeToString() for request in merged]


class Service:
    """A server's ingest with no socket, on a clock that runs only while a test waits; and a writer that resends."""

    def __init__(self, root, disk=None, journal=None, workers=1):
        self.acknowledged = self._now = 0
        store = Store(root, disk or WatchedDisk())
        self.journals = Journals(
            store,
            journal or store.journal,
            role=SERVER,
            flush_seconds=900,
            workers=workers,
            observer=Observer(),
            monotonic=lambda: self._now,
        )

    def send(self, batches, attempts=1):
        call = RecordCall(self.journals, Observer())
        hello = service_pb2.RecordRequest(hello=service_pb2.Hello(writer=WRITER, acknowledged=self.acknowledged))
        try:
            self.acknowledged = call.answer(hello.SerializeToString()).welcome.next - 1
            for batch in batches[self.acknowledged :]:
                ack = call.answer(batch).ack
                assert not ack.refusal
                self.acknowledged = ack.number
            return
        except CallFailed:
            if attempts == 1:
                raise
        finally:
            call.close()
        self.send(batches, attempts - 1)

    def wait(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self._now += 1000
            self.journals.wake()
            time.sleep(0.001)

    def flush(self):
        self.wait(lambda: not self.journals.size_bytes)

    def take_run(self, batches, attempts=1):
        """A whole run, in two segments."""
        for some in (batches[:2], batches):
            self.send(some, attempts)
            self.flush()
        assert self.journals.close()


def restart(root, resend=(), acknowledged=0):
    service = Service(root)
    service.acknowledged = acknowledged
    service.journals.recover()
    if resend:
        service.send(resend)
    assert service.journals.close()


def new_store(root):
    Store(root, WatchedDisk()).create()
    return root


def unflushed(root, batches):
    """The files that a server leaves if it is killed after `batches`, and its segment among them."""
    Service(new_store(root), workers=0).send(batches)
    files = files_of(root)
    return files, next(name for name in files if name.suffix == ".seg")


def values(root):
    return read(rollbook.open(root).run("r"), "metrics", "value")


def assert_whole(root):
    run = rollbook.open(root).run("r")
    assert globbed(root, "metrics", "value") == globbed(root) == read(run) == [0, 1, 2]
    assert (run.state, run.dropped) == ("finished", {})


def test_a_journal_cut_at_any_byte_keeps_every_whole_batch_once(tmp_path, spool):
    batches = sealed_batches(spool, with_steps=False)
    files, name = unflushed(tmp_path / "whole", batches[:2])
    frames = frames_of(files[name])
    for size in range(len(files[name]) + 1):
        root = restore(files | {name: files[name][:size]}, tmp_path / "cut")
        whole = [frame.number - 1 for frame in frames[1:] if frame.end <= size]
        assert values(root) == whole
        restart(root)
        assert globbed(root, "metrics", "value") == whole
        if size % 16 == 0:
            restart(root, batches)
            assert globbed(root, "metrics", "value") == values(root) == [0, 1, 2]
        shutil.rmtree(root)


def test_acknowledged_batches_that_were_cut_off_are_counted_when_their_writer_returns(tmp_path, spool):
    batches = sealed_batches(spool, with_steps=False)
    files, name = unflushed(tmp_path / "whole", batches[:2])
    root = restore(files | {name: files[name][:-1]}, tmp_path / "cut")
    restart(root, batches, acknowledged=2)
    assert values(root) == [0, 2]
    assert rollbook.open(root).run("r").dropped == {"batches missing": 1}


def test_a_flipped_bit_costs_one_batch_and_is_reported_with_file_and_offset(tmp_path, spool, caplog):
    files, name = unflushed(tmp_path / "whole", sealed_batches(spool, with_steps=False)[:3])
    for frame in frames_of(files[name]):
        kept = [value for value in range(3) if value != frame.number - 1]
        for offset in (*range(frame.start, frame.start + 32, 3), frame.start + 32, frame.end - 1):
            root = restore(files, tmp_path / str(offset))
            flip(root / name, offset)
            report = f"{root / name} is damaged at offset {frame.start}"
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert values(root) == kept
            restart(root)
            assert globbed(root, "metrics", "value") == kept
            if frame.number:
                assert any(report in str(warning.message) for warning in caught)
                assert report in caplog.text
                assert report in json.loads((root / "p/_writers/r/w.json").read_text())["losses"][0]["detail"]
                assert rollbook.open(root).run("r").dropped == {"batches damaged": 1}
                assert (root / f"{name}.damaged").exists()


def test_a_damaged_last_batch_that_its_writer_sends_again_is_no_loss(tmp_path, spool):
    batches = sealed_batches(spool, with_steps=True)
    files, name = unflushed(tmp_path / "whole", batches[:2])
    root = restore(files | {name: files[name][:-20] + bytes(20)}, tmp_path / "cut")
    restart(root)
    restart(root, batches, acknowledged=1)
    assert_whole(root)


@pytest.mark.parametrize("in_a_row", [1, 2])
def test_each_file_operation_may_fail_and_power_may_go_afterwards(tmp_path, spool, in_a_row):
    batches = sealed_batches(spool, with_steps=True)
    sound = MortalDisk(tmp_path / "sound")
    Service(tmp_path / "sound", sound).take_run(batches)
    assert set(sound.operations) == {"create", "write", "sync", "rename", "remove", "mkdir"}
    for number in range(len(sound.operations)):
        root = tmp_path / str(number)
        disk = MortalDisk(root, range(number, number + in_a_row))
        Service(root, disk).take_run(batches, attempts=3)
        assert globbed(root, "metrics", "value") == [0, 1, 2]
        after_cut = new_store(restore(disk.remains(names=False, contents=False), tmp_path / f"{number}-cut"))
        restart(after_cut)
        assert_whole(after_cut)


@pytest.mark.parametrize(
    "kept",
    [{"names": True, "contents": True}, {"names": True, "contents": False}, {"names": False, "contents": False}],
    ids=["kill -9", "power cut that keeps names", "power cut"],
)
def test_a_crash_before_any_file_operation_loses_nothing_acknowledged(tmp_path, spool, kept):
    batches, crashes = sealed_batches(spool, with_steps=True), []

    def note_crash():
        if (crash := (disk.remains(**kept), service.acknowledged)) not in crashes:
            crashes.append(crash)

    disk = MortalDisk(tmp_path / "live", on_operation=note_crash)
    service = Service(tmp_path / "live", disk)
    service.take_run(batches)
    assert {acknowledged for _, acknowledged in crashes} >= {0, 1, 2, 3}
    for number, (files, acknowledged) in enumerate(crashes):
        root = new_store(restore(files, tmp_path / str(number)))
        seen = globbed(root)
        assert seen == list(range(len(seen)))
        if acknowledged:
            assert values(root) in ([0, 1, 2][:acknowledged], [0, 1, 2][: acknowledged + 1])
        restart(root, batches, acknowledged)
        assert_whole(root)


@pytest.mark.parametrize("change", ["grew", "shrank"])
def test_parts_of_an_unfinished_flush_are_not_doubled_when_their_segment_has_changed(tmp_path, spool, change):
    batches = sealed_batches(spool, with_steps=True)
    files, name = unflushed(tmp_path / "whole", batches[:3])
    short = files | {name: files[name][: frames_of(files[name])[-1].start + 40]}
    before, after = (short, files) if change == "grew" else (files, short)
    root = restore(before, tmp_path / "store")
    restart(root)
    restore(after, root)  # the parts stay; the record and the segment are as if the flush had not ended
    restart(root, batches)
    assert_whole(root)


def test_a_journal_that_a_full_disk_kept_from_recovery_is_recovered_once_there_is_room(tmp_path, spool, caplog):
    files, name = unflushed(tmp_path / "whole", sealed_batches(spool, with_steps=True))
    root = new_store(restore({name: files[name]}, tmp_path / "store"))
    disk = FillingDisk()
    disk.full = True
    service = Service(root, disk)
    service.wait(lambda: "cannot recover" in caplog.text)
    disk.full = False
    service.wait(lambda: not (root / name).exists())
    assert service.journals.close()
    assert_whole(root)


def test_a_server_with_another_journal_does_not_write_off_what_the_first_still_holds(tmp_path, spool):
    batches, root = sealed_batches(spool, with_steps=True), new_store(tmp_path / "store")
    Service(root, journal=tmp_path / "first", workers=0).send(batches[:2])
    second = Service(root, journal=tmp_path / "second")
    second.acknowledged = 2
    with pytest.raises(CallFailed, match=f"--journal {tmp_path / 'first'}"):
        second.send(batches)
    second.journals.close()
    assert values(root) == [0, 1]


def test_two_calls_of_one_writer_store_each_batch_once(store, spool):
    batches, service = sealed_batches(spool, with_steps=True), Service(new_store(store))
    hello = service_pb2.RecordRequest(hello=service_pb2.Hello(writer=WRITER)).SerializeToString()
    calls = [RecordCall(service.journals, Observer()) for _ in range(2)]
    assert [call.answer(hello).welcome.next for call in calls] == [1, 1]
    with pytest.raises(CallFailed, match="batch 2 came where 1 is next"):
        calls[0].answer(batches[1])
    assert [call.answer(batch).ack.number for batch in batches for call in calls] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert service.journals.close()
    assert_whole(store)
