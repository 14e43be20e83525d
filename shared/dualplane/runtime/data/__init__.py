"""The data plane: queues of frames and results."""
