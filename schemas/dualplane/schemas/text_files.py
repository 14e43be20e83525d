"""Lines of text, from a file in whatever encoding an editor or a spreadsheet gave it."""

import codecs
import json
import re
from typing import TYPE_CHECKING

from dualplane.schemas.errors import LineError

if TYPE_CHECKING:
    from bs4.dammit import UnicodeDammit

_WINDOWS = "windows-1252"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def read_lines(data: bytes) -> list[str]:
    """Reads UTF-8, UTF-16, UTF-32 and Windows-1252, with any kind of line end."""
    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE):  # The library takes an empty file for a broken one.
        return []
    parts = [_decode(data, json.detect_encoding(data))]
    if parts[0].original_encoding == _WINDOWS:  # Version 1 of the site file allows lines of UTF-8 among these.
        parts = [_decode(line, "utf-8") for line in data.splitlines(keepends=True)]
    text = "".join(part.unicode_markup or "" for part in parts).rstrip("\x1a")
    if found := _CONTROL_CHARACTER.search(text):
        line = len(text[: found.end()].splitlines())
        raise LineError(line, "the file has a control character here; remove that, and save it as UTF-8")
    return [line.removeprefix("\ufeff") for line in text.splitlines()]


def _decode(data: bytes, utf: str) -> "UnicodeDammit":
    from bs4.dammit import UnicodeDammit  # Late, since services import this module and read no such file.

    # Latin-1 takes any bytes, so no statistical guess is reached. What only it can read are control characters.
    return UnicodeDammit(data, user_encodings=[utf, _WINDOWS, "latin-1"])
