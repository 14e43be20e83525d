"""Limits on what users send. docs/reference/limits.md lists them."""

from dualplane.schemas.errors import TooLarge

KIB = 1024
MIB = 1024 * KIB

MAX_FRAME_BYTES = 8 * MIB
MAX_FRAME_PIXELS = 50_000_000
MAX_FRAME_SIDE = 32_768
MAX_META_BYTES = 4 * KIB
MAX_META_DEPTH = 16
MAX_NAME_CHARACTERS = 100
MAX_SITE_BYTES = 4 * MIB
MAX_MODEL_BYTES = 2048 * MIB  # Protobuf's own limit, and so ONNX's.
MAX_VIDEO_BYTES = 16 * 1024 * MIB
MAX_TENANT_VIDEO_BYTES = 64 * 1024 * MIB
MAX_JOB_FILES = 12_000  # A week in files of a minute, and some to spare.
MAX_FILE_NAME_CHARACTERS = 400
MAX_CONTAINER_LOG_BYTES = 64 * MIB
MAX_WORK_BYTES = 32 * KIB
MAX_BUFFERED_BYTES = 64 * MIB  # Of one tenant's request bodies in a gateway's memory, and as much of its replies.
MAX_OPEN_JOBS = 1000


def format_size(size_bytes: int, space: str = " ") -> str:
    """In MiB or GiB. With no `space` it reads as in a site file."""
    mib = size_bytes / MIB
    return f"{mib:.0f}{space}MiB" if mib < 1024 else f"{mib / 1024:.1f}{space}GiB"


def check_frame_size(size_bytes: int) -> None:
    if size_bytes > MAX_FRAME_BYTES:
        raise TooLarge(f"a frame may have {MAX_FRAME_BYTES // MIB} MiB at most; shrink it or send it as JPEG")
