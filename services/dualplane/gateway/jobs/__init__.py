"""Batch jobs: their requests, their files, and how users see them."""
