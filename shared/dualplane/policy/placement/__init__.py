"""Which worker runs a stream, which lane carries it, and which ingest service reads its source."""
