"""Has each model timed on each kind of device, and keeps the profiles."""
