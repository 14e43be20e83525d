"""REST and WebSocket: a route checks the caller and the input, and leaves the work to a service."""
