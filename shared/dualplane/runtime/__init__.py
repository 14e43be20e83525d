"""What every service runs on: the actor, both planes with their in-memory twins, and settings."""
