"""Gives each object an id and a label that last from frame to frame.

Only arithmetic that IEEE 754 rounds exactly is used (no `exp`, `log` or BLAS), so that a stream's next owner decides
the same on a different processor. A box is a row of centre x, centre y, width and height, unless it is `corners`.
"""
