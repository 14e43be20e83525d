"""The page's own files. They hold nothing of the cluster, and are all that is served without a token."""

import functools
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' blob:",  # An event's picture needs the token, so a script fetches it.
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses to parse text as HTML.
    "trusted-types 'none'",
)


class PageFile(NamedTuple):
    """One static file, ready to be sent."""

    body: bytes
    media_type: str
    headers: dict[str, str]


@functools.cache
def page_files() -> dict[str, PageFile]:
    """By path."""
    files = {}
    for path, file in _files_in(resources.files(__package__).joinpath("static"), "/dashboard/static"):
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            body = file.read_bytes()
            headers = {
                "Content-Security-Policy": "; ".join(_POLICY),
                "X-Content-Type-Options": "nosniff",
                "Referrer-Policy": "no-referrer",
                "Cache-Control": "no-cache",
                "ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"',
            }
            files["/" if file.name == "index.html" else path] = PageFile(body, media_type, headers)
    return files


def _files_in(folder: Traversable, path: str) -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files_in(entry, f"{path}/{entry.name}")
        else:
            yield f"{path}/{entry.name}", entry
