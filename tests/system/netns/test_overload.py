import contextlib

import pytest

from dualplane.schemas.wire.results import WITHHELD
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import Traffic
from tests.support.testbed.two_workers import MBPS, WIDE
from tests.support.testbed.workload import MODEL, noise_jpeg
from tests.support.waiting import eventually

pytestmark = pytest.mark.netns


async def test_on_a_full_link_the_stream_of_low_priority_is_slowed_at_its_producer(testbed, cluster):
    image, streams = noise_jpeg(50_000), {f"default/priority-{n}": {"model": MODEL, "priority": n} for n in range(3)}
    traffic = Traffic(cluster, [image], fps=0.5 * MBPS * 1e6 / 8 / len(image))

    def is_relieved():
        low, _, high = ([each.result for each in traffic.arrivals[name][-25:]] for name in streams)
        is_slowed = {(each.status, each.reason) for each in low} == {("ok", None), ("dropped", WITHHELD)}
        return is_slowed and {each.status for each in high} == {"ok"}

    async with contextlib.AsyncExitStack() as stack:
        gateway = await stack.enter_async_context(contextlib.aclosing(testbed.gateway()))
        await gateway.call("PUT", f"workers/{WIDE}/drain")
        stack.push_async_callback(gateway.call, "DELETE", f"workers/{WIDE}/drain")
        async with traffic.flowing(streams):
            await eventually(is_relieved)
            status = await cluster.status()
            assert any("slowed to" in each.message for each in status.problems)
    assert judge(traffic.history).faults == []
