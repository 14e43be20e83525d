"""What only NVIDIA GPUs need: CUDA, TensorRT, and the driver's view of their health."""
