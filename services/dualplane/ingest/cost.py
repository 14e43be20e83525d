"""What reading a source costs. Pure."""

_WINDOW_S = 5.0


class CoreMeter:
    """Processor seconds a second, over the last whole window."""

    def __init__(self) -> None:
        self._start: tuple[float, float] | None = None
        self._cores: float | None = None

    def cores(self, cpu_s: float, now_s: float, *, reading: bool) -> float | None:
        """The figure stands while the source is down, so that its room is still there when it returns."""
        if not reading or self._start is None:
            self._start = (cpu_s, now_s) if reading else None
        elif now_s - self._start[1] >= _WINDOW_S:
            self._cores = round((cpu_s - self._start[0]) / (now_s - self._start[1]), 4)
            self._start = (cpu_s, now_s)
        return self._cores
