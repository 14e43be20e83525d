"""Turns tracked boxes into what happened: zones entered and left, and lines crossed."""
