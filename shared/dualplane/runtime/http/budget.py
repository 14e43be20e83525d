"""Bounds what requests hold at once, such as bytes in memory, for each party (a tenant, say) and in total."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.types import Message, Receive

from dualplane.runtime.http.server import PIECE_BYTES
from dualplane.runtime.service.timing import wait_for_any
from dualplane.schemas.errors import TooLarge, TooMany, Unavailable

WAIT_TIMEOUT_S = 20.0

_TOTAL_IN_LIMITS = 4
_GUARANTEED_DIVISOR = 8


@dataclass(eq=False)
class Reservation:
    """What one request holds of a `Budget`."""

    party: str
    amount: int = 0


@dataclass(eq=False)
class _Waiter:
    reservation: Reservation
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    """A pool that requests reserve from.

    One party may hold `limit`, and all together four times that. Whatever others hold, each can get `limit / 8`.
    """

    def __init__(self, limit: int, what: str) -> None:
        """`what` names the limit in an error, as in "64 MiB of request bodies"."""
        self._limit = limit
        self._what = what
        self._held = Counter[str]()
        self._waiters: list[_Waiter] = []

    @contextlib.contextmanager
    def claim(self, party: str) -> Iterator[Reservation]:
        """Yields an empty reservation for `take` to grow, and gives it all back at the end."""
        reservation = Reservation(party)
        try:
            yield reservation
        finally:
            self.shrink(reservation, 0)

    def take(self, reservation: Reservation, amount: int) -> None:
        if not self._fits(reservation.party, amount):
            raise self._refusal(reservation.party, amount)
        self._add(reservation, amount)

    async def wait_to_take(self, reservation: Reservation, amount: int) -> None:
        if self._fits(reservation.party, amount):
            self._add(reservation, amount)
            return
        self._waiters.append(waiter := _Waiter(reservation, amount))
        try:
            await wait_for_any(waiter.granted, timeout_s=WAIT_TIMEOUT_S)
        finally:
            self._waiters.remove(waiter)
        if not waiter.granted.is_set():
            raise self._refusal(reservation.party, amount)

    def shrink(self, reservation: Reservation, amount: int) -> None:
        if amount < reservation.amount:
            self._add(reservation, amount - reservation.amount)
            for waiter in self._waiters:
                if not waiter.granted.is_set() and self._fits(waiter.reservation.party, waiter.amount):
                    self._add(waiter.reservation, waiter.amount)
                    waiter.granted.set()

    def _add(self, reservation: Reservation, amount: int) -> None:
        reservation.amount += amount
        self._held[reservation.party] += amount
        if not self._held[reservation.party]:
            del self._held[reservation.party]

    def _fits(self, party: str, amount: int) -> bool:
        held = self._held[party]
        if not held or held + amount <= self._limit // _GUARANTEED_DIVISOR:
            return True
        return held + amount <= self._limit and self._held.total() + amount <= _TOTAL_IN_LIMITS * self._limit

    def _refusal(self, party: str, amount: int) -> Unavailable:
        if self._held[party] + amount > self._limit:
            return TooMany(f"{party} may have {self._what} at once; let some finish or close them, and try again")
        return Unavailable("the server is too busy to take more at once; try again")


def receive_within(
    budget: Budget, reservation: Reservation, length: int | None, max_bytes: int, receive: Receive
) -> Receive:
    """Reads a body once the budget has space for all of it, or two half-read bodies could wait for each other.

    A short one reserves nothing: it is no more than any connection may hold.
    """
    received = 0

    async def receive_when_granted() -> Message:
        nonlocal received
        if not reservation.amount and (length or received) > PIECE_BYTES:
            await budget.wait_to_take(reservation, min(length or max_bytes, max_bytes))
        message = await receive()
        received += len(message.get("body", b""))
        if message["type"] == "http.request" and not message.get("more_body"):
            budget.shrink(reservation, received)
        return message

    return receive_when_granted


def receive_up_to(limit_bytes: int, refusal: str, receive: Receive) -> Receive:
    """Raises `TooLarge` with that text as soon as a body is longer, whatever length it announced."""
    received = 0

    async def receive_and_count() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit_bytes:
            raise TooLarge(refusal)
        return message

    return receive_and_count
