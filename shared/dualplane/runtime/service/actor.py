"""The actor: one bounded mailbox, one handler at a time, and tasks that end with it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from dualplane.runtime.service.timing import until_beat_s

MAILBOX_SIZE = 4096

MailboxMessage = TypeVar("MailboxMessage")
T = TypeVar("T")


class Actor(Generic[MailboxMessage]):
    """An exception in the handler or in any spawned task ends the actor, and `run` raises it."""

    def __init__(self, mailbox_size: int = MAILBOX_SIZE) -> None:
        self._mailbox: asyncio.Queue[MailboxMessage] = asyncio.Queue(mailbox_size)
        self._nudges: list[MailboxMessage] = []
        self._tasks = asyncio.TaskGroup()
        self.overflowed = 0
        """Letters that were dropped because the mailbox was full."""

    async def start(self) -> None:
        """Runs before the first letter is handled."""

    async def handle(self, letter: MailboxMessage) -> None:
        raise NotImplementedError

    async def run(self) -> None:
        """Runs until it is cancelled or fails."""
        try:
            async with self._tasks:
                await self.start()
                while True:
                    letter = await self._mailbox.get()
                    self._nudges = [nudge for nudge in self._nudges if nudge is not letter]
                    await self.handle(letter)
        except ExceptionGroup as group:
            if len(group.exceptions) == 1:
                raise group.exceptions[0] from group.exceptions[0].__cause__
            raise

    def tell(self, letter: MailboxMessage) -> bool:
        """Never waits: a full mailbox drops the letter, as the network might have."""
        try:
            self._mailbox.put_nowait(letter)
        except asyncio.QueueFull:
            self.overflowed += 1
            return False
        return True

    def nudge(self, letter: MailboxMessage) -> None:
        """Like `tell`, unless an equal letter is waiting already."""
        if letter not in self._nudges and self.tell(letter):
            self._nudges.append(letter)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self._tasks.create_task(work)

    def every(self, period_s: float, letter: MailboxMessage) -> None:
        async def repeat() -> None:
            while True:
                self.nudge(letter)
                await asyncio.sleep(until_beat_s(period_s))

        self.spawn(repeat())
