"""The settings that a video job runs with."""

from dualplane.schemas.api.jobs import VideoRequest
from dualplane.schemas.site.spec import StreamSpec

_OF_THE_LIVE_SOURCE = {
    *("source", "username", "password", "transport", "verify_tls", "decode_on", "loop"),
    *("delivery", "deadline", "priority", "min_fps"),
}
"""Every other field decides a stream's results, so a new one is copied unless it is named here."""


def job_settings(request: VideoRequest, like: StreamSpec | None) -> StreamSpec:
    copied = like.model_dump(exclude=_OF_THE_LIVE_SOURCE) | {"fps": like.declared_fps} if like else {}
    return StreamSpec.model_validate(copied | request.model_dump(include={"model", "fps", "track"}, exclude_none=True))
