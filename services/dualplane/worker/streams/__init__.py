"""One stream on a worker: its consumer, the order of its frames, its checkpoint and its results."""
