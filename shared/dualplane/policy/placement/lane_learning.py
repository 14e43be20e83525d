"""Learns what a lane really carries, from speed tests and from pings that wait behind frames."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT, NOTABLE_BYTES_PER_S, PAYLOAD_SHARE, LaneCapacity
from dualplane.schemas.limits import KIB

MOST_TESTED_BYTES_PER_S = 150 * BYTES_PER_MEGABIT
"""A speed test is too short to tell faster links apart."""
TEST_SIZES_BYTES = (32 * KIB, 128 * KIB, 512 * KIB)

_ALIKE = 0.75
_NEARLY = 0.9
_AS_STATED = 0.83  # Headers, and what a test may be off by.
_NOTABLE_DELAY_S = 0.05
_LEAST_SAMPLES = 2
_FULL_FOR_S = 5.0
_FORGET_S = 600.0

_BUSY = (0.3, 0.75)  # Beyond it, a test would itself make frames late.
_TEST_BUSY_S, _TEST_IN_DOUBT_S, _TEST_IN_USE_S, _TEST_IDLE_S = 2.5, 5.0, 30.0, 55.0
_FIRST_RETEST_S = 0.25
_LONGEST_TEST_S = 0.3
_LEAST_TRICKLE_S = 0.015
_LEAST_TRICKLE_ROUND_TRIPS = 6
_LEAST_STEPS = 4
_LARGEST_STEP_BYTES = 48 * KIB  # Less than a socket's buffer or window lets through at once.


class ByteCounts(NamedTuple):
    """The kernel's counts at one moment of a speed test, since it began."""

    at_s: float
    of_test: int
    of_lane: int
    """Includes the test."""


class SpeedTest(NamedTuple):
    """How quickly one message crossed a link, together with whatever else the lane carried."""

    bytes_per_s: float
    is_limit: bool
    """The link held it back. Otherwise the link carries at least this much."""

    def allows(self, size_bytes: int, echo_s_per_byte: float) -> bool:
        """Whether a larger message is needed, and would not hold up frames for long.

        It also crosses the link the other way, which may be far slower. The time there and back shows that.
        """
        is_brief = size_bytes * echo_s_per_byte <= 2 * _LONGEST_TEST_S
        return not self.is_limit and is_brief and size_bytes <= _LONGEST_TEST_S * self.bytes_per_s


def read_speed_test(counts: Sequence[ByteCounts], size_bytes: int, round_trip_s: float) -> SpeedTest:
    """A slow link makes a message trickle. A stall at either end makes it late, but then it comes in lumps."""
    # The first quarter may be a shaper's burst, and the first few round trips are TCP's slow start.
    midway = [each for each in counts if size_bytes / 4 <= each.of_test < size_bytes]
    steps = [(new.of_lane - old.of_lane, new.at_s - old.at_s) for old, new in itertools.pairwise(midway)]
    small = [(count, took_s) for count, took_s in steps if count <= _LARGEST_STEP_BYTES]
    trickled, trickled_s = sum(count for count, _ in small), sum(took_s for _, took_s in small)
    if (
        sum(count > 0 for count, _ in small) >= _LEAST_STEPS
        and trickled >= size_bytes / 3
        and trickled_s >= max(_LEAST_TRICKLE_S, _LEAST_TRICKLE_ROUND_TRIPS * round_trip_s)
    ):
        return SpeedTest(trickled / trickled_s, is_limit=True)
    before = max((each for each in counts if each.of_test < size_bytes / 4), default=counts[0])
    after = next((each for each in counts if each.of_test >= size_bytes), counts[-1])
    return SpeedTest((after.of_lane - before.of_lane) / max(after.at_s - before.at_s, 1e-6), is_limit=False)


