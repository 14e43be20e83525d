import pytest

from dualplane.schemas.errors import InvalidInput, NotFound
from dualplane.vision.errors import ModelError
from dualplane.vision.labels import COCO_80, COCO_91, names_for, read_labels, resolve_labels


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


def read(tmp_path, text, name="l.txt"):
    (tmp_path / name).write_text(text)
    return read_labels(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        *(f"0{mark}no\n1{mark}fork lift\n2{mark}50 km/h" for mark in (" ", "   ", "\t", ": ", ":", ",", ";", ". ")),
        "2 50 km/h\n0 no\n\n# vehicles\n1 fork lift",
        "1 no\n2 fork lift\n3 50 km/h",
        "[0] no\n[1] fork lift\n[2] 50 km/h",
        "0 no\n4 fork lift\n5\n7 50 km/h",
        'id,name\n"0","no"\n1,"fork lift",\n2,50 km/h\n,',
        "Name;Colour;Class ID\nno;red;0\nfork lift;;1.0\n50 km/h;blue;2",
        "n01440764 no, nay\nn01443537 fork lift\nn01484850 50 km/h",
        "path: ../yard\nnames:\n  0: no\n  2: 50 km/h\n  1: fork lift  # any make",
        "nc: 3\nnames: [no, 'fork lift', 50 km/h]",
        '["no",\n\t"fork lift", "50 km/h"]',
        '{"1": "fork lift", "0": "no", "2": "50 km/h"}',
        '{"fork lift": 1, "no": 0, "50 km/h": 2}',
        "{0: 'no',\n 1: 'fork lift',\n 2: '50 km/h'}",
        '{"0": ["n01440764", "no"], "1": ["n01443537", "fork lift"], "2": ["n01484850", "50 km/h"]}',
        '{"depth": 4, "id2label": {"0": "no", "1": "fork lift", "2": "50 km/h"}}',
        '{"categories": [{"id": 1, "name": "no"}, {"id": 2, "name": "fork lift"}, {"id": 9, "name": "50 km/h"}]}',
    ],
)
def test_each_usual_form_gives_the_names(tmp_path, text):
    assert names_for(read(tmp_path, text), 3) == ("no", "fork lift", "50 km/h")


@pytest.mark.parametrize(
    "names",
    [
        "0|1|2|3",
        "30 km/h|50 km/h|stop",
        "0 km/h|10 km/h",
        "1 star|2 stars|3 stars",
        "1 cent|2 cents|5 cents|1 euro|2 euro",
        "2 wheeler|3 axle truck",
        "0 - 10|11 - 20|21 - 65",
        "0-2|4-6|8-12",
        "0,5 l|1,5 l",
        "4:3|16:9",
        "1 euro|note|card",
        "[background]|#1 fan",
    ],
)
def test_labels_that_start_with_numbers_stay_whole(tmp_path, names):
    assert read(tmp_path, names.replace("|", "\n")) == tuple(names.split("|"))


def test_the_number_of_classes_says_whether_a_model_keeps_the_gaps(tmp_path):
    labels = read(tmp_path, "1 van\n2 bus\n4 van")
    assert names_for(labels, 5) == ("0", "van", "bus", "3", "van")
    assert names_for(labels, 4) == ("van", "bus", "2", "van")
    assert names_for(labels, 3) == ("van", "bus", "van")
    with pytest.raises(ModelError, match="has 6 classes, but 3 labels were given, with ids up to 4"):
        names_for(labels, 6)


def test_without_that_number_only_plain_ids_are_trusted(tmp_path):
    assert names_for(read(tmp_path, "0 van\n2 bus"), None) == ("van", "1", "bus")
    for text in ("1 van\n2 bus", "\n".join(f"{COCO_91.index(name) - 1} {name}" for name in COCO_80)):
        with pytest.raises(ModelError, match="in order from class 0, without ids"):
            names_for(read(tmp_path, text), None)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.txt", "0 van\n1 bus\n1 car", "l.txt:3: the id 1 is given twice"),
        ("l.txt", "0 van\nbus\n1 car", "l.txt:2: this line has no id"),
        ("l.txt", "0: van\n999999: bus", "the most is 100,000"),
        ("l.json", '["van",\n"bus"', "l.json:2: this is not valid"),
        ("l.yaml", "train: images\nnc: 2", "has no labels"),
    ],
)
def test_a_mistake_in_a_file_with_ids_is_named(tmp_path, name, text, message):
    with pytest.raises(InvalidInput, match=message):
        read(tmp_path, text, name)
