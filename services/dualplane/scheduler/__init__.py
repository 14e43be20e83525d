"""Admits streams and places them on workers. The only writer of assignments."""
