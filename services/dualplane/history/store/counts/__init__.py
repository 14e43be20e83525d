"""Counts by hour or day, made from the quarter hours that are stored."""
