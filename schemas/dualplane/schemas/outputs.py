"""Where events go."""

from dualplane.schemas.codec import Value


class OutputSpec(Value):
    streams: str = "*"
    """A pattern over the names of the tenant's streams."""
