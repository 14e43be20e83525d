"""Lines of text, from a file in whatever encoding an editor or a spreadsheet gave it."""

import codecs
import re

from dualplane.schemas.errors import LineError

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def read_lines(data: bytes) -> list[str]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        bits = 32 if b"\0\0" in (data[:2], data[2:4]) else 16
        try:
            data = data.decode(f"utf-{bits}-{'be' if data[0] in (0, 0xFE) else 'le'}").encode()
        except UnicodeError:
            raise LineError(1, "the file is not text; save it as UTF-8") from None
    lines = []
    for number, raw in enumerate(data.rstrip(b"\x1a").splitlines(), start=1):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeError:
            line = raw.decode("cp1252", errors="replace").replace("\ufffd", "\0")
        if _CONTROL_CHARACTER.search(line):
            raise LineError(number, "this line has a control character; remove it and save as UTF-8")
        lines.append(line)
    return lines
