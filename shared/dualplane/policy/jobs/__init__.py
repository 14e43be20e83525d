"""Which batch jobs run, where and when, which give way, and when each has ended."""
