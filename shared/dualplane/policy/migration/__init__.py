"""When a stream should move, where to, and the steps of its handover."""
