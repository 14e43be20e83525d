"""From pixels to a model's input, and from its output to detections, tracks and events."""
