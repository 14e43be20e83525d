"""What every service is built from: the actor, its settings, logs and metrics."""
