"""How long a model takes on a device: what to time, how to fit it, and what to store."""
