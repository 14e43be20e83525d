"""Which images container jobs may use."""

from collections.abc import Iterable


def is_allowed(image: str, patterns: Iterable[str]) -> bool:
    """A pattern is an image as users must write it, or the start of one and then `*`."""
    is_plain = ".." not in image.split("/")
    return is_plain and any(image.startswith(each[:-1]) if each.endswith("*") else image == each for each in patterns)
