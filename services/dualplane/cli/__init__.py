"""The `dualplane` command."""
