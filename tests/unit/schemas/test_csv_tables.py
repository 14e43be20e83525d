import pytest

from dualplane.schemas.csv_tables import read_table, stream_rows


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("name,url\na,rtsp://cam/a;b;c;d", ["a", "rtsp://cam/a;b;c;d"]),
        ("name;url;Hall, floor\na;7,5;1,2", ["a", "7,5", "1,2"]),
        ('"name"|"url"\n"a|b"|"c,d"', ["a|b", "c,d"]),
        ("name\turl\tthe owner's 'note'\na\tb", ["a", "b"]),
        ("sep=:\nname:url\na,b:c", ["a,b", "c"]),
        ("Cameras, by floor\nname;url\na;b", ["a", "b"]),
    ],
)
def test_the_header_decides_the_delimiter(text, cells):
    _, [row] = read_table(text.encode(), lambda heading: heading in ("name", "url"))
    assert row.cells == cells


@pytest.mark.parametrize(
    ("lines", "rows"),
    [([], []), (["a b", "c"], [["a b"], ["c"]]), (["a;2,5;b"], [["a", "2,5", "b"]]), (["sep=|", "a|b"], [["a", "b"]])],
)
def test_a_table_needs_neither_a_header_nor_a_second_column(lines, rows):
    assert [row.cells for row in stream_rows(lines)] == rows
