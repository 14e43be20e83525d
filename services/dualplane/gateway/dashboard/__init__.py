"""What the dashboard needs beyond /v1: its files, previews, and changes to cameras. All of it is internal."""
