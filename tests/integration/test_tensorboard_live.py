"""`init(tensorboard=)`, and the files of each library through both ways."""

import io
import os
import pickle
import signal
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rollbook
from support.docs import ROOT
from support.event_files import gif, media_of, metrics_by_run, metrics_of, text, write_events
from support.processes import eventually, python

LOGS = Path("logs")
BEGAN = 1_600_000_000


@pytest.fixture(autouse=True)
def _needs_tensorboard(require_module):
    require_module("tensorboard")


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def summary_writer(request, require_module):
    opened = []

    def make(*arguments, **options):
        opened.append(require_module(request.param).SummaryWriter(*arguments, **options))
        return opened[-1]

    yield make
    for writer in opened:
        writer.close()


def stored(url, run):
    return metrics_of(rollbook.open(url).run(run.id))


def test_a_writer_that_is_never_closed_is_stored_whole_and_imports_alike(summary_writer, url, command, spool):
    with pytest.warns(rollbook.RollbookWarning) as told, rollbook.init(url=url, tensorboard=LOGS, strict=True) as run:
        writer = summary_writer(str(LOGS))
        writer.add_text("note", "hello")
        writer.add_histogram("weights", np.arange(9.0))
        writer.add_scalar("timed", 1, 1, walltime=BEGAN + 0.25)
        writer.add_hparams({"lr": 0.1}, {"best": 4})
        for step in range(300):
            writer.add_scalars("loss/parts", {"actor": step, "critic": -step}, step)
            writer.add_scalar("charts/return", step / 2, step)
    live = stored(url, run)
    assert live == {
        "hparams/best": [(0, 4)],
        "timed": [(1, 1)],
        "charts/return": [(step, step / 2) for step in range(300)],
        "loss/parts/actor": [(step, step) for step in range(300)],
        "loss/parts/critic": [(step, -step) for step in range(300)],
    }
    assert rollbook.open(url).run(run.id).metrics(name="timed")["time"][0].as_py().timestamp() == BEGAN + 0.25
    said = [str(one.message) for one in told if one.category is rollbook.RollbookWarning]
    assert sorted(text.split("; the ")[1].split()[0] for text in said) == ["hparams"]
    assert not list(spool.glob("tensorboard*"))

    status, _, errors = command("import", LOGS, "--format", "tensorboard", "--url", url)
    assert status == 0 and "hparams" in errors and "text" not in errors
    assert metrics_by_run(url) == {run.id: live, "logs": live}


def test_media_are_stored_as_tensorboard_reads_them_and_import_alike(summary_writer, server, command):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.data_compat import migrate_value
    from tensorboard.util.tensor_util import make_ndarray

    random, url = np.random.default_rng(0), server.url
    pixels, film = random.integers(0, 256, (3, 40, 50), np.uint8), io.BytesIO()
    frames = [Image.new("L", (8, 8), shade) for shade in (0, 100, 200)]
    frames[0].save(film, "GIF", save_all=True, append_images=frames[1:])
    with rollbook.init(url=url, tensorboard=LOGS, strict=True) as run:
        writer = summary_writer(str(LOGS))
        for step, numbers in enumerate([random.normal(size=999), np.zeros(5), np.arange(9.0)]):
            writer.add_histogram("weights", numbers, step)
        writer.add_image("view", pixels, 7, walltime=BEGAN + 0.25)
        writer.add_text("notes/first", "<b>héllo</b>", 8)
        # This is what `add_video` writes, which needs MoviePy.
        video = {"tag": "film", "image": {"encoded_image_string": film.getvalue()}}
        writer.file_writer.add_summary({"value": [video]}, 9)
        assert run.flush() and len(rollbook.open(url).run(run.id).media()) == 6
    live = rollbook.open(url).run(run.id)
    values = [value for event in LegacyEventFileLoader(str(*LOGS.iterdir())).Load() for value in event.summary.value]
    for ours, theirs in zip(live.media("weights"), values[:3], strict=True):
        bins = np.stack([ours.value.edges[:-1], ours.value.edges[1:], ours.value.counts], axis=1)
        np.testing.assert_allclose(bins, make_ndarray(migrate_value(theirs).tensor), rtol=1e-6)
    (view,), media = live.media("view"), media_of(live)
    assert (view.step, view.saved_at.timestamp()) == (7, BEGAN + 0.25)
    assert view.read() == values[3].image.encoded_image_string
    assert np.array_equal(view.value.array, pixels.transpose(1, 2, 0))
    assert (media["notes/first"], media["film"]) == ([(8, "<b>héllo</b>".encode())], [(9, film.getvalue())])
    assert len(live.media("film")[0].value.frames) == 3

    for added in (6, 0):
        assert f"{added} new values, 4 tags" in command("import", LOGS, "--format", "tensorboard", "--url", url)[1]
    assert media_of(rollbook.open(url).run("logs")) == media


