"""The settings that a video job runs with."""

from collections.abc import Sequence

from dualplane.policy.videos.notes import some_of
from dualplane.schemas.api.jobs import VideoRequest
from dualplane.schemas.control.jobs import Segment
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.spec import StreamSpec

_OF_THE_LIVE_SOURCE = {
    *("source", "username", "password", "transport", "verify_tls", "decode_on", "loop"),
    *("delivery", "deadline", "priority", "min_fps"),
}
"""Every other field decides a stream's results, so a new one is copied unless it is named here."""


def job_settings(request: VideoRequest, like: StreamSpec | None) -> StreamSpec:
    copied = like.model_dump(exclude=_OF_THE_LIVE_SOURCE) | {"fps": like.declared_fps} if like else {}
    return StreamSpec.model_validate(copied | request.model_dump(include={"model", "fps", "track"}, exclude_none=True))


def check_times_are_known(settings: StreamSpec, segments: Sequence[Segment]) -> None:
    """Or a schedule would go by when the job was submitted."""
    unknown = [each.name for each in segments if each.starts_at is None and not each.failure]
    if unknown and (zones := settings.scheduled_zones):
        cause = f"the zone {zones[0]} has a schedule, and the time of {some_of(unknown)} is not known"
        raise InvalidInput(f"{cause}; give it with --start")


def schedule_notes(settings: StreamSpec, timezone: str) -> list[str]:
    zones = settings.scheduled_zones
    return [f"nothing is counted outside the schedule of {some_of(zones)}, in {timezone} time"] if zones else []
