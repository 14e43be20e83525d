"""The HTTP server that services share, with its deadlines and bounds."""
