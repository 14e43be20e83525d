"""The text of a trace's file, packed or not."""

import contextlib
import gzip
import tarfile
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import IO

from dualplane.schemas.errors import InvalidInput, LineError, TooLarge
from dualplane.schemas.text_files import read_lines

MAX_BYTES = 512 * 2**20
"""Of one file, unpacked."""
MAX_JOBS = 3_000_000

_GZIP = b"\x1f\x8b"
_TAR_MARK = slice(257, 262)
_OTHER_PACKING = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PAR1")
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def naming_mistakes(path: Path) -> Iterator[None]:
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
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            stream = BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(_GZIP) else file
            if stream.peek(_TAR_MARK.stop)[_TAR_MARK] == b"ustar":
                return _first_member(stream, path)
            data = stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError):
        raise InvalidInput(f"{path} is damaged or cut short; download it again") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path)
    return data


def _first_member(stream: IO[bytes], path: Path) -> bytes:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            name = Path(member.name).name
            is_wanted = name == "cluster_job_log" or name.endswith((".csv", ".json"))
            if member.isfile() and is_wanted and not name.startswith(".") and (file := archive.extractfile(member)):
                if member.size > MAX_BYTES:
                    raise _too_large(path)
                return file.read()
            if member.size > MAX_BYTES:
                break
    raise InvalidInput(f"{path} does not start with a trace; unpack it and name the trace's file")


def _too_large(path: Path) -> TooLarge:
    return TooLarge(f"{path} holds more than {MAX_BYTES // 2**20} MiB; cut it to a shorter period")
