"""What can go wrong with a model, or with the device that runs it."""

from dualplane.schemas.errors import DualplaneError, InvalidInput


class ModelError(InvalidInput):
    """A model cannot be loaded or run, or its options do not fit it."""


class DeviceFull(ModelError):
    """The GPU has too little memory left. It still works: unload another model, or run a smaller batch."""


class DeviceError(DualplaneError):
    """A device cannot be used: it did not start, or it has had a fault."""
