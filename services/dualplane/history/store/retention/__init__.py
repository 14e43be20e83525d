"""Keeps each tenant's history within its ages and its bytes."""
