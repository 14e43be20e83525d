"""Holds a lossless stream to a rate by starting its frames no faster. Pure."""

import math

_SLACK_S = 0.25


class TokenBucket:
    def __init__(self) -> None:
        self.fps = math.inf
        self._frames = 0.0
        self._asked_s = 0.0

    def has_slack(self, now_s: float) -> bool:
        if self.fps == math.inf:
            return True
        self._frames = min(self._frames + (now_s - self._asked_s) * self.fps, 1 + _SLACK_S * self.fps)
        self._asked_s = now_s
        return self._frames >= 1

    def pull(self) -> None:
        self._frames = max(self._frames - 1, 0.0)
