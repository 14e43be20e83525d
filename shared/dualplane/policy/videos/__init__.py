"""The files of a video job: when each was recorded, which belong together, and what was counted in them."""
