"""REST and WebSocket: routes check the caller and the input, and leave the work to the desk."""
