"""One question to the gateway, for commands that need nothing else of it."""

import asyncio
import contextlib
import re

from pydantic import BaseModel

from dualplane.client.gateway import GatewayClient, Reply


def ask_gateway(reply: type[Reply], method: str, path: str, body: BaseModel | None = None) -> Reply:
    async def ask() -> Reply:
        async with contextlib.aclosing(GatewayClient()) as gateway:
            return await gateway.ask(reply, method, path, body)

    return asyncio.run(ask())


def without_secret(which: str) -> str:
    """A token's id or name stays as it is, and a whole token becomes its id."""
    return re.sub(r"^dp_([0-9a-f]+)_[0-9a-f]+$", r"\1", which.strip())
