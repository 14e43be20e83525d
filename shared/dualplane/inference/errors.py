"""What can go wrong with the device that runs a model."""

from dualplane.schemas.errors import DualplaneError
from dualplane.vision.errors import ModelError


class DeviceFull(ModelError):
    """The GPU has too little memory left. It still works: unload another model, or run a smaller batch."""


class DeviceError(DualplaneError):
    """A device cannot be used: it did not start, or it has had a fault."""
