"""A Q-table far beyond one message passes through a real server."""

import numpy as np

import rollbook


def test_a_500_mb_table_arrives_whole_and_later_records_follow(serve):
    url = serve().url
    table = np.arange(62_500_000, dtype=np.float64).reshape(-1, 100)
    with rollbook.init(url=url, strict=True) as run:
        run.save_qtable(table)
        run.log({"after": 1})
        assert run.finish(timeout=100)
    stored = rollbook.open(url).run(run.id)
    assert np.array_equal(stored.qtable().table, table)
    assert stored.metrics()["name"].to_pylist() == ["after"]
