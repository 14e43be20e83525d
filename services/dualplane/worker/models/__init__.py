"""The worker's devices, and the models that are loaded on them."""
