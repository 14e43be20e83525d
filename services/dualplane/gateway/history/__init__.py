"""Questions to the history service: who may ask what, and how times and cursors are read."""
