"""Adds an event's picture to its message, as a signed link or as the JPEG itself.

That happens at each try, so a link is new when it arrives, and neither a link nor a JPEG is ever stored.
"""

import asyncio
import base64
import json
import math
import re
from dataclasses import replace
from typing import Any, Protocol
from urllib.parse import urlsplit

from dualplane.outputs.sink import TRIES_IF_BROKEN, OutputMessage, SendFailed, Sink, compact_json
from dualplane.outputs.stats import OutputStats
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api.picture_links import picture_link
from dualplane.schemas.errors import DualplaneError, NotFound, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.outputs import OutputSpec

_WAIT_S = 1.0
"""For a picture that its alarm has overtaken."""
_TIMEOUT_S = 1.5
_SLOW_S = 0.3
_PROBE_PERIOD_S = 2.0
_REFUSALS_WITH_JPEG = 2
"""For an endpoint that fails without saying why. One such failure may be chance."""
_PICTURE_ID = re.compile("[0-9a-f]{32}")

_NO_KEY = (
    "its alarms go without pictures, because the outputs service lacks a key; "
    "restart it with the gateway's DUALPLANE_HISTORY_KEY"
)
_NO_ADDRESS = (
    "its links to pictures lack the gateway's address; "
    "set DUALPLANE_PUBLIC_URL for the outputs service, or give the output `picture: inline` or `picture: none`"
)
_NO_JPEG = "its alarms go with the link alone, because "
_SLOW = "the history service is slow; see `dualplane status --problems`"
_BEHIND = "the history service lacks their pictures; see `dualplane status --problems`, and the tenant's retention"


class PictureSource(Protocol):
    """The history service."""

    async def picture(self, tenant: str, picture: str, *, wait_s: float = 0.0) -> bytes: ...


class PictureFetcher:
    """Fetches pictures for all outputs. Once the history is down or slow, only a probe waits for it, and no alarm."""

    def __init__(self, history: PictureSource) -> None:
        self._history = history
        self._outage: str | None = None
        self._failed = asyncio.Event()
        self._last_wanted = ("", "")
        self._slow_ended_s = -math.inf

    async def fetch(self, tenant: str, picture: str) -> bytes:
        """Raises `Unavailable`."""
        self._last_wanted = (tenant, picture)
        if self._outage:
            raise Unavailable(self._outage)
        began_s = now_s()
        try:
            return await self._ask(tenant, picture, _WAIT_S, _TIMEOUT_S)
        except NotFound:
            raise Unavailable(_BEHIND) from None
        except DualplaneError as error:
            self._stop_asking(str(error))
            raise Unavailable(str(error)) from None
        finally:
            if now_s() - began_s > _SLOW_S:
                if 0 <= began_s - self._slow_ended_s < _WAIT_S:  # Twice running: alarms are queuing up behind it.
                    self._stop_asking(_SLOW)
                self._slow_ended_s = now_s()

    async def run(self) -> None:
        while True:
            await self._failed.wait()
            wanted = self._last_wanted
            await asyncio.sleep(_PROBE_PERIOD_S)
            try:
                await self._ask(*wanted, wait_s=0.0, timeout_s=_SLOW_S)
            except NotFound:
                if wanted != self._last_wanted:  # It is catching up, and would make each alarm wait in vain.
                    self._outage = _BEHIND
                    continue
            except DualplaneError as error:
                self._outage = str(error)
                continue
            self._outage = None
            self._failed.clear()

    async def _ask(self, tenant: str, picture: str, wait_s: float, timeout_s: float) -> bytes:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._history.picture(tenant, picture, wait_s=wait_s)
        except TimeoutError:
            raise Unavailable(_SLOW) from None

    def _stop_asking(self, why: str) -> None:
        self._outage = self._outage or why
        self._failed.set()


def link_start(public_url: str | None) -> str:
    """Empty if the gateway's address is not known. A link is then a path, which its receiver can complete."""
    return public_url if public_url and urlsplit(public_url).hostname not in ("0.0.0.0", "::") else ""


class PictureSink:
    """Adds the pictures to each message, and passes it on. No alarm is lost for the sake of its picture."""

    def __init__(
        self, sink: Sink, spec: OutputSpec, stats: OutputStats, keys: Keys, start: str, fetcher: PictureFetcher
    ) -> None:
        self._sink = sink
        self._spec = spec
        self._stats = stats
        self._keys = keys
        self._start = start
        self._fetcher = fetcher
        self._tenant = tenant_of(stats.output)
        self._refused = ("", 0)
        """The last message that was refused with its JPEG, and how often."""

    @property
    def problem(self) -> str | None:
        return self._sink.problem

    async def run(self) -> None:
        await self._sink.run()

    async def send(self, message: OutputMessage) -> None:
        fields = json.loads(message.body) if b'"picture":' in message.body else {}
        events = [each for each in fields.get("events", [fields]) if _PICTURE_ID.fullmatch(each.get("picture", ""))]
        if not events:
            await self._sink.send(message)
            return
        if (key := self._keys.link_key()) is None:
            await self._sink.send(message)
            self._stats.note_picture(_NO_KEY)
            return
        if self._spec.picture != "none":
            expires = math.ceil(wall_s() + self._spec.link_expires)
            for event in events:
                event["picture_url"] = picture_link(self._start, key, self._tenant, event["picture"], expires)
        linked = replace(message, body=compact_json(fields))
        problem = _NO_ADDRESS if self._spec.picture == "link" and not self._start else None
        if self._spec.picture == "inline" or self._spec.picture_topic:
            if (why_not := await self._send_with_jpeg(linked, fields, events[0])) is None:
                self._stats.note_picture(problem)
                return
            problem = _NO_JPEG + why_not
        await self._sink.send(linked)
        self._stats.note_picture(problem)

    async def _send_with_jpeg(self, linked: OutputMessage, fields: dict[str, Any], event: dict[str, Any]) -> str | None:
        """Returns why not, if the message is to go without it."""
        try:
            jpeg = await self._fetcher.fetch(self._tenant, event["picture"])
        except Unavailable as error:
            return str(error)
        if self._spec.picture == "inline":
            event["picture_jpeg"] = base64.b64encode(jpeg).decode()
        try:
            await self._sink.send(replace(linked, body=compact_json(fields), jpeg=jpeg))
        except SendFailed as failure:
            if failure.tries is None or failure.wait_s:
                raise
            refusals = 1 + (self._refused[1] if self._refused[0] == linked.id else 0)
            self._refused = (linked.id, refusals)
            if failure.tries == TRIES_IF_BROKEN and refusals < _REFUSALS_WITH_JPEG:
                raise
            return f"the endpoint refuses the JPEG: {failure}"
        return None
