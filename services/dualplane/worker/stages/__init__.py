"""What is done to a frame: one module for each stage, their interface in `base`, and their order in `plan`."""
