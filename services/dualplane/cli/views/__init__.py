"""Turns the gateway's replies into words and tables."""
