"""Where a model's file comes from, and what the file says of itself."""
