"""What travels on the data plane: frames, results, checkpoints and previews, and the queues that carry them."""
