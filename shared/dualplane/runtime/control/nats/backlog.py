"""Reads a bucket's writes. With a long history of jobs, waiting for each in turn would slow every start.

It uses no consumer: whoever may make one can have NATS deliver stored messages to any subject.
"""

import asyncio
import base64
import itertools
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import nats.js.errors

_MAX_ONE_BY_ONE = 20
_PARALLEL_RANGES = 32


class Write(NamedTuple):
    """One message of the bucket's stream."""

    sequence: int
    subject: str
    value: bytes | None
    """None for a deletion."""


ReadOne = Callable[[Mapping[str, object]], Awaitable[Write | None]]
"""Sends one of JetStream's requests for a stored message."""


def parse_write(reply: bytes) -> Write | None:
    answer = json.loads(reply)
    if error := answer.get("error"):
        if error.get("code") == 404:
            return None
        raise nats.js.errors.APIError(error.get("code"), error.get("description"), error.get("err_code"))
    message = answer["message"]
    deleted = b"KV-Operation" in base64.b64decode(message.get("hdrs", ""))
    return Write(message["seq"], message["subject"], None if deleted else base64.b64decode(message.get("data", "")))


async def writes_after(read: ReadOne, sequence: int) -> list[Write]:
    """Every write after `sequence`, in order. A long backlog is read in parallel ranges."""
    writes: list[Write] = []
    while True:
        for _ in range(_MAX_ONE_BY_ONE):
            if not (write := await _next(read, sequence)):
                return writes
            writes.append(write)
            sequence = write.sequence
        if (last := await read({"last_by_subj": ">"})) and last.sequence > sequence:
            bounds = {
                sequence + (last.sequence - sequence) * part // _PARALLEL_RANGES for part in range(_PARALLEL_RANGES + 1)
            }
            ranges = [asyncio.create_task(_read_range(read, *each)) for each in itertools.pairwise(sorted(bounds))]
            try:
                writes += itertools.chain(*await asyncio.gather(*ranges))
            finally:
                for task in ranges:
                    task.cancel()
            sequence = last.sequence


async def _read_range(read: ReadOne, after: int, last: int) -> list[Write]:
    writes: list[Write] = []
    while after < last and (write := await _next(read, after)) and write.sequence <= last:
        writes.append(write)
        after = write.sequence
    return writes


async def _next(read: ReadOne, sequence: int) -> Write | None:
    return await read({"seq": sequence + 1, "next_by_subj": ">"})
