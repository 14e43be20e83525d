import asyncio

import pytest

from dualplane.runtime.service.actor import Actor
from tests.support.waiting import eventually


class Recorder(Actor):
    def __init__(self, **options):
        super().__init__(**options)
        self.handled = []

    async def handle(self, message):
        if asyncio.iscoroutine(message):
            self.handled.append(self.spawn(message))
        else:
            self.handled.append(message)


async def test_a_full_mailbox_drops_and_counts_and_tell_once_merges():
    actor = Recorder(mailbox_size=3)
    actor.tell_once("tick")
    actor.tell_once("tick")
    assert [actor.tell(message) for message in "abc"] == [True, True, False]
    running = asyncio.create_task(actor.run())
    await eventually(lambda: len(actor.handled) == 3)
    actor.tell_once("tick")
    await eventually(lambda: len(actor.handled) == 4)
    running.cancel()
    assert (actor.handled, actor.overflowed) == (["tick", "a", "b", "tick"], 1)


async def test_a_failing_task_ends_the_actor_and_its_other_tasks():
    async def fail():
        raise LookupError("the cause")

    actor = Recorder()
    actor.tell(asyncio.Event().wait())
    actor.tell(fail())
    with pytest.raises(LookupError, match="the cause"):
        await actor.run()
    assert actor.handled[0].cancelled()
