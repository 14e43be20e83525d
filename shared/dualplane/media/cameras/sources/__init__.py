"""Connects to each kind of camera, and yields what it sends."""
