"""Runs container jobs on one Docker engine."""
