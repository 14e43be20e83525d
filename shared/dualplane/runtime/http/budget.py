"""Bounds what requests hold at once, such as bytes in memory, for each party and in all."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from starlette.types import Message, Receive

from dualplane.runtime.http.connections import PIECE_BYTES
from dualplane.runtime.service.timing import wait_for_any
from dualplane.schemas.errors import TooMany, Unavailable

WAIT_TIMEOUT_S = 20.0

_PARTIES_AT_LIMIT = 4
_ASSURED_PART = 8


@dataclass(eq=False)
class Reservation:
    """What one request holds of a `Budget`."""

    party: str
    amount: int = 0


@dataclass(eq=False)
class _Wish:
    claim: Reservation
    amount: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class Budget:
    """A party may hold `limit`, and all together four times that. Whatever others hold, each gets an eighth of it."""

    def __init__(self, limit: int, what: str) -> None:
        """`what` names the limit in an error, as in "64 MiB of request bodies"."""
        self._limit = limit
        self._what = what
        self._held = Counter[str]()
        self._wishes: list[_Wish] = []

    @contextlib.contextmanager
    def claim(self, party: str) -> Iterator[Reservation]:
        claim = Reservation(party)
        try:
            yield claim
        finally:
            self.shrink(claim, 0)

    def take(self, claim: Reservation, amount: int) -> None:
        if not self._fits(claim.party, amount):
            raise self._refusal(claim.party, amount)
        self._add(claim, amount)

    async def wait_to_take(self, claim: Reservation, amount: int) -> None:
        if self._fits(claim.party, amount):
            self._add(claim, amount)
            return
        self._wishes.append(wish := _Wish(claim, amount))
        try:
            await wait_for_any(wish.granted, timeout_s=WAIT_TIMEOUT_S)
        finally:
            self._wishes.remove(wish)
        if not wish.granted.is_set():
            raise self._refusal(claim.party, amount)

    def shrink(self, claim: Reservation, amount: int) -> None:
        if amount < claim.amount:
            self._add(claim, amount - claim.amount)
            for wish in self._wishes:
                if not wish.granted.is_set() and self._fits(wish.claim.party, wish.amount):
                    self._add(wish.claim, wish.amount)
                    wish.granted.set()

    def _add(self, claim: Reservation, amount: int) -> None:
        claim.amount += amount
        self._held[claim.party] += amount
        if not self._held[claim.party]:
            del self._held[claim.party]

    def _fits(self, party: str, amount: int) -> bool:
        held = self._held[party]
        if not held or held + amount <= self._limit // _ASSURED_PART:
            return True
        return held + amount <= self._limit and self._held.total() + amount <= _PARTIES_AT_LIMIT * self._limit

    def _refusal(self, party: str, amount: int) -> Unavailable:
        if self._held[party] + amount > self._limit:
            return TooMany(f"{party} may have {self._what} at once; let some finish or close them, and try again")
        return Unavailable("the server is too busy to take more at once; try again")


def receive_within(
    budget: Budget, claim: Reservation, length: int | None, most_bytes: int, receive: Receive
) -> Receive:
    """Reads a body once there is room for all of it, or two that were half read could wait for each other.

    A short one needs no room: it is no more than any connection may hold.
    """
    received = 0

    async def receive_once_there_is_room() -> Message:
        nonlocal received
        if not claim.amount and (length or received) > PIECE_BYTES:
            await budget.wait_to_take(claim, min(length or most_bytes, most_bytes))
        message = await receive()
        received += len(message.get("body", b""))
        if message["type"] == "http.request" and not message.get("more_body"):
            budget.shrink(claim, received)
        return message

    return receive_once_there_is_room
