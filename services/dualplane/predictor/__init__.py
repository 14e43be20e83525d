"""Estimates time: of each model on each kind of device, and of each container job."""
