"""What can go wrong with a model."""

from dualplane.schemas.errors import InvalidInput


class ModelError(InvalidInput):
    """A model cannot be loaded or run, or its options do not fit it."""