class CapacityLearner:
    """Learns what a link really carries: from speed tests, and from what passes while a ping waits behind frames.

    A ping also waits for a busy processor. So one that makes the link look slower than its last test only asks for
    another test.
    """

    def __init__(self, stated: float | None = None) -> None:
        self.stated = stated
        """The lane's `mbps`, or its interface's speed, in bytes a second."""
        self.delay_s = 0.0
        self._samples: deque[float] = deque(maxlen=5)
        """Infinite for a test that found no limit."""
        self._sampled_s = self._queued_s = self._tested_s = self._doubted_s = -math.inf
        self._tested_bytes_per_s = 0.0
        self._carried_bytes_per_s = 0.0
        self._retest_s = 0.0
        """Infinite while the last test bears out what is believed."""

    @property
    def bytes_per_s(self) -> float | None:
        """None while the stated speed stands."""
        found = self._median
        is_as_stated = self.stated and _AS_STATED * self.stated <= found <= self.stated / PAYLOAD_SHARE
        return None if is_as_stated or found == math.inf else found

    def note(
        self,
        *,
        delay_s: float,
        meanwhile_bytes_per_s: float,
        carried_bytes_per_s: float,
        now_s: float,
        waited_s: float = 0.0,
    ) -> None:
        """Once a second. A ping behind frames took `delay_s` longer than one on an idle connection, and `waited_s`
        longer than on an idle lane. Only the latter has the queue in a switch, but it also has every stall."""
        self._carried_bytes_per_s, waited_s = carried_bytes_per_s, max(waited_s, delay_s)
        is_plausible = meanwhile_bytes_per_s >= _ALIKE * self._tested_bytes_per_s
        if meanwhile_bytes_per_s >= _ALIKE * self._believed:
            self.delay_s = waited_s
            if waited_s > _NOTABLE_DELAY_S and carried_bytes_per_s > _NEARLY * self._believed:
                self._queued_s = now_s
        else:
            self.delay_s = delay_s if is_plausible else delay_s * meanwhile_bytes_per_s / self._tested_bytes_per_s
            if waited_s > _NOTABLE_DELAY_S:
                self._doubted_s = now_s
        if delay_s > _NOTABLE_DELAY_S and is_plausible and meanwhile_bytes_per_s > NOTABLE_BYTES_PER_S:
            self._add(meanwhile_bytes_per_s, now_s)
            self._queued_s = now_s
        elif carried_bytes_per_s > self._believed:
            if carried_bytes_per_s * _NEARLY > self._believed:
                self._doubted_s = now_s
            self._add(carried_bytes_per_s, now_s)
        elif now_s - self._sampled_s > _FORGET_S:
            self._samples.clear()

    def is_test_due(self, now_s: float) -> bool:
        """An idle lane that is as fast as it states is tested only at first."""
        since_s = now_s - self._tested_s
        if since_s >= self._retest_s:
            return True
        # Once a link that slows down is full, it is too late to move streams off it without loss.
        use = self._carried_bytes_per_s / self._believed
        if _BUSY[0] < use < _BUSY[1] and self._believed < MOST_TESTED_BYTES_PER_S:
            return since_s >= _TEST_BUSY_S
        if self._doubted_s > self._tested_s:
            return since_s >= _TEST_IN_DOUBT_S
        if self._carried_bytes_per_s:
            return since_s >= _TEST_IN_USE_S and not self.is_full(now_s)
        return since_s >= _TEST_IDLE_S and self.bytes_per_s is not None

    def note_test(self, test: SpeedTest | None, now_s: float) -> None:
        """None if it failed. Until one bears out what is believed, more follow, with ever longer pauses."""
        self._tested_s, self._tested_bytes_per_s = now_s, test.bytes_per_s if test else 0.0
        if test and self._weigh(test, now_s):
            self._retest_s = math.inf
        elif test and test.is_limit and len(self._samples) < _LEAST_SAMPLES:
            self._retest_s = _FIRST_RETEST_S
        else:
            self._retest_s = 2 * self._retest_s if 0 < self._retest_s < math.inf else _FIRST_RETEST_S

    def is_full(self, now_s: float) -> bool:
        return now_s - self._queued_s < _FULL_FOR_S

    def for_balancing(self, connections: int, now_s: float) -> LaneCapacity:
        learned, shown = self.bytes_per_s, max(self._tested_bytes_per_s, self._carried_bytes_per_s)
        return LaneCapacity(learned or self.stated, connections, self.is_full(now_s), shown, learned is not None)

    @property
    def _median(self) -> float:
        if len(self._samples) < _LEAST_SAMPLES:
            return math.inf
        # No more than the last two, so that it keeps up with a link that slows down bit by bit.
        return min(statistics.median_high(self._samples), max(self._samples[-2], self._samples[-1]))

    @property
    def _believed(self) -> float:
        return self.bytes_per_s or self.stated or math.inf

    def _weigh(self, test: SpeedTest, now_s: float) -> bool:
        """Returns whether the test and the belief now agree."""
        # Some links let a burst through, so a test never raises a lane above what it states.
        found = min(test.bytes_per_s, max(self.stated or math.inf, self.bytes_per_s or 0.0))
        if test.is_limit:
            self._add(found, now_s)
            return _agree(found, self._believed) and found >= _AS_STATED * self._believed
        if self._believed < min(found, MOST_TESTED_BYTES_PER_S):
            self._add(found if found < MOST_TESTED_BYTES_PER_S else math.inf, now_s)
            return False
        return found >= _ALIKE * min(self._believed, MOST_TESTED_BYTES_PER_S)

    def _add(self, bytes_per_s: float, now_s: float) -> None:
        """Two in a row that agree outvote all that came before."""
        if self._samples and _agree(last := self._samples[-1], bytes_per_s) and not _agree(self._median, bytes_per_s):
            self._samples = deque([last], self._samples.maxlen)
        self._samples.append(bytes_per_s)
        self._sampled_s = now_s


def _agree(one: float, other: float) -> bool:
    return min(one, other) >= _ALIKE * max(one, other)
