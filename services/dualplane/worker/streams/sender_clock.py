"""Reads a producer's time stamps on the worker's clock, even when one of the two clocks is wrong. Pure."""

from collections import deque

_WINDOW_S = 30.0


class SenderClock:
    """Takes the quickest recent arrival as instant, so that whatever is slower counts as waiting.

    The window moves with the producer's clock, so that a worker that was frozen still knows
    how old the frames are that it wakes up to.
    """

    def __init__(self, assumed_offset_s: float) -> None:
        """The assumption holds until a frame arrives that did not have to wait for us."""
        self.offset_s = assumed_offset_s
        self._lags: deque[tuple[float, float]] = deque()
        """Each `(sent_at, lag)` that could yet become the window's least."""

    def observe(self, sent_at: float, arrived_s: float) -> None:
        lag_s = arrived_s - sent_at
        while self._lags and self._lags[-1][1] >= lag_s:
            self._lags.pop()
        # One sample a second is enough to follow a drift, and bounds the window's size.
        if not self._lags or abs(sent_at - self._lags[-1][0]) >= 1:
            self._lags.append((sent_at, lag_s))
        while abs(sent_at - self._lags[0][0]) > _WINDOW_S:
            self._lags.popleft()
        self.offset_s = self._lags[0][1]
