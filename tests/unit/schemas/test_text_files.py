import pytest

from dualplane.schemas.errors import LineError
from dualplane.schemas.text_files import read_lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("lines", [["Küche"], ["Bœuf", "€"], ["name", "Küche", "„Fuß“"]])
def test_a_short_file_gives_the_same_text_in_every_encoding(encoding, lines):
    assert read_lines("\r\n".join(lines).encode(encoding)) == lines


def test_files_that_were_joined_keep_their_text():
    assert read_lines("Küche\n".encode("cp1252") + "Büro\n".encode("utf-8-sig")) == ["Küche", "Büro"]
    assert read_lines("Küche\n".encode("utf-8-sig") * 2) == ["Küche", "Küche"]


@pytest.mark.parametrize("data", [b"", "".encode("utf-8-sig"), "".encode("utf-16")])
def test_an_empty_file_has_no_lines_and_logs_nothing(data, caplog):
    assert (read_lines(data), caplog.text) == ([], "")


@pytest.mark.parametrize(("data", "line"), [(b"a\r\nb\x07", 2), ("a\n、".encode("shift_jis"), 2), (b"a\0b\0c", 1)])
def test_what_is_not_text_is_refused_and_not_guessed_at(data, line):
    with pytest.raises(LineError, match="save it as UTF-8") as caught:
        read_lines(data)
    assert caught.value.line == line
