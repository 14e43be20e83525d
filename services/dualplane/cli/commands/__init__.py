"""One module for each command. Those that need more than the base install import it when they run."""
