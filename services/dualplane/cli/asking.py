"""One question to the gateway, for commands that need nothing else of it."""

import asyncio
import contextlib

from pydantic import BaseModel

from dualplane.client.gateway import GatewayClient, Reply


def ask_gateway(reply: type[Reply], method: str, path: str, body: BaseModel | None = None) -> Reply:
    async def ask() -> Reply:
        async with contextlib.aclosing(GatewayClient()) as gateway:
            return await gateway.ask(reply, method, path, body)

    return asyncio.run(ask())
