"""How long a job will run, from the jobs before it. Only `network` and `training` import PyTorch."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported.
