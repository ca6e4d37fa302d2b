"""The rate of shuffled minibatches beside a plain scan's and Minari's, and their memory as the store grows."""

import os
import subprocess
import sys
import warnings

import numpy as np
from harness import alternate, at_once, peak_mib, ratio, result, scratch, seconds, spread
from lookup import record

import rollbook

BATCH = 256
PAIRS = 7
MINARI_EPISODES = 1000
MEMORY_MIB = 128
IMAGE_LANES = 8


def one_pass(store, steps, **options):
    batches = rollbook.open(store).transitions(batch_size=BATCH, **options)
    if (found := sum(len(batch["reward"]) for batch in batches)) != steps:
        raise SystemExit(f"a pass gave {found:,} transitions of {steps:,}")


def beside_a_scan(store, run_id, steps, lanes, quick):
    def scan():
        if (found := sum(map(len, rollbook.open(store).run(run_id).scan("steps")))) != steps:
            raise SystemExit(f"a scan gave {found:,} steps of {steps:,}")

    pairs = alternate(lambda: seconds(scan), lambda: seconds(lambda: one_pass(store, steps)), quick, PAIRS)
    name = f"the rate of shuffled batches over a plain scan's, {steps:,} steps of {lanes:,} lanes"
    return ratio(name, pairs, at_least=0.35, stretch=0.7)


def beside_minari(store, run_id, steps, quick):
    """Minari has some of the same episodes, and only hands them over: it neither cuts nor shuffles their steps."""
    import gymnasium as gym
    import minari
    from minari.data_collector import EpisodeBuffer

    buffers, count = [], 10 if quick else MINARI_EPISODES
    for rollout in rollbook.open(store).run(run_id).rollouts()[:count]:
        own = rollout.arrays()
        values = {"observations": np.concatenate([own["obs"], own["next_obs"][-1:]]), "actions": own["action"]}
        ends = {"terminations": own["terminated"], "truncations": own["truncated"]}
        buffers.append(EpisodeBuffer(**values, rewards=own["reward"], **ends))
    spaces = {"observation_space": gym.spaces.Box(0, 1, (4,)), "action_space": gym.spaces.Discrete(2)}
    with scratch() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it asks for an author and a link
        os.environ["MINARI_DATASETS_PATH"] = str(folder)
        dataset = minari.create_dataset_from_buffers("bench-v0", buffers, **spaces)

        def theirs():
            return seconds(lambda: list(dataset.sample_episodes(count))) / dataset.total_steps

        pairs = alternate(theirs, lambda: seconds(lambda: one_pass(store, steps)) / steps, quick, PAIRS)
    return ratio("the rate of shuffled batches over that of Minari's sample_episodes", pairs, at_least=4)


def record_images(store, steps):
    random, shape = np.random.default_rng(0), (IMAGE_LANES, 84, 84, 4)
    frames = (random.random(shape) < 0.05).astype(np.uint8)
    with rollbook.init("bench", url=store, strict=True) as run:
        recorder = run.vector_recorder(IMAGE_LANES, autoreset="same_step")
        recorder.reset(frames)
        for step in range(steps // IMAGE_LANES):
            frames[:, step % 84, step // 84 % 84] = step % 256
            ends = random.random(IMAGE_LANES) < 1 / 500
            recorder.step(np.zeros(IMAGE_LANES, int), frames, np.ones(IMAGE_LANES), ends, final_obs=frames)
        run.finish(timeout=None)


def images(store, quick):
    record_images(store, steps := 512 if quick else 48_000)
    rates = [steps / seconds(lambda: one_pass(store, steps)) for _ in range(1 if quick else 3)]
    return result(f"shuffled 84x84x4 images of {IMAGE_LANES} lanes", np.median(rates), "a second", note=spread(rates))


def fresh_peaks_mib(store, steps):
    """Of a fresh process: once the lives are chosen, and after a pass."""
    command = [sys.executable, __file__, store, str(steps)]
    return [float(peak) for peak in subprocess.check_output(command, text=True).split()]


def measure(quick):
    with scratch() as folder:
        small, large = folder / "small", folder / "large"
        run_id, steps, _ = record(large, 16, 1 if quick else 30_000_000)
        yield beside_a_scan(large, run_id, steps, 16, quick)
        fewer = record(small, 16, steps // 10)[1]
        (_, low), (before, high) = at_once(fresh_peaks_mib, (small, large), (fewer, steps))
        note = f"{high:.0f} MiB for {steps:,} steps, {low:.0f} MiB for {fewer:,}; {before:.0f} MiB before the pass"
        yield result(
            f"peak memory at {MEMORY_MIB} MiB, ten times the store", high / low, "times", at_most=1.2, note=note
        )
        wide_id, wide_steps, _ = record(folder / "wide", 1024, 1 if quick else 20_000_000)
        yield beside_a_scan(folder / "wide", wide_id, wide_steps, 1024, quick)
        yield images(folder / "images", quick)
        yield beside_minari(large, run_id, steps, quick)


if __name__ == "__main__":
    rollbook.open(sys.argv[1]).transitions(batch_size=BATCH)
    before = peak_mib()
    one_pass(sys.argv[1], int(sys.argv[2]), memory=f"{MEMORY_MIB}MiB")
    print(before, peak_mib())
