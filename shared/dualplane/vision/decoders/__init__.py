"""Decoders turn a model's output tensors into detections or classes."""
