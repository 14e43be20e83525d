"""Which GPUs the installed ONNX Runtime has code for. It has no call for that, so its CUDA library is read.

Trying a card would not do: each of NVIDIA's libraries fails in a way of its own, and some only with certain models.
"""

import functools
import importlib.util
import mmap
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

Capability = tuple[int, int]
"""NVIDIA's compute capability, such as (7, 5) for a T4."""

_LIBRARY = "capi/libonnxruntime_providers_cuda.so"
# The compiler makes a "fat binary" of each source file: this mark, its size, and an entry for each architecture.
_MARK = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_HEADER = struct.Struct("<8xQ")
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_PTX, _MACHINE_CODE = 1, 2
_ONE_ARCHITECTURE, _ONE_FAMILY = 1 << 20, 1 << 21


class GpuCode(NamedTuple):
    """Code that runs on the capabilities from `first` to `last`."""

    first: Capability
    last: Capability


def why_unsupported(capability: Capability | None, codes: Collection[GpuCode]) -> str | None:
    """None also if either is not known. A card that does not work then fails its probe."""
    if capability is None or not codes or any(code.first <= capability <= code.last for code in codes):
        return None
    built = ", ".join(f"{major}.{minor}" for major, minor in sorted({code.first for code in codes}))
    return f"ONNX Runtime has no code for its compute capability {capability[0]}.{capability[1]}, only for {built}"


@functools.cache
def installed_codes() -> frozenset[GpuCode]:
    package = importlib.util.find_spec("onnxruntime")
    return read_codes(Path(package.origin).parent / _LIBRARY) if package and package.origin else frozenset()


def read_codes(library: Path) -> frozenset[GpuCode]:
    """Empty if it is missing, or laid out in another way."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return frozenset(_codes(data))
    except (OSError, ValueError, struct.error):
        return frozenset()


def _codes(data: mmap.mmap) -> Iterator[GpuCode]:
    at = 0
    while (at := data.find(_MARK, at)) >= 0:
        end = at + _HEADER.size + _HEADER.unpack_from(data, at)[0]
        at += _HEADER.size
        while at < end:
            kind, header_size, size, architecture, flags = _ENTRY.unpack_from(data, at)
            if header_size < _ENTRY.size:
                raise ValueError("not a fat binary")
            if kind in (_PTX, _MACHINE_CODE):
                yield _code(divmod(architecture, 10), kind, flags)
            at += header_size + size


def _code(first: Capability, kind: int, flags: int) -> GpuCode:
    """Machine code also runs on later minor versions. The driver compiles PTX for any later GPU."""
    if flags & _ONE_ARCHITECTURE:
        return GpuCode(first, first)
    return GpuCode(first, (first[0], 9) if kind == _MACHINE_CODE or flags & _ONE_FAMILY else (99, 9))
