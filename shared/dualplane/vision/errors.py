"""What can go wrong between an image and its prediction."""

from dualplane.schemas.errors import DualplaneError, InvalidInput


class BadFrame(InvalidInput):
    """One image cannot be decoded. The others in its batch are not affected."""


class DecodingDeferred(BadFrame):
    """The image was not decoded, because the caller had too little time or memory left for it. It may be fine."""


class SlowImage(DecodingDeferred):
    """It needs more than the caller allows any one image."""


class IncompleteVideo(InvalidInput):
    """A video is cut off or damaged. Raised after the last frame that can be read, and says what is missing."""


class ModelError(InvalidInput):
    """A model cannot be loaded or run, or its options do not fit it."""


class DeviceFull(ModelError):
    """The GPU has too little memory left. It still works: unload another model, or run a smaller batch."""


class DeviceError(DualplaneError):
    """A device cannot be used: it did not start, or it has had a fault."""


def one_line(error: BaseException | str, limit: int = 240) -> str:
    """A library's message, fit to be quoted inside one of ours."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 3]} ... {text[-2 * limit // 3 :]}"
