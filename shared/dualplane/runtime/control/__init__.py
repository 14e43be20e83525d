"""The control plane: messages between services, and the store of records."""
