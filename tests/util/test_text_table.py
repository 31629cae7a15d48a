from isolarm.util.text_table import format_table

HEADER = ["name", "count", "note"]


def test_columns_are_aligned_without_trailing_spaces():
    table = format_table(HEADER, [["a", "1", ""], ["longer", "200", "x"]], right_aligned={1})
    assert table.splitlines() == ["name    count  note", "a           1", "longer    200  x"]


def test_cell_beyond_max_padding_width_overflows():
    table = format_table(HEADER, [["abcdefgh", "1", "x"]], max_padding_width=5)
    assert table.splitlines() == ["name   count  note", "abcdefgh  1      x"]


def test_style_applies_to_padded_body_cells():
    table = format_table(
        HEADER[:2], [["a", "1"]], style_cell=lambda index, cell: f"{index}<{cell}>"
    )
    assert table.splitlines() == ["name  count", "0<a   >  1<1    >"]
