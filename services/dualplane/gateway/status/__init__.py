"""What the gateway reports: the status, explanations, usage and metrics."""
