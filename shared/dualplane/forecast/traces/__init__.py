"""Reads job traces. docs/reference/traces.md gives the layouts."""

from dualplane.forecast.traces.reading import read_trace

__all__ = ["read_trace"]
