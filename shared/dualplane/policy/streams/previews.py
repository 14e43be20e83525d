"""Which streams someone is watching, as a worker knows it."""

from typing import NamedTuple

from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.previews import FORMATS, WATCH_LEASE_S, PreviewFormat, WatchPreviews


class PreviewRequest(NamedTuple):
    """Who wants previews of a stream, in the largest format that any of them asked for."""

    keys: list[str]
    format: PreviewFormat


class Watches:
    """Who watches which streams. Each is a lease, so previews end by themselves when their gateway is gone."""

    def __init__(self) -> None:
        self._leases: dict[tuple[str, str], tuple[WatchPreviews, float]] = {}

    def renew(self, watch: WatchPreviews, now_s: float) -> None:
        self._leases[watch.key, watch.tenant] = (watch, now_s + WATCH_LEASE_S)

    def requests(self, now_s: float) -> dict[str, PreviewRequest]:
        """By stream."""
        self._leases = {holder: lease for holder, lease in self._leases.items() if lease[1] > now_s}
        found: dict[str, PreviewRequest] = {}
        for watch, _ in self._leases.values():
            for stream, size in watch.streams.items():
                if tenant_of(stream) == watch.tenant:
                    keys, largest = found.get(stream, ([], FORMATS[size]))
                    found[stream] = PreviewRequest([*keys, watch.key], max(largest, FORMATS[size]))
        return found
