"""Which batch jobs run, where, and when."""
