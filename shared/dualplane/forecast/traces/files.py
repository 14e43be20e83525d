"""What all layouts of a trace have in common: the file's text, packed or not, and its numbers and times."""

import contextlib
import gzip
import re
import tarfile
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from io import BufferedReader
from pathlib import Path
from typing import IO

from dualplane.schemas.errors import InvalidInput, LineError, TooLarge
from dualplane.schemas.text_files import read_lines

MAX_BYTES = 512 * 2**20
"""Of one file, unpacked."""
MAX_JOBS = 3_000_000
MAX_NUMBER = 1e11
"""Past any time in seconds, and short of today's date in milliseconds."""

_GZIP = b"\x1f\x8b"
_TAR_MARK = slice(257, 262)
_OTHER_PACKING = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PAR1")
_LFS_POINTER = b"version https://git-lfs"
_MISSING = frozenset({"", "none", "null", "nan", "na", "n/a"})
_DECIMAL_COMMA = re.compile(r"\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d{3}")
"""Not "1,234", which may be a thousand."""
_SHOWN_CHARACTERS = 40


@contextlib.contextmanager
def errors_in(path: Path) -> Iterator[None]:
    """Puts the file's name and the line before the message of a mistake."""
    try:
        yield
    except LineError as mistake:
        raise InvalidInput(f"{path}, line {mistake.line}: {mistake}") from None


def lines_of(path: Path) -> list[str]:
    data = _unpacked(path)
    if data.startswith(_OTHER_PACKING):
        raise InvalidInput(f"{path} is a workbook or packed with something other than gzip; unpack it or save as CSV")
    if data.startswith(_LFS_POINTER):
        raise InvalidInput(f"{path} only points to the trace; fetch it with `git lfs pull`")
    return read_lines(data)


def _unpacked(path: Path) -> bytes:
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            stream = BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(_GZIP) else file
            is_archive = stream.peek(_TAR_MARK.stop)[_TAR_MARK] == b"ustar"
            data = _first_member(stream, path) if is_archive else stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError):
        raise InvalidInput(f"{path} is damaged or cut short; download it again") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    _check_size(path, len(data))
    return data


def _first_member(stream: IO[bytes], path: Path) -> bytes:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            name = Path(member.name).name
            is_wanted = name == "cluster_job_log" or name.endswith((".csv", ".json"))
            if member.isfile() and is_wanted and not name.startswith(".") and (file := archive.extractfile(member)):
                _check_size(path, member.size)
                return file.read()
            if member.size > MAX_BYTES:
                break
    raise InvalidInput(f"{path} does not start with a trace; unpack it and name the trace's file")


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise TooLarge(f"{path} holds more than {MAX_BYTES // 2**20} MiB; cut it to a shorter period")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def number(cell: str, column: str, line: int) -> float | None:
    """None if the cell is empty."""
    try:
        value = float(cell)
    except ValueError:
        value = float(cell.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(cell.strip()) else -1.0
    if 0 <= value <= MAX_NUMBER:
        return value
    if is_missing(cell):
        return None
    raise LineError(line, f"{column} is {_shown(cell)}; write a number from 0 to {MAX_NUMBER:.0e}, such as 12 or 0.5")


def timestamp(cell: str, column: str, line: int) -> float | None:
    """Seconds since 1970, or None if the cell is empty. A time without a zone is taken as UTC."""
    if is_missing(cell):
        return None
    try:
        time = datetime.fromisoformat(cell.strip())
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        raise LineError(line, f"{column} is {_shown(cell)}; write a time as 2020-09-01 08:00:00") from None


def required(value: float | None, column: str, line: int) -> float:
    if value is None:
        raise LineError(line, f"{column} is empty; fill it in or remove this job")
    return value


def _shown(cell: str) -> str:
    return repr(cell if len(cell) <= _SHOWN_CHARACTERS else f"{cell[:_SHOWN_CHARACTERS]}...")
