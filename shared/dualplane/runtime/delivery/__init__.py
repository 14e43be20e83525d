"""Both ends of a stream: the producer that sends frames, and the subscriber that reads results in order."""
