"""A cluster on this machine: private brokers and child processes."""
