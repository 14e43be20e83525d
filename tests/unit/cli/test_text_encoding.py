import json
import os
import subprocess
import sys

from dualplane.media.images.codec import encode_jpeg
from tests.support.commands import COMMAND
from tests.support.fakes.cameras import scene

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PRINTS = """
from pydantic import BaseModel
from dualplane.cli.text_encoding import escape_what_cannot_be_printed
from dualplane.cli.terminal import report, report_reply, table
class Reply(BaseModel):
    name: str
escape_what_cannot_be_printed()
report(["\\xe9\\u8eca", table(["NAME"], [["\\u8eca"]])])
for name in ("\\xe9\\U0001f697", "caf\\udce9.jpg"):
    report_reply(Reply(name=name), "", as_json=True)
"""


def test_an_accented_file_is_opened_and_named_in_the_c_locale(tmp_path):
    (path := tmp_path / "entrée.jpg").write_bytes(encode_jpeg(scene(0, (32, 24))))
    words = [*COMMAND, "camera", "probe", path]
    done = subprocess.run(words, env=os.environ | ASCII_LOCALE, capture_output=True, timeout=150)
    assert done.stdout.decode() == f"{path} works: images, 32x24, 1 frames\n", done.stderr


def test_what_an_encoding_lacks_is_escaped_and_json_stays_right():
    env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    done = subprocess.run([sys.executable, "-c", PRINTS], env=env, capture_output=True, timeout=150, check=True)
    line, _, cell, *replies = done.stdout.splitlines()
    assert (line, cell.strip()) == (b"\xe9\\u8eca", b"\\u8eca")
    assert [json.loads(each)["name"] for each in replies] == ["é\U0001f697", "caf\udce9.jpg"]
