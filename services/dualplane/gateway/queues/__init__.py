"""The brokers' queues: declaring, binding, capping and deleting them."""
