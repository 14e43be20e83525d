"""Frames from video files, images and folders of images."""
