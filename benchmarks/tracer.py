"""The MARLAX tracer: its time against a logger that goes through pandas, and its memory as frames add up."""

import itertools
import random
import subprocess
import sys

import pyarrow.parquet as pq
from harness import alternate, at_once, check_rows, peak_mib, ratio, result, scratch, seconds

from rollbook.compat.marlax import Tracer

AGENTS = 2
BASELINE_FLUSH_EVERY = 100_000


class RowLogger:
    """The baseline: a dict for each row, and a DataFrame and a row group for each chunk. It keeps no store."""

    def __init__(self, folder):
        self.folder = folder

    def _init_logger(self, flush_every, regime_idx, who):
        (self.folder / "logs").mkdir()
        self.path = self.folder / "logs" / f"{who}_{regime_idx}.parquet"
        self.flush_every, self.regime_idx, self.rows, self.writer = flush_every, regime_idx, [], None

    def _log_frame(self, step, next_state, rewards, info):
        row = {
            "regime_idx": self.regime_idx,
            "frame_idx": step,
            "reward_loc": next_state[1],
            "activated": info["activated"],
            "collected": info["collected"],
            "terminated": info["terminated"],
            "steps_without_reward": info["steps_without_reward"],
        }
        for number, (x, y) in enumerate(next_state[0], start=1):
            row[f"a{number}x"] = x
            row[f"a{number}y"] = y
        for number, reward in enumerate(rewards, start=1):
            row[f"r{number}"] = reward
        self.rows.append(row)
        if len(self.rows) >= self.flush_every:
            self._write()

    def _write(self):
        import pandas as pd
        import pyarrow as pa

        table, self.rows = pa.Table.from_pandas(pd.DataFrame(self.rows), preserve_index=False), []
        self.writer = self.writer or pq.ParquetWriter(self.path, table.schema)
        self.writer.write_table(table)

    def _flush_logger(self):
        if self.rows:
            self._write()
        self.writer.close()

    def close(self):
        pass


def sample_frames(count=10_007):
    """An 11 by 11 grid, with episodes of about 25 frames."""
    rng = random.Random(0)
    return [
        (
            (tuple((rng.randrange(11), rng.randrange(11)) for _ in range(AGENTS)), rng.choice([None, "ul", "dr"])),
            [rng.choice([-1, -1, -1, 99]) for _ in range(AGENTS)],
            {
                "activated": rng.random() < 0.5,
                "collected": rng.random() < 0.04,
                "terminated": rng.random() < 0.04,
                "steps_without_reward": rng.randrange(50),
            },
        )
        for _ in range(count)
    ]


def play(logger, frames, count, flush_every):
    logger._init_logger(flush_every, 0, "training")
    for step, (state, rewards, info) in zip(range(count), itertools.cycle(frames)):
        logger._log_frame(step, state, rewards, info)
    logger._flush_logger()
    logger.close()


def checked_seconds(kind, frames, count, flush_every):
    """From the first call until all is Parquet, the tracer's store included."""
    with scratch() as folder:
        took = seconds(lambda: play(kind(folder), frames, count, flush_every))
        if (found := pq.read_metadata(folder / "logs" / "training_0.parquet").num_rows) != count:
            raise SystemExit(f"{kind.__name__} wrote {found:,} frames of {count:,}")
        if kind is Tracer:
            check_rows(folder / "rollbook", "*", count * AGENTS)
    return took


def fresh_peak_mib(count, flush_every):
    command = [sys.executable, __file__, str(count), str(flush_every)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def measure(quick):
    frames, count = sample_frames(), 20_000 if quick else 3 * BASELINE_FLUSH_EVERY
    pairs = alternate(
        lambda: checked_seconds(Tracer, frames, count, BASELINE_FLUSH_EVERY),
        lambda: checked_seconds(RowLogger, frames, count, BASELINE_FLUSH_EVERY),
        quick,
    )
    yield ratio(f"tracer, time for {count:,} frames against dicts and pandas", pairs, at_most=1)
    few, many = (2_000, 20_000) if quick else (1_000_000, 10_000_000)
    settings = (10**9,) if quick else (1_000, 10**9)
    jobs = list(itertools.product((many, few), settings))
    peaks = dict(zip(jobs, at_once(lambda job: fresh_peak_mib(*job), jobs), strict=True))
    for flush_every in settings:
        low, high = peaks[few, flush_every], peaks[many, flush_every]
        name = f"tracer, peak memory at {many:,} frames over {few:,}, flush_every={flush_every:,}"
        yield result(name, high / low, "times", at_most=1.2, note=f"{high:.0f} MiB over {low:.0f} MiB")


if __name__ == "__main__":
    checked_seconds(Tracer, sample_frames(), int(sys.argv[1]), int(sys.argv[2]))
    print(peak_mib())
