"""How a stream's source is read, and how a camera's URL is taken apart and shown."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import quote, unquote

from pydantic import Field, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.site.secrets import Secret
from dualplane.schemas.units import Fraction, Seconds

CameraState = Literal["connecting", "online", "silent", "frozen", "unauthorized", "unreachable", "unreadable"]
DecodeOn = Literal["auto", "cpu", "cuda", "qsv"]
Polygon = tuple[tuple[float, ...], ...]
"""Corners, from 0, 0 at the top left to 1, 1."""

CAMERA_MAX_SIDE = 1280
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]*)://(.*?)\s*", re.IGNORECASE | re.DOTALL)
_MISTYPED_URL = re.compile(r"\s*((rt[sm]ps?|https?)(:|;?//)|[^/\s:]+:\S*@)", re.IGNORECASE)
_USB = re.compile(r"/dev/(video\d+|v4l/by-(id|path)/[^/]+)")
_PLACE = re.compile(r"(?P<host>\[[0-9a-f:.]+(%\w+)?\]|[\w-]+(\.[\w-]+)*\.?)(:(?P<port>\d{1,5}))?([/?].*)?", re.I)
_ADDRESS = re.compile(r"\[.*|\d+(\.\d+){3}|localhost")
# The three dots stand for a path that is stored encrypted.
_VIDEO_PATH = r"flv|m3u8?|m2?ts|ts|mp4|mkv|webm|asf|h26[45]|\.\.\."
_VIDEO_OVER_HTTP = re.compile(rf"https?://[^/?]*(?=/)[^?]*[./]({_VIDEO_PATH})(\?.*)?", re.IGNORECASE)
_LOGIN_FIELD = re.compile(r"\{(username|password)\}")
_USE_THE_FIELDS = "take the login out of the URL, and use username: and password:"


class MotionOptions(Value):
    """How motion is noticed."""

    sensitivity: Fraction = 0.5
    """Higher notices smaller and fainter changes."""
    recheck: Annotated[Seconds, Field(le=3600)] = 5.0
    """A frame is run at least this often, whatever moves."""
    keyframes: bool = False
    """While nothing moves, decode only a camera's keyframes. What comes and goes between two of them is missed."""


