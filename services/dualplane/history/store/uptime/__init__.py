"""What became of each stream's frames, and when it was down. Both come from the workers' reports."""
