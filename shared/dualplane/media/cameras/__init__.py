"""Reads live cameras, each in a process of its own. `Camera` in `camera.py` is the way in."""
