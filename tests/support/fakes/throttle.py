"""What makes a producer ignore backpressure."""

from dualplane.policy.streams.overload import Throttle


class NeverThrottles(Throttle):
    def admits(self, now_s: float) -> bool:
        return True