def test_the_checksum_is_tensorboards_at_every_length():
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    from rollbook._writer.event_files.checksum import checksum

    data = np.random.default_rng(0).bytes(2**19 + 700)
    for length in (0, 128, 129, *range(508, 518), 1024, len(data)):
        assert checksum(data[:length]) == masked_crc32c(data[:length])


def test_a_malformed_or_damaged_summary_costs_a_warning_and_itself(store, command):
    def of_plugin(name, **tensor):
        return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": name}}}

    bad = [
        {"image": {"encoded_image_string": b"<svg/>"}},
        {"histo": {"bucket": [1, 2], "bucket_limit": [1]}},
        {"histo": {"bucket": [1, 1, 1], "bucket_limit": [3, 2, 1]}},
        of_plugin("histograms", dtype="DT_DOUBLE", tensor_shape={"dim": [{"size": 2**40}, {"size": 3}]}),
        of_plugin("images", dtype="DT_FLOAT"),
        of_plugin("text", dtype="DT_FLOAT"),
        of_plugin("scalars"),
    ]
    rows = [("bad", 1, value) for value in bad] + [("", 1, text("no tag")), ("hurt", 1, gif(b"pixels" * 2000))]
    whole = write_events(Path("source/a"), BEGAN, *rows, ("good", -1, text("")), ("x", 1, 1)).read_bytes()
    with pytest.warns(rollbook.RollbookWarning) as told, rollbook.init(url=store, tensorboard=LOGS) as run:
        LOGS.mkdir()
        (LOGS / "events.out.tfevents.a").write_bytes(whole.replace(b"pixels", b"pixelz", 1))
    live = rollbook.open(store).run(run.id)
    assert live.dropped == {"TensorBoard events": len(rows)}
    errors = command("import", LOGS, "--format", "tensorboard", "--url", store)[2]
    for said in (errors, " ".join(str(one.message) for one in told)):
        assert "'bad' that is left out, because it is no PNG" in said and "damaged records" in said
    for own in (live, rollbook.open(store).run("logs")):
        assert (media_of(own), metrics_of(own)) == ({"good": [(-1, b"")]}, {"x": [(1, 1)]})


def test_a_plugin_that_is_named_only_once_holds_for_later_looks(store):
    with rollbook.init(url=store, tensorboard=LOGS, strict=True) as run:
        write_events(LOGS / "a", BEGAN, ("note", 1, text("one")))
        run.flush()
        write_events(LOGS / "a", BEGAN, ("note", 2, {"tensor": text("two")["tensor"]}))
    assert media_of(rollbook.open(store).run(run.id)) == {"note": [(1, b"one"), (2, b"two")]}


def test_images_stay_in_their_file_until_they_are_sent_and_one_that_changed_is_refused():
    from rollbook._writer.event_files.reader import read_events

    path = write_events(LOGS / "a", BEGAN, ("view", 0, gif(bytes(100_000))))
    path.write_bytes(path.read_bytes() * 300)
    tracemalloc.start()
    try:
        places = read_events(path).media["view"]
        assert len(places) == 300 and tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()
    assert len(read_events(path, most=(1000, 250_000)).media["view"]) == 3
    assert places[-1].version("view").content.open().read() == b"GIF89a" + bytes(100_000)
    path.write_bytes(path.read_bytes().replace(b"GIF89a\0", b"GIF89a\1"))
    with pytest.raises(ValueError, match="changed"):
        places[0].version("view").content.open()


