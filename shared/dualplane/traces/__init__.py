"""Reads job traces. docs/reference/traces.md gives the layouts."""

from dualplane.traces.reading import read_trace

__all__ = ["read_trace"]
