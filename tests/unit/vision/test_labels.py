import pytest

from dualplane.schemas.errors import InvalidInput, NotFound
from dualplane.vision.labels import names_for, read_labels, resolve_labels


def test_coco_has_both_numberings():
    assert [names_for("coco", 80)[n] for n in (0, 11, 24, 60, 79)] == [
        *("person", "stop sign", "backpack", "dining table", "toothbrush")
    ]
    assert [names_for("coco", 91)[n] for n in (1, 13, 27, 67, 90)] == [
        *("person", "stop sign", "backpack", "dining table", "toothbrush")
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_any_editor_read_the_same(tmp_path, encoding, newline):
    (tmp_path / "l.txt").write_bytes(newline.join(["café ", "traffic light", "", " ", ""]).encode(encoding))
    assert read_labels(tmp_path / "l.txt") == ("café", "traffic light")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "is empty"),
        (b"a\n\nb", "line 2"),
        (b"cat\n\x08\x07\x12", "l.txt:2: .* save it as UTF-8"),
        (b"a\0b", "save it as UTF-8"),
    ],
)
def test_a_bad_file_says_what_to_do(tmp_path, data, message):
    (tmp_path / "l.txt").write_bytes(data)
    with pytest.raises(InvalidInput, match=message):
        read_labels(tmp_path / "l.txt")


def test_only_file_names_are_resolved(tmp_path):
    (tmp_path / "l.txt").write_text("a\nb\n")
    given = [None, "coco", "COCO", ("x",), "l.txt"]
    assert [resolve_labels(each, tmp_path) for each in given] == [None, "coco", "coco", ("x",), ("a", "b")]
    with pytest.raises(NotFound, match="or coco"):
        resolve_labels("cocoo", tmp_path)