def test_tensorflow_and_keras_are_followed_to_the_exit_and_import_alike(store, command):
    tensorflow = ROOT / ".tools/tensorflow"
    if not tensorflow.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("TensorFlow is missing; run: make install-all")
    script = """
        import sys, keras, numpy as np, rollbook, tensorflow as tf
        rollbook.init(url=sys.argv[1], name="live", tensorboard="logs")
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        data, board = (np.ones((2, 1)), np.ones((2, 1))), keras.callbacks.TensorBoard("logs")
        history = model.fit(*data, epochs=2, validation_data=data, callbacks=[board], verbose=0).history
        print(*history["loss"], *history["val_loss"])
        writer = tf.summary.create_file_writer("logs", max_queue=1000)
        with writer.as_default():
            tf.summary.histogram("weights", [1.0, 2.0, 2.0], step=0, buckets=2)
            tf.summary.histogram("flat", [3.0], step=0)
            tf.summary.image("views", np.arange(2, dtype=np.uint8).repeat(12).reshape(2, 3, 4, 1), step=4)
            tf.summary.text("table", [["a", "b"], ["c", "d"]], step=5)
            for step in range(25):
                tf.summary.scalar("return", step / 4, step=step)
    """
    path = os.pathsep.join(filter(None, [str(tensorflow), os.environ.get("PYTHONPATH")]))
    done = python(script, store, env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"})
    assert done.returncode == 0 and "left out" not in done.stderr, done.stderr
    losses = list(map(float, done.stdout.split()))
    assert command("import", LOGS, "--format", "tensorboard", "--url", store)[0] == 0
    runs = metrics_by_run(store)
    assert runs == {"live": runs["live"], "logs": runs["live"]}
    assert runs["live"]["return"] == [(step, step / 4) for step in range(25)]
    assert runs["live"]["train/epoch_loss"] == list(enumerate(losses[:2]))
    assert runs["live"]["validation/epoch_loss"] == list(enumerate(losses[2:]))
    live = rollbook.open(store).run("live")
    assert media_of(live) == media_of(rollbook.open(store).run("logs"))
    media = {one.name: one.value for one in live.media()}
    assert (media["weights"].counts.tolist(), media["weights"].edges.tolist()) == ([1, 2], [1, 1.5, 2])
    assert (media["flat"].counts.sum(), set(media["flat"].edges)) == (1, {3})
    assert [media[f"views/{shade}"].array.tolist() for shade in (0, 1)] == [[[shade] * 4] * 3 for shade in (0, 1)]
    assert media["table"] == "a\tb\nc\td"


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("pass", 0, "finished"), ("1 / 0", 1, "failed"), ("signal.raise_signal(15)", -signal.SIGTERM, "failed")],
)
def test_a_program_that_closes_nothing_loses_nothing(store, require_module, ending, status, state):
    require_module("tensorboardX")
    script = f"""
        import gc, signal, sys, rollbook
        sys.modules["torch"] = None  # tensorboardX would take seconds to import it
        from tensorboard.summary import Writer
        from tensorboardX import SummaryWriter
        rollbook.init(url=sys.argv[1], name="run", tensorboard="logs")
        gc.collect()
        first, second = SummaryWriter("logs"), Writer("logs")
        for step in range(200):
            first.add_scalar("x", step, step)
            second.add_scalar("y", step, step)
        del second
        {ending}
    """
    done = python(script, store)
    assert done.returncode == status and "rollbook:" not in done.stderr, done.stderr
    values = [(step, step) for step in range(200)]
    assert metrics_by_run(store) == {"run": {"x": values, "y": values}}
    assert rollbook.open(store).run("run").state == state


def test_values_arrive_while_a_run_that_nothing_holds_goes_on(store):
    id = rollbook.init(url=store, tensorboard=LOGS / "later").id
    for step in range(4):  # longer than a dropped run would last
        write_events(LOGS / "later/a", BEGAN, ("x", step, 1))
        eventually(lambda: [run for run in rollbook.open(store).runs() if run.metrics().num_rows > step])  # noqa: B023
    assert rollbook.open(store).run(id).state == "running"
    with pytest.warns(rollbook.RollbookWarning) as told, rollbook.init(url=store, tensorboard=LOGS / "later") as second:
        write_events(LOGS / "later/b", BEGAN + 100, ("x", 0, 2))
    assert "no longer follows" in str(told[0].message)
    eventually(lambda: rollbook.open(store).run(id).state == "finished")
    assert metrics_by_run(store) == {id: {"x": [(step, 1) for step in range(4)]}, second.id: {"x": [(0, 2)]}}


def test_flush_takes_what_the_writer_still_holds(summary_writer, store):
    writer = summary_writer(str(LOGS))
    with warnings.catch_warnings(record=True) as told, rollbook.init(url=store, tensorboard=LOGS) as run:
        for step in range(3):
            writer.add_scalar("x", step, step)
            assert run.flush() and len(stored(store, run)["x"]) == step + 1
    assert not [one for one in told if one.category is rollbook.RollbookWarning]


def test_earlier_values_are_left_out_with_a_warning_and_a_rejoin_doubles_none(summary_writer, store):
    writer = summary_writer(str(LOGS))
    writer.add_scalar("x", -1, 0)
    for step in (1, 2):
        with (
            pytest.warns(rollbook.RollbookWarning, match="had TensorBoard values before init"),
            rollbook.init(url=store, id="one", tensorboard=LOGS) as run,
        ):
            writer.add_scalar("x", step, step)
    assert stored(store, run) == {"x": [(1, 1), (2, 2)]}


