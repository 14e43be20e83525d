"""Loops that keep the brokers and the store in step with the desired state."""
