"""Gives each object an id that lasts from frame to frame."""
