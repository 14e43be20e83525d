import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.camera_list import parse_cameras
from dualplane.schemas.site.secrets import FromEnv
from dualplane.schemas.site.spec import StreamSpec

SAMPLE = """\
name,url,model,fps,username,password,track,deadline
shop/café,rtsp://cam-1.example/a,people,7.5,admin,007,true,0.5s
gate,rtsp://cam-2.example/b,people,,admin,no#,false,
"""
LOGIN = {"model": "people", "username": "admin"}
STREAMS = {
    "shop/café": StreamSpec(
        source="rtsp://cam-1.example/a", fps=7.5, password="007", track=True, deadline=0.5, **LOGIN
    ),
    "default/gate": StreamSpec(source="rtsp://cam-2.example/b", password="no#", **LOGIN),
}
GERMAN = SAMPLE.replace(",", ";").replace(".5", ",5").replace("true", "WAHR").replace("false", "FALSCH")
SAVED_FORMS = {
    **{name: SAMPLE.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "german": GERMAN,
    "tabs": SAMPLE.replace(",", "\t"),
    "sep line": f"sep=;\n{GERMAN}",
    "crlf": SAMPLE.replace("\n", "\r\n"),
    "titles": f'Cameras; 19" rack\nname,of the site\n,,\n{SAMPLE}',
    "empty rows and columns": "".join(f",{line},,\n,,\n\n" for line in SAMPLE.splitlines()),
    "header case": SAMPLE.replace("name,url", " NAME ,URL*").replace("username", "User Name"),
    "padded": SAMPLE.replace(",", " , "),
    "yes and no": SAMPLE.replace("true", "Yes").replace("false", "NO"),
    "quoted decimal comma": SAMPLE.replace("7.5", '"7,5"'),
    "kept as text": SAMPLE.replace("007", '="007"'),
    "notes": SAMPLE.replace("deadline", "deadline,Notes").replace("0.5s", '0.5s,"two\nlines"'),
    "repeated header": SAMPLE + SAMPLE.splitlines()[0],
}


def parse(text):
    return parse_cameras(text if isinstance(text, bytes) else text.encode(), "cameras.csv")


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_list_reads_the_same_however_it_was_saved(form):
    cameras = parse(SAVED_FORMS[form])
    assert (cameras.streams, cameras.warnings) == (STREAMS, [])


def test_lines_count_titles_and_cells_of_several_lines():
    cameras = parse('Title\n\ntenant,name,model,password env,notes\nshop,a,m,A_PW,"1\n2"\n,b,m')
    assert cameras.places == {"shop/a": "cameras.csv:4", "default/b": "cameras.csv:6"}
    assert cameras.streams["shop/a"].password == FromEnv(env="A_PW")


def test_what_is_ignored_or_doubtful_is_said():
    assert parse("name,model,Floor,,password\na,m,2,x,1.23457E+11").warnings == [
        "cameras.csv:1: column 'Floor' is ignored",
        "cameras.csv:1: column 4, which has no heading, is ignored",
        "cameras.csv:2: the password looks like a number that a spreadsheet has rounded; format the column as text",
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("fps", "fsp", 1, "unknown column 'fsp'; did you mean 'fps'?"),
        ("password", "Pwd", 1, "did you mean 'password'?"),
        ("deadline", "Deadline (ms)", 1, "did you mean 'deadline'?"),
        ("track", "source", 1, "two columns give the source"),
        ("model", "floor", 1, "there is no column 'model'"),
        ("track", "zones", 2, "use a template of the site file"),
        (SAMPLE.splitlines()[0], "", 1, "there is no header"),
        ("name", "PK\x03\x04", 1, "save it as CSV"),
        ("7.5", "7,5", 2, "9 cells, not 8"),
        ("7.5", '"1,000"', 2, "decimals or thousands"),
        ("7.5", "07-May", 2, "fps: not a number"),
        ("0.5s", "250", 2, "such as 250ms"),
        ("true", "maybe", 2, "neither true nor false"),
        ("007", '"007', 2, "a quote is not closed"),
        ("007", "#NAME?", 2, "format the cell as text"),
        ("gate", "shop/café", 3, "already at cameras.csv:2"),
        ("gate", "", 3, "the name is empty"),
        ("gate", "rtsp://a:007@cam/", 3, "the name is a URL"),
        ("false", "rtsp://a:007@cam/", 3, "neither true nor false"),
        ("false,", "false,rtsp://a:007@cam/", 3, "such as 250ms"),
        ("password", "password_env", 2, "not a variable's name"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix_and_no_password(old, new, line, words):
    with pytest.raises(InvalidInput, match=rf"^cameras\.csv:{line}: ") as caught:
        parse(SAMPLE.replace(old, new, 1))
    assert words in str(caught.value)
    assert "007" not in str(caught.value)


@given(
    st.text(" ,;\t\"'#/?@%\\0179aé€", min_size=1).filter(str.strip),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_any_password_is_kept_as_written(password, delimiter, quoting, encoding):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
        [["name", "model", "password"], ["a", "m", password]]
    )
    assert parse(file.getvalue().encode(encoding)).streams["default/a"].password == password


@given(st.integers(0, len(SAMPLE)), st.integers(0, 8), st.binary(max_size=3) | st.sampled_from([b'"', b",", b"\n"]))
def test_any_damage_gives_a_list_or_one_line(at, length, piece):
    try:
        parse(SAMPLE.encode()[:at] + piece + SAMPLE.encode()[at + length :])
    except InvalidInput as error:
        [message] = str(error).splitlines()
        assert message.startswith("cameras.csv:")
