"""Blocking calls to the gateway, for commands that the SDK does not cover."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel

from dualplane.client.gateway import GatewayClient, Reply

T = TypeVar("T")


def ask_gateway(reply: type[Reply], method: str, path: str, body: BaseModel | None = None) -> Reply:
    return with_gateway(lambda gateway: gateway.ask(reply, method, path, body))


def with_gateway(work: Callable[[GatewayClient], Awaitable[T]]) -> T:
    """Runs `work` with a client for the gateway that the environment names, and closes that."""

    async def run() -> T:
        async with contextlib.aclosing(GatewayClient()) as gateway:
            return await work(gateway)

    return asyncio.run(run())


def without_secret(which: str) -> str:
    """A token's id or name stays as it is, and a whole token becomes its id."""
    return re.sub(r"^dp_([0-9a-f]+)_[0-9a-f]+$", r"\1", which.strip())
