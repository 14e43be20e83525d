"""A wait ends at the steady tick, unless the pace is quickened or its trigger is set."""

import asyncio

import pytest

from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.simulator.cluster.loop import VirtualLoop


@pytest.mark.parametrize(
    ("event", "at_s", "waited_s"),
    [("nothing", 0, 20), ("quicken", 6, 10), ("quicken", 19.5, 20), ("trigger", 6, 6)],
)
def test_a_steady_wait(event, at_s, waited_s):
    async def wait():
        pace, trigger = Pace(), asyncio.Event()
        await asyncio.sleep(until_next_tick_s(20))
        started_s = now_s()
        asyncio.get_running_loop().call_later(at_s, {"quicken": pace.quicken, "trigger": trigger.set}.get(event, int))
        await pace.wait(5, 20, trigger)
        return now_s() - started_s

    assert VirtualLoop().finish(wait()) == pytest.approx(waited_s)


def test_a_short_quickening_does_not_end_a_longer_one():
    async def quick_after(*pauses_s):
        pace, seen = Pace(), []
        pace.quicken(5)
        pace.quicken()
        for pause_s in pauses_s:
            await asyncio.sleep(pause_s)
            seen.append(pace.is_quick)
        return seen

    assert VirtualLoop().finish(quick_after(4, 2)) == [True, False]
