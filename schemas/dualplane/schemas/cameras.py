"""How a stream's source is read."""

from pydantic import Field

from dualplane.schemas.codec import Value
from dualplane.schemas.secrets import Secret


class SourceOptions(Value):
    source: str | None = Field(None, repr=False)
    """A camera's URL, a USB device, a video file or a folder of images. Without it, a producer pushes the frames."""
    username: str | None = None
    password: Secret | None = Field(None, repr=False)
