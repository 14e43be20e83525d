"""The control plane on NATS."""
