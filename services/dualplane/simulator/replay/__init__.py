"""The job queue's own policy over a trace, on virtual time. See docs/reference/traces.md."""
