import asyncio
from unittest.mock import AsyncMock

import pytest

from dualplane.schemas.wire.checkpoint import read_checkpoint
from dualplane.schemas.wire.frames import Origin
from dualplane.worker.streams.checkpointer import Checkpointer
from tests.support.services.reorder_buffers import buffer_of, deliver, publishable


@pytest.mark.parametrize("has_outcomes", [False, True])
async def test_a_release_waits_for_word_of_the_lease_only_if_outcomes_are_left_to_publish(has_outcomes):
    buffer, consumer, unchecked = buffer_of(), AsyncMock(lost=asyncio.Event()), AsyncMock()
    if has_outcomes:
        assert publishable(deliver(buffer, 0, origin=Origin(status="still")))
    assert await Checkpointer(buffer.results, consumer, lambda _: None).save(released=True, unchecked=unchecked)
    used, unused = (consumer.save_checkpoint, unchecked) if has_outcomes else (unchecked, consumer.save_checkpoint)
    assert read_checkpoint(used.call_args.args[0]).released
    unused.assert_not_called()
