"""File systems that lack a call, as those of clusters do, and macOS, whose `fsync` is not enough."""

import errno
import fcntl
import os
import shutil
import stat

import pytest

import rollbook
from rollbook_service.server import Settings, serving_in_thread
from support.counting import globbed, read, record_steps
from support.minio import free_port
from support.processes import eventually, python

WITHOUT_FLOCK = """
    import fcntl, os, sys

    def flock(*_):
        raise OSError(524, "Unknown error 524")

    fcntl.flock = flock
"""


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def lacking(request, monkeypatch):
    """No locks, no links, and no sync of a folder."""
    fail, fsync = failing(getattr(request, "param", errno.ENOSYS)), os.fsync
    monkeypatch.setattr(fcntl, "flock", fail)
    monkeypatch.setattr(os, "link", fail)
    monkeypatch.setattr(
        os, "fsync", lambda fd: failing(errno.EINVAL)() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd)
    )


def assert_whole(store, steps, state="finished"):
    run = rollbook.open(store).run("r")
    assert (read(run), globbed(store), run.state, run.dropped) == ([*range(steps)], [*range(steps)], state, {})


@pytest.mark.parametrize("lacking", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524], indirect=True)
def test_a_run_is_recorded_and_synced(lacking, url, store, spool, command):
    for first, mode in ((0, "online"), (5, "offline")):
        run = rollbook.init(id="r", url=url, mode=mode)
        record_steps(run.recorder(), first, first + 5)
        assert run.flush()
        assert command("sync")[0] == 0
        assert (read(rollbook.open(url).run("r")), rollbook.open(url).run("r").state) == (
            [*range(first + 5)],
            "running",
        )
        assert run.finish()
    assert command("sync")[0] == command("verify", "--url", url)[0] == 0
    assert_whole(store, 10)
    assert list(spool.iterdir()) == []


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_what_a_killed_writer_left_is_readable_and_only_recover_takes_it(lacking, store, spool, command, mode):
    script = """
    import rollbook

    run = rollbook.init(id="r", url=sys.argv[1], mode=sys.argv[2])
    recorder = run.recorder()
    recorder.reset(0)
    recorder.step(0, 1, 1.0, True)
    assert run.flush()
    os._exit(0)
    """
    assert python(WITHOUT_FLOCK + script, store, mode).returncode == 0
    rollbook.init(id="next", url=store).finish()
    assert "pass --recover" in command("sync", "--url", store)[1]
    assert read(rollbook.open(store).run("r")) == [0]
    assert list((spool if mode == "offline" else store).rglob("*.seg"))
    assert command("sync", "--url", store, "--recover")[0] == 0
    assert (globbed(store), [*spool.rglob("*.seg"), *store.rglob("*.seg")]) == ([0], [])


def test_a_sync_that_cannot_lock_does_not_end_a_live_writer_that_could(store, command, monkeypatch):
    with rollbook.init(id="r", url=store, mode="offline") as run:
        recorder = run.recorder()
        record_steps(recorder, 0, 5)
        assert run.flush()
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
        assert "Forwarded" in command("sync")[1]
        record_steps(recorder, 5, 10)
    assert command("sync")[0] == 0
    assert_whole(store, 10)


def test_a_server_keeps_out_a_second_and_takes_over_from_a_killed_one(lacking, store, tmp_path):
    second = "    from rollbook_service import cli\n    cli.run(sys.argv[1:])"
    with serving_in_thread(Settings(tmp_path / "first", port=0, http_port=0)) as server:
        run = rollbook.init(id="r", url=server.url)
        record_steps(run.recorder(), 0, 5)
        assert run.flush()
        refused = python(WITHOUT_FLOCK + second, "serve", "--store", tmp_path / "first", "--port=0", "--http-port=0")
        assert "another server has the journal" in refused.stderr
        shutil.copytree(tmp_path / "first", store)
        assert run.finish()
    with serving_in_thread(Settings(store, port=0, http_port=0)):
        pass
    assert globbed(store) == list(range(5))


def test_a_spool_without_links_reaches_a_replica(lacking, store, spool, tmp_path):
    port = free_port()
    run = rollbook.init(id="r", url=f"grpc://127.0.0.1:{port}")
    record_steps(run.recorder(), 0, 5)
    eventually(lambda: list(spool.glob("*/*.seg")))
    with serving_in_thread(Settings(store, tmp_path / "journal", port=port, http_port=0, advertise="127.0.0.1")):
        assert run.finish()
    assert_whole(store, 5)


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_each_sync_reaches_the_drive_where_the_file_system_allows(store, monkeypatch, is_supported):
    full, plain, real = [], [], fcntl.fcntl

    def control(fd, command, *more):
        if command != 51:
            return real(fd, command, *more)
        return full.append(os.fstat(fd).st_ino) if is_supported else failing(errno.ENOTSUP)()

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: plain.append(os.fstat(fd).st_ino))
    synced, unused = (full, plain) if is_supported else (plain, full)
    with rollbook.init(id="r", url=store) as run:
        record_steps(run.recorder(), 0, 5)
        assert run.flush()
        assert next(store.rglob("*.seg")).stat().st_ino in synced
    assert {path.stat().st_ino for part in store.rglob("*.parquet") for path in (part, part.parent)} < set(synced)
    assert unused == []