@pytest.mark.parametrize(("resume_step", "expected"), [(1, [(1, 1), (2, 7)]), (None, [(1, 1), (2, 1), (2, 7), (3, 1)])])
def test_a_restart_replaces_steps_with_resume_step_and_warns_without(store, resume_step, expected):
    with rollbook.init(url=store, id="one", tensorboard=LOGS):
        write_events(LOGS / "a", BEGAN, ("x", 1, 1), ("x", 2, 1), ("x", 3, 1))
    with (
        warnings.catch_warnings(record=True) as told,
        rollbook.init(url=store, id="one", tensorboard=LOGS, resume_step=resume_step) as run,
    ):
        write_events(LOGS / "b", BEGAN + 100, 2, ("x", 2, 7))
    assert stored(store, run) == {"x": expected}
    assert any("repeats steps" in str(one.message) for one in told) == (resume_step is None)


def test_ranks_with_one_id_store_each_value_once_whichever_ends_first(store, spool):
    first = rollbook.init(url=store, id="one", tensorboard=LOGS, strict=True)
    write_events(LOGS / "a", BEGAN, ("x", 0, 0))
    second = rollbook.init(url=store, id="one", tensorboard=LOGS, strict=True)
    for step, act in enumerate([second.flush, first.flush, first.finish, second.finish], 1):
        write_events(LOGS / "a", BEGAN, ("x", step, step))
        assert act()
    assert stored(store, first) == {"x": [(step, step) for step in range(5)]}
    assert not list(spool.glob("tensorboard*"))


def test_forks_and_copies_do_not_follow(store):
    script = """
        import multiprocessing, sys, rollbook
        from tensorboard.summary import Writer
        def work(run):
            run.log({"worker": 1}, 0)
            run.finish()
        run = rollbook.init(url=sys.argv[1], name="run", tensorboard="logs")
        writer = Writer("logs")
        writer.add_scalar("x", 1, 1)
        writer.flush()
        child = multiprocessing.get_context("fork").Process(target=work, args=(run,))
        child.start()
        child.join()
        writer.add_scalar("x", 2, 2)
    """
    done = python(script, store)
    assert done.returncode == 0 and "rollbook:" not in done.stderr, done.stderr
    assert metrics_by_run(store) == {"run": {"x": [(1, 1), (2, 2)], "worker": [(0, 1)]}}

    with rollbook.init(url=store, tensorboard="more") as run:
        Path("run.pkl").write_bytes(pickle.dumps(run))
        write_events(Path("more/a"), BEGAN, ("x", 1, 1))
        assert python("import pickle; pickle.load(open('run.pkl', 'rb')).log({'copy': 1}, 0)").returncode == 0
    assert stored(store, run) == {"x": [(1, 1)], "copy": [(0, 1)]}


def test_a_record_is_taken_once_it_is_whole_and_one_that_stays_torn_is_counted(store):
    whole = write_events(Path("source/a"), BEGAN, ("x", 1, 1), ("x", 2, 2), ("x", 3, 3)).read_bytes()
    LOGS.mkdir()
    path = LOGS / "events.out.tfevents.a"
    path.write_bytes(whole[:45])  # within the record of the first value
    with pytest.warns(rollbook.RollbookWarning, match="torn"), rollbook.init(url=store, tensorboard=LOGS) as run:
        for start in range(45, len(whole) - 3, 17):
            with path.open("ab") as file:
                file.write(whole[:-3][start : start + 17])
            run.flush()
    assert stored(store, run) == {"x": [(1, 1), (2, 2)]}
    assert rollbook.open(store).run(run.id).dropped == {"TensorBoard events": 1}


def test_a_file_that_replaces_one_of_its_name_is_read_from_its_start(store):
    path = write_events(LOGS / "a", BEGAN)
    with rollbook.init(url=store, tensorboard=LOGS) as run:
        path.unlink()
        write_events(LOGS / "a", BEGAN + 1, ("x", 1, 1))
        os.chdir(store)  # as Hydra does
    assert stored(store, run) == {"x": [(1, 1)]}


def test_a_folder_that_gets_no_events_is_warned_about(store):
    with pytest.warns(rollbook.RollbookWarning, match="no TensorBoard events were written in .*logs"):
        rollbook.init(url=store, tensorboard=LOGS).finish()
    assert not LOGS.exists()


@pytest.mark.parametrize("logdir", [True, "", "gs://bucket/logs", __file__])
def test_what_is_no_local_folder_is_refused(store, logdir):
    with pytest.raises((TypeError, ValueError), match="tensorboard must be"):
        rollbook.init(url=store, tensorboard=logdir)
    assert not store.exists()
