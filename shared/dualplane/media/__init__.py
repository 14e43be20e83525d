"""Cameras, video files and images, as frames. Nothing here knows of models or brokers."""
