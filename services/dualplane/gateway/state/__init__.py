"""Changes to the desired state: what a request would change, and the writes that carry it out."""
