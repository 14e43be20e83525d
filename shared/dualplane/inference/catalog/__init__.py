"""Well-known models, whose published weights are turned into ONNX without PyTorch."""
