"""The one address that users know: REST, WebSocket, tokens and model files."""
