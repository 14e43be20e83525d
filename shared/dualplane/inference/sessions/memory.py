"""Gives back the memory that glibc and ONNX Runtime would keep for ever after one large batch."""

import ctypes
import sys
import time
from collections.abc import Mapping
from typing import Any

_LEAST_PAUSE_S = 10.0
_PAUSE_IN_RUNS = 100
"""The next run has to take its memory anew. This keeps that a small part of a large model's time too."""


def release_unused_memory() -> None:
    """Through ctypes, since neither Python nor psutil has a call for it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def next_release_s(started_s: float) -> float:
    """After a run that began at `started_s` on the monotonic clock, and has just ended."""
    return started_s + max(_LEAST_PAUSE_S, _PAUSE_IN_RUNS * (time.monotonic() - started_s))


class MemoryReleasingSession:
    """A session on the CPU that now and then releases what its runs do not use at that moment."""

    def __init__(self, session: Any) -> None:
        import onnxruntime  # Only here, so that a process that just decodes images does not load it.

        self._session = session
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._due_s = time.monotonic() + _LEAST_PAUSE_S

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Safe to call from several threads: at worst two of them release memory."""
        started_s = time.monotonic()
        is_due = started_s >= self._due_s
        outputs: list[Any] = self._session.run(None, feeds, self._shrinking if is_due else None)
        if is_due:
            release_unused_memory()
            self._due_s = next_release_s(started_s)
        return outputs
