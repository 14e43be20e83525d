"""Admits streams and places them on workers, and jobs on runners. The only writer of assignments and runs."""
