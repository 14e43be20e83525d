"""What the child processes that read or decode media add to their environment."""

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
"""Or numerical libraries would start a thread for each core in every one of them."""
