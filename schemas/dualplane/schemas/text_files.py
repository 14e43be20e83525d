"""Lines of text, from a file in whatever encoding an editor or a spreadsheet gave it."""

import codecs
import re

from dualplane.schemas.errors import LineError

# Latin-1 takes any bytes, so no statistical guess is reached. What only it can read are control characters.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]
# Control characters, and accented letters as they come out of a file that mixes two encodings.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]|Ã[\xa0-\xbfŸ]")


def read_lines(data: bytes) -> list[str]:
    """Reads UTF-8, Windows-1252, and whatever a byte order mark names, with any kind of line end."""
    from bs4.dammit import UnicodeDammit  # Late, since services import this module and read no such file.

    if data in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE):  # The library takes an empty file for a broken one.
        return []
    text = (UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or "").rstrip("\x1a")
    if found := _NOT_TEXT.search(text):
        line = len(text[: found.end()].splitlines())
        raise LineError(line, "the file has a garbled or control character here; correct that, and save it as UTF-8")
    return [line.removeprefix("\ufeff") for line in text.splitlines()]  # Files that were joined each bring a mark.
