"""Files and media: they come back bit for bit, whole or not at all, and a name is never a path."""

import hashlib
import io
import os
import signal
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook import Histogram, Image, RollbookError, RollbookWarning, Text, Video
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw
from support.counting import flip, record_steps
from support.processes import python
from support.trainers import trainer, trainer_command

MIB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def stored(url, id="r", project="default"):
    return rollbook.open(url, project=project).run(id)


def test_each_version_is_the_file_as_it_was_when_it_was_saved(url, tmp_path):
    path, sizes = tmp_path / "model.pt", [0, 1, MIB + 1, 4 * MIB, 17 * MIB, 18 * MIB, 5]
    with rollbook.init(id="r", url=url, strict=True) as run:
        for number, size in enumerate(sizes):
            record_steps(run.recorder(), 0, 10)
            path.write_bytes(noise(size, number))
            run.save(path)
        path.unlink()
        assert run.flush()
        live = [(saved.step, saved.read()) for saved in stored(url).files()]
    expected = [(10 * (number + 1), noise(size, number)) for number, size in enumerate(sizes)]
    assert live == expected
    run = stored(url)
    assert [(saved.step, saved.read()) for saved in run.files()] == expected
    assert [saved.sha256 for saved in run.files()] == [hashlib.sha256(data).hexdigest() for _, data in expected]
    assert [run.file("model.pt", step).size for step in (None, 10, 29, 30)] == [5, 0, 1, MIB + 1]
    with pytest.raises(RollbookError, match="its first is at step 10"):
        run.file("model.pt", 9)
    with pytest.raises(RollbookError, match=r"it has 'model\.pt'"):
        run.file("model")


