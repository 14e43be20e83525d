"""Reads the sources named in the site file and publishes their frames."""
