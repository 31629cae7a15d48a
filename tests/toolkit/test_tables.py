import csv
import gzip
import io
import random

import numpy as np
import pytest

from isolarm.api import InputError
from isolarm.toolkit.tables import read_table
from isolarm.toolkit.tables.cells import split_cells
from isolarm.toolkit.tables.layout import Layout


@pytest.mark.parametrize("seed", range(10))
def test_split_cells_matches_csv_module(seed):
    rng, out = random.Random(seed), io.StringIO()
    tokens = ["a", "1", ",", '"', "a\nb", "x y", "é"]
    rows = [
        ["z", *("".join(rng.choices(tokens, k=rng.randrange(4))) for _ in range(3))]
        for _ in range(50)
    ]
    csv.writer(out, lineterminator="\n").writerows(rows)
    cells = split_cells(out.getvalue().encode(), Layout(",", "abcd", (), 0, False, 1), False)
    assert [list(row) for row in zip(*map(cells.get_texts, range(4)), strict=True)] == rows


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Title\n\nx;kind\n1,5;a\nn/a;b\nx;kind\n", {"x": [1.5, np.nan], "kind": ["a", "b"]}),
        ("x\n1\n2\n", {"x": [1, 2]}),
        ("1,2,\n3,4,\n", {"column_1": [1, 3], "column_2": [2, 4]}),
        ("1e3  2\n3  4\n", {"column_1": [1000, 3], "column_2": [2, 4]}),
        ("0,1\n0.5,7\n", {"0": [0.5], "1": [7]}),
        ("0,1\n1,1\n", {"column_1": [0, 1], "column_2": [1, 1]}),
        ("x,x,odd\n1,2,true\n3,4,False\n", {"x": [1, 3], "x_2": [2, 4], "odd": [1, 0]}),
        ("at\n2027-01-13 10:00\n", {"at": ["2027-01-13 10:00"]}),
        ("start,end\n2027-01-13,2027-01-14\n", {"start": ["2027-01-13"], "end": ["2027-01-14"]}),
    ],
)
def test_read_table(tmp_path, text, columns):
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(text.encode("utf-16")))
    np.testing.assert_equal(read_table(path), columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("a,b\n", "no rows"),
        ('{"a": 1}\n', "not a table"),
        ("a,b\n1,2\n1,2\n1,2,3\n", "line 4 has more cells than the header"),
        ("a;b\n1,234;5\n", "comma in '1,234'"),
    ],
)
def test_read_table_error_messages(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "table.csv")
