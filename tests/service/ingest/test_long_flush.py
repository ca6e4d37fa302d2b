"""A flush of many steps encodes its other tables on a thread beside them."""

import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook_service import cli

LANES, STEPS = 100, 200


@pytest.fixture
def record(store):
    def record(before_finish=lambda: None):
        with rollbook.init("p", url=store) as run:
            flags = np.broadcast_to((np.arange(STEPS) % 10 == 9)[:, None], (STEPS, LANES))
            zeros = np.zeros((STEPS, LANES))
            run.vector_recorder(LANES).extend(zeros, zeros, zeros + 1, flags, last_obs=zeros[0])
            assert run.flush()
            before_finish()
            assert run.finish()
        rows = {
            table: sum(pq.read_metadata(part).num_rows for part in store.glob(f"p/{table}/**/*.parquet"))
            for table in ("steps", "episodes", "streams")
        }
        assert rows == {"steps": LANES * STEPS, "episodes": LANES * STEPS // 10, "streams": 1}
        assert cli.run(["verify", "--url", str(store)]) == 0

    return record


def test_it_is_whole_where_no_thread_can_start(record, monkeypatch):
    """As in Python 3.12 during exit."""
    refused = []

    def refuse(thread):
        refused.append(thread.name)
        raise RuntimeError("can't create new thread at interpreter shutdown")

    record(lambda: monkeypatch.setattr(threading.Thread, "start", refuse))
    assert refused


@pytest.mark.parametrize("column", ["t", "outcome"])
def test_a_table_that_fails_on_either_thread_is_tried_again_and_none_is_doubled(record, monkeypatch, column):
    write, failed = pq.ParquetWriter.write_table, []

    def fail_once(writer, table):
        if column in table.column_names and not failed:
            failed.append(column)
            raise MemoryError
        write(writer, table)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail_once)
    record()
    assert failed
