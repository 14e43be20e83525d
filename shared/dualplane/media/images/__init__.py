"""Decodes and encodes single images, within limits on time and memory."""
