"""What happens to a frame before it is published, whatever its source: sampling, gating, shrinking and encoding."""
