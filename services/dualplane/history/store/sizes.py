"""How many bytes each row is taken to need, with its indexes. The figures suit the database that needs more."""

from typing import Final

COUNT_BYTES: Final = 230
TRIMMED_ID_BYTES: Final = 200


def event_bytes(text_length: int) -> int:
    """`text_length` is that of its id and its details together."""
    return text_length + 280


def picture_bytes(image_bytes: int) -> int:
    return image_bytes + image_bytes // 20 + 1024
