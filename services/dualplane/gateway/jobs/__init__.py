"""Batch jobs: their requests, their files, and the results of video jobs."""
