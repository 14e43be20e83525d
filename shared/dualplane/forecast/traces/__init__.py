"""Reads job traces. docs/reference/traces.md gives the layouts."""
