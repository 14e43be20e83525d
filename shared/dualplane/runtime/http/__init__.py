"""The HTTP server that services share, and the deadlines and bounds of servers and clients."""