class SourceOptions(Value):
    """Where a stream's frames come from, and how they are read."""

    source: str | None = Field(None, repr=False)
    """A camera's URL, a USB device, a video file or a folder of images. Without it, a producer pushes the frames."""
    username: str | None = None
    password: Secret | None = Field(None, repr=False)
    transport: Literal["tcp", "udp"] = "tcp"
    """How RTSP carries the video."""
    verify_tls: bool = True
    """Whether the certificate of an `rtsps`, `rtmps` or `https` camera must be trusted."""
    max_side: Annotated[int, Field(ge=32, le=16384)] | None = None
    """Frames are shrunk to this longest side. By default they are to what the stream's stages need."""
    motion: bool | MotionOptions = False
    """Run the model only on frames in which something moves. The others are `still`."""
    decode_on: DecodeOn = "auto"
    """What decodes a camera's video. `auto` takes a GPU where there is one."""

    @property
    def motion_options(self) -> MotionOptions | None:
        return MotionOptions() if self.motion is True else self.motion or None

    @property
    def motion_masks(self) -> tuple[Polygon, ...]:
        """Where motion does not count. Only a stream has masks."""
        return ()

    @property
    def has_login_in_query(self) -> bool:
        """Whether the source says where the login goes, with `{username}` or `{password}`."""
        return "://" in (self.source or "") and bool(_LOGIN_FIELD.search(self.source or ""))

    @property
    def url(self) -> str:
        """The source as the camera is asked for it. A `#` in it belongs to a password."""
        # Only what must be is escaped, because some cameras do not undo it.
        filled = _LOGIN_FIELD.sub(
            lambda key: quote(str(getattr(self, key[1]) or ""), "!$'()*,/:=?@"), self.source or ""
        )
        return filled if filled.startswith("rtsp") else filled.replace("#", "%23")

    @model_validator(mode="after")
    def _has_the_login_that_it_names(self) -> Self:
        for key in _LOGIN_FIELD.findall(self.source or "") if self.has_login_in_query else ():
            if getattr(self, key) is None:
                raise ValueError(f"the source has {{{key}}} in it, but there is no {key}; add one")
        return self

    @model_validator(mode="after")
    def _can_use_hardware(self) -> Self:
        if self.decode_on not in ("auto", "cpu") and not is_video_camera(self.source or ""):
            raise ValueError(f"only a camera's video can be decoded on {self.decode_on}; leave out decode_on")
        return self

    @model_validator(mode="before")
    @classmethod
    def _move_login_out_of_url(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(source := fields.get("source"), str):
            return fields
        if not (url := _URL.fullmatch(source)):
            if _MISTYPED_URL.match(source):
                raise ValueError("the source looks like a mistyped URL; write it as rtsp://HOST/PATH")
            return fields
        if (scheme := url[1].lower()) not in _SCHEMES:
            raise ValueError(f"a source's URL must start with {'://, '.join(_SCHEMES)}://; or give a path")
        login, place = _split_login(url[2], has_password=fields.get("password") is not None)
        username, _, password = login.partition(":")
        moved = {"source": f"{scheme}://{place}"}
        for key, text in (("username", username), ("password", password)):
            if text:
                moved[key] = _unescaped(text)
                if fields.get(key) not in (None, moved[key]):
                    raise ValueError(f"the {key} is given both in the URL and by itself; remove the one in the URL")
        return fields | moved


def is_camera(source: str) -> bool:
    url = _URL.fullmatch(source)
    return url[1].lower() in _SCHEMES if url else bool(_USB.fullmatch(source))


def is_video_camera(source: str) -> bool:
    """As opposed to one that sends images, as far as the URL tells."""
    return is_camera(source) and (not source.startswith("http") or bool(_VIDEO_OVER_HTTP.fullmatch(source)))


def redact_source(source: str) -> str:
    """Safe to print: without a login, a query, a stream key, or the settings that some cameras take in their path."""
    if not (url := _URL.fullmatch(source)):
        return "..." if _MISTYPED_URL.match(source) else source
    try:
        place = _split_login(url[2], has_password=False).place
    except ValueError:
        return f"{url[1]}://..."
    if url[1].lower().startswith("rtmp") or _VIDEO_OVER_HTTP.fullmatch(f"{url[1]}://{place}"):
        place = re.sub(r"(?<=/).+", "...", place)  # Any part of the path may be the key.
    plain = re.sub(r"(\?|(?<=/)[^/?]*[=@:&;]).*", lambda cut: "?..." if cut[1] == "?" else "...", place)
    return f"{url[1]}://{plain}"


class _UrlSplit(NamedTuple):
    login: str
    place: str


def _split_login(rest: str, *, has_password: bool) -> _UrlSplit:
    """People paste passwords unescaped, so any `@` may be the one that ends the login."""
    ends = [at for at, character in enumerate(rest) if character == "@"]
    splits = [_UrlSplit("", rest), *(_UrlSplit(rest[:at], rest[at + 1 :]) for at in ends)]
    splits = [split for split in splits if _is_possible(split)]
    if not splits:
        raise ValueError("the URL has no valid host and port, or has a space or a '#'; write rtsp://HOST:PORT/PATH")
    likeliest = max(_host_score(split) for split in splits)
    best = [split for split in splits if _host_score(split) == likeliest]
    # In `//cam:80/still?user=me@example.org`, the likeliest host is not the camera, and must not get a login.
    may_be_in_query = best[0] != splits[0] and likeliest == 1 and re.search(r"\?.*=", best[0].login)
    if len(best) == 1 and not may_be_in_query:
        return best[0]
    if has_password and not splits[0].login:
        return splits[0]
    raise ValueError(f"it is not clear where the URL's password ends; {_USE_THE_FIELDS} (an @ in a path is %40)")


def _is_possible(split: _UrlSplit) -> bool:
    place = _PLACE.fullmatch(split.place)
    if not place or not 0 < int(place["port"] or 1) < 2**16 or not split.place.isprintable():
        return False
    # A fragment means nothing to a camera, so a '#' is part of a password, or of the query that holds one.
    return not re.search(r"[# ]", split.place.partition("=")[0]) and not re.match(r"[^:]*[/?]", split.login)


def _host_score(split: _UrlSplit) -> int:
    place = _PLACE.fullmatch(split.place)
    host = place["host"] if place else ""
    return 2 if _ADDRESS.fullmatch(host) else int("." in host)


def _unescaped(text: str) -> str:
    """Text that no encoder could have written is taken as it stands."""
    plain = unquote(text)
    if plain == text or re.search(r"%(?![0-9a-fA-F]{2})", text) or "\ufffd" in plain or not plain.isprintable():
        return text
    if re.search(r"[#/?@]", text):
        raise ValueError(f"the URL's login is only partly percent-encoded; {_USE_THE_FIELDS}")
    return plain
