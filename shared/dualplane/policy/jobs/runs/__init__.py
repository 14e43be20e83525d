"""What the scheduler decides about live jobs: which start, where, which give way, and when each has ended."""
