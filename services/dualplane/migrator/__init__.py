"""Decides which stream should move, and drives the handover."""
