"""What is done to a frame, step by step."""
