"""Asks a service something over the control plane, and waits for the answer that bears the same ticket."""

import asyncio
import secrets
from typing import Any, TypeVar

from dualplane.runtime.control.plane import ControlPlane, Subject
from dualplane.schemas.api.status import ExplainReply, ExplainRequest
from dualplane.schemas.codec import encode
from dualplane.schemas.control.checkup import CheckupReply, CheckupRequest

Answer = TypeVar("Answer", CheckupReply, ExplainReply)


class RpcClient:
    def __init__(self, gateway: str, control: ControlPlane) -> None:
        self._gateway = gateway
        self._control = control
        self._open: dict[tuple[type, str], asyncio.Future[Any]] = {}

    def receive(self, answer: CheckupReply | ExplainReply) -> None:
        if (waiting := self._open.get((type(answer), answer.ticket))) and not waiting.done():
            waiting.set_result(answer)

    async def ask(
        self,
        answer: type[Answer],
        subject: Subject,
        question: type[CheckupRequest | ExplainRequest],
        timeout_s: float,
        **fields: Any,
    ) -> Answer:
        """Raises `TimeoutError`."""
        asked = question(ticket=secrets.token_hex(8), gateway=self._gateway, **fields)
        waiting: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._open[answer, asked.ticket] = waiting
        try:
            async with asyncio.timeout(timeout_s):
                await self._control.publish(subject, encode(asked))
                return await waiting
        finally:
            del self._open[answer, asked.ticket]
