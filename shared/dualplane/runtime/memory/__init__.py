"""Twins of both planes that live in one event loop. They pass the same contract suite as the real ones."""
