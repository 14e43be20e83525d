"""Which frames of a live camera to keep. Pure."""


class Pacer:
    """Goes by arrival, so that timestamps that reset, jump or run out of order can cost no frame.

    Unused time is saved up for a second, so that frames that arrive in a bunch are kept too.
    """

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._credit = 1.5
        self._last_s: float | None = None

    def keeps(self, now_s: float) -> bool:
        if self._fps is None:
            return True
        if self._last_s is not None:
            self._credit = min(self._credit + (now_s - self._last_s) * self._fps, max(2.0, self._fps))
        self._last_s = now_s
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
