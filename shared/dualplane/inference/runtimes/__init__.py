"""OpenVINO as a second runtime, and the trial that compares it with ONNX Runtime."""