def test_a_large_file_that_is_still_open_for_writing_is_copied_at_the_call(store, tmp_path):
    with rollbook.init(id="r", url=store, strict=True) as run, (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(noise(17 * MIB))
        run.save(file.name)
        file.truncate(0)
    assert stored(store).file("log").read() == noise(17 * MIB)


def test_plain_parquet_has_the_bytes(store):
    with rollbook.init(id="r", url=store) as run:
        run.save(io.BytesIO(noise(9 * MIB)), name="a", step=7)
    chunks = pq.read_table(store / "default/file_chunks/r").sort_by("offset")
    assert b"".join(chunks["data"].to_pylist()) == noise(9 * MIB)
    assert rollbook.open(store).sql("select name, step, size from files").to_pylist() == [
        {"name": "a", "step": 7, "size": 9 * MIB}
    ]


def test_a_name_is_never_a_path(store, tmp_path):
    names = ["../../up", "/etc/absolute", "..", ".", "a/b", "a%2Fb", "a\\b", "nul\0", "é" * 400, "é" * 401, ".hidden"]
    with rollbook.init(id="r", url=store, strict=True) as run:
        for name in names:
            run.save(name.encode(), name=name)
    before, folder = set(tmp_path.rglob("*")), tmp_path / "deep" / "er"
    paths = {saved.name: saved.download(f"{folder}/") for saved in stored(store).files()}
    assert {name: path.read_bytes().decode() for name, path in paths.items()} == {name: name for name in names}
    assert set(tmp_path.rglob("*")) - before == {folder.parent, folder, *paths.values()}
    assert {path.parent for path in paths.values()} == {folder}
    assert stored(store).file("a/b").download(tmp_path / "chosen").read_bytes() == b"a/b"


def test_what_cannot_be_saved_is_refused_at_the_call_and_counted(store, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(16 * 1024 * MIB + 1)
    os.mkfifo("pipe")
    causes = {"huge": "limit of 16 GiB", "absent": "No such file", ".": "a folder", "pipe": "no regular", b"x": "name="}
    with rollbook.init(id="r", url=store) as run:
        for source, cause in causes.items():
            with pytest.warns(RollbookWarning, match=cause):
                run.save(source)
        wrong = {
            "shape": Image(np.zeros((5, 5, 5))),
            "from -1 to -1": Image(-np.ones((5, 5))),
            "no numbers": Histogram([]),
            "real numbers": Histogram(["a"]),
            "fps": Video(np.zeros((2, 4, 4, 3)), fps=0),
        }
        for cause, value in wrong.items():
            with pytest.warns(RollbookWarning, match=cause):
                run.log({cause: value, "kept": 1})
    run = stored(store)
    assert (run.files(), run.media(), run.metrics().num_rows, run.dropped) == ([], [], 5, {"files and media": 10})


def test_media_come_back_as_they_were_logged(url, require_module):
    require_module("av")
    dice = np.random.default_rng(0)
    pixels, weights = dice.integers(0, 256, (7, 9, 4), np.uint8), dice.normal(size=(30, 40))
    frames = np.stack([np.full((3, 15, 21), shade) for shade in (0.0, 0.5, 1.0)])
    logged = pixels.copy()
    with rollbook.init(id="r", url=url, strict=True) as run:
        record_steps(run.recorder(), 0, 3)
        values = {"rgba": Image(logged), "first": Image(logged[..., :3].transpose(2, 0, 1) / 255)}
        logged[:] = 0
        run.log({"seen": values, "grey": Image(pixels[..., :1].astype(int)), "clip": Video(frames, fps=12)})
        run.log({"weights": Histogram(np.append(weights, [np.nan, np.inf])), "same": Histogram([1e308, 1e308])}, 5)
        for step in range(300):
            run.log({"answer": Text(f"<b>{step}</b> é")}, step=step)
    run = stored(url)
    [rgba], [first], [grey], [clip], [spread], [same] = map(
        run.media, ["seen/rgba", "seen/first", "grey", "clip", "weights", "same"]
    )
    assert (rgba.step, spread.step, run.files()) == (3, 5, [])
    for media, expected in ((rgba, pixels), (first, pixels[..., :3]), (grey, pixels[..., 0])):
        np.testing.assert_array_equal(media.value.array, expected, strict=True)
    assert clip.value.fps == 12
    np.testing.assert_allclose(clip.value.frames, frames.transpose(0, 2, 3, 1) * 255, atol=4)
    counts, edges = np.histogram(weights, 64)
    assert (spread.value.counts.tolist(), spread.value.not_finite) == (counts.tolist(), 2)
    np.testing.assert_allclose(spread.value.edges, edges, atol=1e-12)
    assert (same.value.counts.tolist(), same.value.edges.tolist()) == ([2], [1e308, 1e308])
    answers = run.media("answer")
    assert [(one.step, one.value) for one in answers] == [(step, f"<b>{step}</b> é") for step in range(300)]
    assert answers[7].value == "<b>7</b> é"


def test_a_resume_hides_the_versions_beyond_its_step(store):
    with rollbook.init(id="r", url=store) as run:
        for number in range(3):
            record_steps(run.recorder(), 0, 10)
            run.save(b"first %d" % number, name="c")
            run.log({"again": Text("first"), "once": Text("first")})
    with rollbook.init(id="r", url=store, resume_step=10) as run:
        run.log({"again": Text("second")})
        record_steps(run.recorder(), 0, 5)
        run.save(b"second", name="c")
    run = stored(store)
    assert [(saved.step, saved.read()) for saved in run.files()] == [(10, b"first 0"), (15, b"second")]
    assert run.file("c", superseded=True).read() == b"first 2"
    assert [(one.name, one.step, one.value) for one in run.media()] == [("again", 10, "second"), ("once", 10, "first")]


def test_offline_files_wait_in_the_spool_and_do_not_crowd_out_steps(store, command, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_SPOOL_BYTES", str(2 * MIB))
    with rollbook.init(id="r", url=store, mode="offline") as run:
        run.save(noise(9 * MIB), name="a")
        assert run.flush()
        record_steps(run.recorder(), 0, 50)
        with pytest.warns(RollbookWarning, match="full of earlier files"):
            for step in range(10):
                run.save(b"late", name="b", step=step)
            run.drain()
            assert not run.flush()
    assert command("sync", "--url", store)[0] == 0
    run = stored(store)
    assert (run.file("a").read(), run.steps().num_rows, run.dropped) == (noise(9 * MIB), 50, {"files and media": 2})
    assert [saved.step for saved in run.files("b")] == [*range(2, 10)]


def test_a_checkpoint_passes_videos_and_ctrl_c_counts_those_that_it_costs(store, require_module):
    require_module("av")
    body = """
        import numpy, threading
        run, video = start(), rollbook.Video(numpy.random.default_rng(0).integers(0, 255, (300, 200, 200), "uint8"))
        run.log({"clips": [video] * 20})
        run.save(b"weights", name="c")
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        run.finish()
    """
    assert "stopped before it was encoded" in trainer(body, store)[1]
    run = stored(store)
    assert (run.file("c").read(), len(run.media()) + run.dropped["files and media"]) == (b"weights", 20)


def test_files_of_one_name_from_two_folders_are_warned_of(store, tmp_path):
    with pytest.warns(RollbookWarning, match="pass name="), rollbook.init(id="r", url=store) as run:
        for part in ("actor", "critic"):
            (tmp_path / part).mkdir()
            (tmp_path / part / "model.pt").write_text(part)
            run.save(f"{part}/model.pt")
    assert [saved.read() for saved in stored(store).files("model.pt")] == [b"actor", b"critic"]


def test_a_version_that_lacks_a_chunk_is_not_shown_and_verify_names_it(server, command):
    def version(file, data):
        return {"file": file, "name": "c", "kind": "file", "step": file, "size": len(data)} | {
            "sha256": hashlib.sha256(data).hexdigest()
        }

    with raw.Call(server.url) as call:
        assert not call.send(file_chunks=[{"file": 0, "size": 2, "data": b"ok"}], files=[version(0, b"ok")])
        assert not call.send(file_chunks=[{"file": 1, "size": 1, "data": b"a"}])
        assert "length of its data" in call.send(file_chunks=[{"file": 1, "offset": 1, "size": 9, "data": b"b"}])
        assert not call.send(files=[version(1, b"ab")], file_chunks=[{"file": 2, "size": 1, "data": b"a"}])
        assert "kind must be" in call.send(files=[version(2, b"a") | {"kind": "html"}])
        assert [saved.read() for saved in stored(server.url, "r1", "raw").files()] == [b"ok"]
        assert not call.send(file_chunks=[{"file": 3, "size": 1, "data": b"x"}], files=[version(3, b"y")])
        call.finish()
    with pytest.raises(RollbookError, match="fails its checksum"):
        stored(server.url, "r1", "raw").file("c").download("wrong")
    assert not [name for name in os.listdir() if "wrong" in name or name.endswith(".part")]
    status, said, _ = command("verify", "--url", server.url, "--json")
    assert (status, "has 1 of 2 bytes" in said, "fails its checksum" in said) == (1, True, True)


def test_damage_stays_with_its_version_and_delete_takes_files_alone(store, command):
    for step in (1, 2):
        with rollbook.init(id="r", url=store) as run:
            record_steps(run.recorder(), 0, 3)
            run.save(noise(MIB, step), name="c", step=step)
    first = stored(store).writers[0]["id"]
    flip(next(store.glob(f"default/file_chunks/r/{first}-*")), MIB // 2)
    with pytest.raises(RollbookError, match="damaged"):
        stored(store).file("c", 1).read()
    assert (stored(store).file("c").read(), command("verify", "--url", store)[0]) == (noise(MIB, 2), 1)
    assert command("delete", "r", "--table", "files", "--url", store, "--yes")[0] == 0
    assert (stored(store).files(), stored(store).steps().num_rows, list(store.glob("*/file*/r"))) == ([], 6, [])
    assert command("verify", "--url", store)[0] == 0


def test_a_large_file_is_not_held_in_memory_and_steps_pass_it(server, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(600 * MIB)
    script = """
        import resource, sys
        import rollbook

        with rollbook.init(id="r", url=sys.argv[1], strict=True) as run:
            recorder = run.recorder()
            run.flush()
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            run.save("large")
            recorder.reset(0)
            recorder.step(0, 0, 1.0, True)
            run.drain()
            assert run.flush(90)
            print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    done = python(script, server.url)
    assert int(done.stdout) < 150, done.stderr
    run, store = stored(server.url), tmp_path / "store"
    assert (run.file("large").size, run.steps().num_rows) == (600 * MIB, 1)
    [steps], [files] = (list(store.glob(f"default/{table}/r/**/*.parquet")) for table in ("steps", "files"))
    assert steps.name < files.name  # the names hold the numbers of their batches


@pytest.mark.parametrize("ending", ["pass", "receive(signal.SIGTERM)", "raise KeyError"])
def test_a_file_that_is_saved_just_before_the_end_is_kept(store, tmp_path, ending):
    (tmp_path / "last").write_bytes(noise(20 * MIB))
    trainer(f"run = start()\nrun.save('last')\nrun.log({{'i': rollbook.Image([[0, 9]])}})\n{ending}", store)
    assert stored(store).file("last").read() == noise(20 * MIB)
    assert stored(store).media("i")[0].value.array.tolist() == [[0, 9]]


def test_a_bucket_has_the_file(minio, tmp_path):
    bucket = minio.bucket()
    with serving_in_thread(Settings(bucket, tmp_path / "journal", port=0, http_port=0)) as server:
        with rollbook.init(id="r", url=server.url, strict=True) as run:
            run.save(noise(9 * MIB), name="c")
        assert stored(server.url).file("c").read() == stored(bucket).file("c").read() == noise(9 * MIB)


TRAIN = """
import gymnasium
from stable_baselines3 import PPO

checkpoint = rollbook.open(sys.argv[1]).run("r").file("ppo.zip") if os.environ["IS_RESUMED"] else None
run = rollbook.init(id="r", url=sys.argv[1], resume_step=checkpoint and checkpoint.step, strict=True)
env = run.wrap(gymnasium.make("CartPole-v1"))
model = PPO.load(checkpoint.download("."), env) if checkpoint else PPO("MlpPolicy", env, n_steps=256, n_epochs=1)
assert model.num_timesteps == run.step
while model.num_timesteps < 1024:
    model.learn(256, reset_num_timesteps=False)
    run.log({"attempt": 2 if checkpoint else 1})
    if model.num_timesteps == 512:
        model.save("ppo.zip")
        run.save("ppo.zip")
    if model.num_timesteps == 768 and not checkpoint:
        run.flush()
        receive(signal.SIGKILL)
"""


def test_a_killed_trainer_resumes_on_an_empty_machine_with_one_curve(server, tmp_path, monkeypatch, require_module):
    require_module("stable_baselines3")
    for machine, code in (("first", -signal.SIGKILL), ("second", 0)):
        (tmp_path / machine).mkdir()
        monkeypatch.chdir(tmp_path / machine)
        own = {"ROLLBOOK_SPOOL": "spool", "IS_RESUMED": "yes" * (machine == "second")}
        done = subprocess.run(trainer_command(TRAIN, server.url), env=os.environ | own, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
    assert (tmp_path / "second/ppo.zip").read_bytes() == (tmp_path / "first/ppo.zip").read_bytes()
    run, (first, second) = stored(server.url), (writer["id"] for writer in stored(server.url).writers)
    attempts = run.metrics(name="attempt")
    assert (attempts["step"].to_pylist(), attempts["value"].to_pylist()) == ([256, 512, 768, 1024], [1, 1, 2, 2])
    episodes = run.episodes().to_pylist()
    for writer, start in ((first, 0), (second, 512)):
        own = [row for row in episodes if row["writer"] == writer]
        assert [row["step"] for row in own] == (start + np.cumsum([row["length"] for row in own])).tolist()
        assert start < own[-1]["step"] <= start + 512
    assert run.episodes(superseded=True).num_rows > len(episodes)
