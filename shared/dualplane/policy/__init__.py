"""The decisions of all services, as pure code: no I/O, no clock and no randomness."""
