"""What can be wrong with an image or a video."""

from dualplane.schemas.errors import InvalidInput


class BadFrame(InvalidInput):
    """One image cannot be decoded. The others in its batch are not affected."""


class DecodingDeferred(BadFrame):
    """The image was not decoded, because the caller had too little time or memory left for it. It may be fine."""


class SlowImage(DecodingDeferred):
    """It needs more than the caller allows any one image."""


class IncompleteVideo(InvalidInput):
    """A video is cut off or damaged. Raised after the last frame that can be read, and says what is missing."""
