"""Measures how long a model takes on a device, for the predictor's profiles."""
