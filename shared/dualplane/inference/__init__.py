"""Finds, loads and runs ONNX models. Nothing here knows of brokers or streams."""

import os

# Before ONNX Runtime is imported: it starts to report to its maker at once.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
