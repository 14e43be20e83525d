"""Samples a camera's packets as they arrive, and decodes only those that a sampled frame depends on."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.media.cameras.capture import CapturedFrame
from dualplane.media.cameras.decoder import PacketDecoder, VideoPacket
from dualplane.media.cameras.nal import PacketRole
from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.sampling import ArrivalSampler

_MOST_PACKETS = 240  # Under what a `CameraBuffer` takes at once.
_MOST_BYTES = 16 * 2**20
_MOST_WAIT_S = 5.0  # Well under the time after which a stream counts as idle.
_CATCH_UP_SPEED = 2  # In a burst, frames would wait at the worker until they were late.
_MOST_OWED = 8
_KEY_CHECK_S = 0.5
_JITTER_FRAMES = 0.25
_DRAIN_STEP_S = 0.001  # Only to keep their times in order.


class ArrivedFrame(NamedTuple):
    """A frame that was sampled, or that may show whether the camera is frozen."""

    capture: CapturedFrame | None
    """None for a sampled frame between two keyframes that show the same. It counts as `still`."""
    arrived_s: float
    is_sampled: bool


@dataclass(slots=True)
class _HeldPacket:
    packet: VideoPacket
    arrived_s: float
    is_sampled: bool
    """The frame that comes out for it is. With B-frames that is not its own."""
    was_shown: bool = False
    """It is a keyframe that has been decoded alone."""


class PacketQueue:
    """Holds the packets that may never have to be decoded, until that is known.

    A group is the packets from one `START` to the next. Those that a coming sample is expected to need are decoded on
    arrival, so that it is not delayed. Should the expectation be wrong, the others are still there.
    """

    def __init__(self, decoder: PacketDecoder, sampler: ArrivalSampler, gate: MotionGate | None = None) -> None:
        """With `gate`, only keyframes are decoded while it is resting. The caller shows it the sampled frames."""
        self._decoder = decoder
        self._sampler = sampler
        self._gate = gate
        self._held: deque[_HeldPacket] = deque()
        self._held_bytes = 0
        self._owed = 0
        """Samples whose packets have gone into the decoder, and for which no frame has come out yet."""
        self._shown_keys = 0
        """Keyframes in the decoder that were shown before, and must not pass for a frozen camera's repeats."""
        self._has_key = self._skips_to_keys = self._is_catching_up = False
        self._started_s = self._checked_s = -math.inf
        self._packets = 0
        """Both of the present group."""
        self._group_s, self._group_packets = math.inf, 0
        """Both of the last whole group."""

    def lead_in(self, packets: Sequence[VideoPacket], now_s: float) -> None:
        """Brings the decoder to where an earlier connection left it, with the frames that had not come out yet."""
        self._has_key |= bool(packets)
        waiting = len(packets) - sum(len(self._decoder.decode(each)) for each in packets)
        self._owed += sum(self._sampler.keeps(now_s) for _ in range(min(waiting, self._decoder.lag)))

    def add(self, packet: VideoPacket, now_s: float) -> Iterator[ArrivedFrame]:
        self._has_key = self._has_key or packet.is_keyframe
        if not (self._has_key and packet.size):
            return
        if (role := self._decoder.role(packet)) is PacketRole.START:
            self._measure_group(now_s)
        self._packets += 1
        held = _HeldPacket(packet, now_s, self._sampler.keeps(now_s))
        if role is PacketRole.START:
            yield from self._start_group(held)
        # A frame that is reordered comes out a packet before the last that the decoder's lag allows.
        if role is not PacketRole.DISPOSABLE or self._is_due(held, self._decoder.lag - self._is_reordered):
            self._held.append(held)
            self._held_bytes += packet.size
        is_full = len(self._held) > _MOST_PACKETS or self._held_bytes > _MOST_BYTES
        if self._skips_to_keys and (is_full or now_s - self._started_s > _MOST_WAIT_S):
            self._skips_to_keys, self._is_catching_up = False, True
        if not self._skips_to_keys and (is_full or self._is_catching_up or self._is_group_needed(held)):
            yield from self._decode_held(_CATCH_UP_SPEED if self._is_catching_up else math.inf)

    def finish(self) -> Iterator[ArrivedFrame]:
        """The sampled frames that are still held, for when no more packets come."""
        if self._skips_to_keys or self._is_catching_up:
            self._skips_to_keys = False
            yield from self._decode_held(math.inf)

    def drain(self, now_s: float) -> Iterator[ArrivedFrame]:
        """As `finish`, and then the frames that B-frames or threads keep in the decoder. No packet may follow."""
        yield from self.finish()
        for number, capture in enumerate(self._decoder.drain()[: self._owed] if self._owed else ()):
            yield ArrivedFrame(capture, now_s + number * _DRAIN_STEP_S, is_sampled=True)

    @property
    def _is_reordered(self) -> bool:
        return self._decoder.reorder_depth > 0

    def _measure_group(self, now_s: float) -> None:
        if self._started_s > -math.inf:
            self._group_s, self._group_packets = now_s - self._started_s, self._packets
            if not self._decoder.lag:
                self._sampler.align(now_s, self._group_s, self._group_packets)
        self._started_s, self._packets = now_s, 0

    def _is_due(self, newest: _HeldPacket, packets: int) -> bool:
        """Whether it, or one of so many after it, may be sampled."""
        if newest.is_sampled or self._owed or not self._group_packets:
            return True
        within_s = (packets + _JITTER_FRAMES) * self._group_s / self._group_packets
        return packets > 0 and self._sampler.due_s <= newest.arrived_s + within_s

    def _is_group_needed(self, newest: _HeldPacket) -> bool:
        to_come = self._group_packets - self._packets
        return to_come < 0 or self._is_due(newest, to_come + self._decoder.lag)

    def _start_group(self, key: _HeldPacket) -> Iterator[ArrivedFrame]:
        if self._is_catching_up:
            return
        gate, lag = self._gate, self._decoder.lag
        if gate and (self._skips_to_keys or (gate.is_resting(key.arrived_s) and self._group_s <= _MOST_WAIT_S)):
            yield from self._compare_key(key, gate)
        elif not self._is_group_needed(key) and key.arrived_s - self._checked_s >= _KEY_CHECK_S:
            self._drop_held()
            if capture := self._decode_alone(key):
                yield ArrivedFrame(capture, key.arrived_s, is_sampled=False)
        elif self._held and not (lag and self._is_due(key, lag)):  # Or the sample is one of the last group's frames.
            self._drop_held()

    def _compare_key(self, key: _HeldPacket, gate: MotionGate) -> Iterator[ArrivedFrame]:
        sampled_s = [each.arrived_s for each in self._held if each.is_sampled]
        capture = self._decode_alone(key)
        picture = capture.picture() if capture else None
        if not (capture and picture) or gate.differs(picture.thumbnail):
            self._skips_to_keys, self._is_catching_up, key.was_shown = False, True, False
            if not sampled_s:
                self._drop_held()
            return
        self._drop_held()
        sampled_s += [key.arrived_s] if key.is_sampled else []
        self._skips_to_keys, key.is_sampled = True, False
        yield from (ArrivedFrame(None, at_s, is_sampled=True) for at_s in sampled_s[:-1])
        # It stands for the last sample, so that there is a picture to run when a recheck is due.
        yield ArrivedFrame(dataclasses.replace(capture, picture=lambda: picture), key.arrived_s, bool(sampled_s))

    def _decode_alone(self, key: _HeldPacket) -> CapturedFrame | None:
        key.was_shown, self._checked_s, self._shown_keys = True, key.arrived_s, 0
        return self._decoder.decode_alone(key.packet)

    def _drop_held(self) -> None:
        self._held.clear()
        self._held_bytes = self._shown_keys = 0
        self._decoder.restart()

    def _decode_held(self, most_moving: float) -> Iterator[ArrivedFrame]:
        """Stops after so many packets from a time at which something moved."""
        while self._held and most_moving > 0:
            held = self._held.popleft()
            self._held_bytes -= held.packet.size
            self._owed = min(self._owed + held.is_sampled, _MOST_OWED)
            self._shown_keys += held.was_shown
            for capture in self._decoder.decode(held.packet):
                is_repeat, is_sampled = capture.is_key and self._shown_keys > 0, self._owed > 0
                self._shown_keys -= is_repeat
                self._owed -= is_sampled
                is_check = capture.is_key and not is_repeat
                if is_sampled or (is_check and held.arrived_s - self._checked_s >= _KEY_CHECK_S):
                    self._checked_s = held.arrived_s if is_check else self._checked_s
                    shown = dataclasses.replace(capture, is_key=False) if is_repeat else capture
                    yield ArrivedFrame(shown, held.arrived_s, is_sampled)
            most_moving -= not (self._gate and self._gate.is_resting(held.arrived_s))
        self._is_catching_up &= bool(self._held)
