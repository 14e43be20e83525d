"""Waits for what should happen. The limits only keep a broken test from hanging."""

import asyncio
import inspect
import time

PATIENCE_S = 60


async def eventually(check):
    async with asyncio.timeout(PATIENCE_S):
        while True:
            value = check()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.02)


def until(check, patience_s=PATIENCE_S):
    give_up_s = time.monotonic() + patience_s
    while not (value := check()):
        assert time.monotonic() < give_up_s, "it never happened"
        time.sleep(0.05)
    return value


async def take(results, count):
    async with asyncio.timeout(PATIENCE_S):
        return [await anext(results) for _ in range(count)]
