"""Addresses, network interfaces and TLS."""
