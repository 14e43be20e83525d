"""Lets any name be typed, opened and printed, whatever the locale. It is imported before all else."""

import codecs
import io
import json
import os
import sys

_ESCAPE = "dualplane-escape"


def leave_ascii_locale() -> None:
    """The C locale says nothing of what bytes past ASCII mean, and today they are UTF-8.

    Python settles how arguments, variables and file names are decoded as it starts, so it has to start again.
    """
    if sys.getfilesystemencoding() == "ascii":
        command = [sys.executable, "-X", "utf8", "-P", "-m", "dualplane.cli", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})


def escape_what_cannot_be_printed() -> None:
    """As `\\u00e9`, which keeps a log of JSON lines valid."""
    codecs.register_error(_ESCAPE, _escape)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ESCAPE)


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError), "the streams are only written"
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end
