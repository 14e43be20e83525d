"""A password in a site file: written out, or named as a variable."""

from dualplane.schemas.codec import Value


class FromEnv(Value):
    env: str
    """A variable that `dualplane apply` reads."""


Secret = str | FromEnv
"""The cluster is only ever given the text."""
