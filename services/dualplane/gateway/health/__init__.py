"""Finds out what is wrong with the cluster, since when, and what to do about it."""
