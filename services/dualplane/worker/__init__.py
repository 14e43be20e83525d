"""Runs models on the frames of the streams that it owns."""
