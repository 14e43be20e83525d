"""The actor: one bounded mailbox, one handler at a time, and tasks that end with it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from dualplane.runtime.service.pace import Pace

MAILBOX_SIZE = 4096

MailboxMessage = TypeVar("MailboxMessage")
T = TypeVar("T")


class Actor(Generic[MailboxMessage]):
    """Handles the messages in its mailbox one at a time, and owns the tasks that it spawns.

    An exception in the handler or in any spawned task ends the actor, and `run` raises it.
    """

    def __init__(self, mailbox_size: int = MAILBOX_SIZE) -> None:
        self._mailbox: asyncio.Queue[MailboxMessage] = asyncio.Queue(mailbox_size)
        self._told_once: list[MailboxMessage] = []
        self._tasks = asyncio.TaskGroup()
        self.pace = Pace()
        self.overflowed = 0
        """Messages that were dropped because the mailbox was full."""

    async def start(self) -> None:
        """Runs before the first message is handled."""

    async def handle(self, message: MailboxMessage) -> None:
        raise NotImplementedError

    async def run(self) -> None:
        """Runs until it is cancelled or fails."""
        try:
            async with self._tasks:
                await self.start()
                while True:
                    message = await self._mailbox.get()
                    self._told_once = [each for each in self._told_once if each is not message]
                    await self.handle(message)
        except ExceptionGroup as group:
            if len(group.exceptions) == 1:
                raise group.exceptions[0] from group.exceptions[0].__cause__
            raise

    def tell(self, message: MailboxMessage) -> bool:
        """Puts a message in the mailbox. Never waits: a full mailbox drops it, as the network might have."""
        try:
            self._mailbox.put_nowait(message)
        except asyncio.QueueFull:
            self.overflowed += 1
            return False
        return True

    def tell_once(self, message: MailboxMessage) -> None:
        """Like `tell`, unless an equal message is waiting already."""
        if message not in self._told_once and self.tell(message):
            self._told_once.append(message)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task that is cancelled when the actor ends."""
        return self._tasks.create_task(work)

    def every(self, period_s: float, message: MailboxMessage, steady_s: float | None = None) -> None:
        """Sends itself the message now, and then once each period, or each `steady_s` while its pace is steady."""

        async def repeat() -> None:
            while True:
                self.tell_once(message)
                await self.pace.wait(period_s, steady_s or period_s)

        self.spawn(repeat())
