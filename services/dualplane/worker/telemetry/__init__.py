"""What a worker counts and reports."""
