"""Runs a model in ONNX Runtime: how it is fed, batched and opened on a device."""
