"""Any value becomes strict JSON."""

import datetime
import decimal
import json
import math

import numpy as np
import pytest

from rollbook._columns.strict_json import jsonable


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([math.nan, math.inf, -math.inf, None], '["NaN", "Infinity", "-Infinity", null]'),
        (np.array([[1.5, np.nan]], np.float16), '[[1.5, "NaN"]]'),
        ((np.uint64(2**64 - 1), np.True_, np.longdouble(2), np.array(3)), "[18446744073709551615, true, 2.0, 3]"),
        ({frozenset({2, 1}): b"hi"}, '{"[1,2]": "aGk="}'),
        (
            {1: "number", "1": "text", None: 0, (1, "a"): 1},
            '{"~1": "number", "1": "text", "null": 0, "[1,\\"a\\"]": 1}',
        ),
        ([decimal.Decimal(2**70), decimal.Decimal("0.5"), decimal.Decimal("NaN")], f'[{2**70}, 0.5, "NaN"]'),
        (datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), '"2020-01-02T00:00:00+00:00"'),
        (np.datetime64("2020-01-02T00:00:00.000000001"), '"2020-01-02T00:00:00.000000001"'),
        ([datetime.timedelta(minutes=1), 1 + 2j], "[60.0, [1.0, 2.0]]"),
    ],
)
def test_values_keep_their_meaning(value, text):
    assert json.dumps(jsonable(value), allow_nan=False) == text
