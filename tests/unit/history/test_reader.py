"""Readers on virtual time and a broker in memory."""

import asyncio

from dualplane.history import progress
from dualplane.history.batches import StoredBatch
from dualplane.history.reader import QueueReader
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane, StoredMessage
from dualplane.runtime.service.timing import cancel_all, wall_s
from dualplane.schemas.wire.history import REPORTS_KEY
from dualplane.schemas.wire.queues import QueueLimit, history_queue
from dualplane.simulator.cluster.loop import VirtualLoop


class Reports:
    """Each message is a number, which stands for its time. A write takes a second, one at a time."""

    def __init__(self):
        self.broker, self.database, self.written, self.tasks = MemoryBroker(), asyncio.Lock(), [], []
        self.is_down = False

    async def reader(self, tenant="shop", broker=None):
        async def save(bodies):
            async with self.database:
                await asyncio.sleep(1)
                self.written += [(tenant, int(body)) for body in bodies]
            return StoredBatch(0, int(bodies[-1]))

        reader = QueueReader(tenant, "reports", MemoryDataPlane(broker or self.broker), save, lambda: self.is_down)
        self.tasks.append(asyncio.create_task(reader.run()))
        return reader

    async def send(self, numbers, tenant="shop"):
        await self.broker.add_tenant(tenant)
        await self.broker.declare(history_queue(tenant, "reports"))
        for number in numbers:
            self.broker.route(tenant, [REPORTS_KEY], StoredMessage(b"%d" % number, True))

    def held(self):
        queue = self.broker.find(history_queue("shop", "reports"))
        return len(queue.ready), sum(len(each.unacked) for each in queue.consumers.values())


def on_virtual_time(story):
    async def run():
        reports = Reports()
        await story(reports)
        await cancel_all(reports.tasks)

    return lambda: VirtualLoop().finish(run())


@on_virtual_time
async def test_it_acknowledges_after_the_write_and_is_as_far_as_what_it_has_written(reports):
    await reports.send(range(1, 101))
    reader = await reports.reader()
    await asyncio.sleep(0.5)
    assert (reports.held(), reader.is_behind, reader.read_until) == ((36, 64), True, 0)
    await asyncio.sleep(1)
    assert (reports.held(), reader.backlog, reader.read_until) == ((0, 36), 36, 64)
    await asyncio.sleep(1)
    assert (reports.held(), reader.is_behind, reader.read_until) == ((0, 0), False, wall_s())


@on_virtual_time
async def test_a_flood_of_one_tenant_delays_another_by_one_batch(reports):
    await reports.send(range(10_000), "yard")
    await reports.send([1])
    for tenant in ("yard", "shop"):
        await reports.reader(tenant)
    await asyncio.sleep(2.5)
    assert ("shop", 1) in reports.written


@on_virtual_time
async def test_many_backlogs_make_each_write_wait_long_and_still_all_are_stored_once(reports):
    for tenant in map(str, range(20)):
        await reports.send(range(100), tenant)
    readers = [await reports.reader(str(number)) for number in range(20)]
    await asyncio.sleep(45)
    assert (len(reports.written), any(each.is_behind for each in readers)) == (2000, False)


@on_virtual_time
async def test_while_the_database_is_away_it_holds_nothing_and_its_time_stands_still(reports):
    await reports.send([])
    reader = await reports.reader()
    await asyncio.sleep(10)
    async with reports.database:
        began, reports.is_down = wall_s(), True
        await reports.send(range(3))
        await asyncio.sleep(60)
        assert (reports.held(), reader.backlog, reader.read_until) == ((3, 0), 3, began)
    await asyncio.sleep(5)
    assert (reports.held(), reader.is_behind) == ((0, 0), False)
    assert {number for _, number in reports.written} == {0, 1, 2}


@on_virtual_time
async def test_it_catches_up_though_the_broker_shed_some_that_it_had_counted(reports):
    await reports.send(range(1000))
    reader = await reports.reader()
    await asyncio.sleep(0.5)
    await reports.broker.cap("shop", "history.reports", QueueLimit(2**20, 10))
    await asyncio.sleep(5)
    assert (len(reports.written), reader.is_behind) == (74, False)


@on_virtual_time
async def test_a_standby_is_as_far_as_the_holder_and_takes_over(reports):
    await reports.send([])
    _, standby = await reports.reader(), await reports.reader()
    await asyncio.sleep(20)
    assert (standby.is_behind, progress.broker_outage([standby])) == (False, None)
    await cancel_all(reports.tasks[:1])
    await reports.send([1])
    await asyncio.sleep(5)
    assert (reports.written, standby.failure) == ([("shop", 1)], None)


@on_virtual_time
async def test_a_broker_that_is_out_of_reach_stops_the_time_only_if_no_other_answers(reports):
    await reports.send([])
    working, cut_off = await reports.reader(), await reports.reader(broker=MemoryBroker())
    await asyncio.sleep(20)
    assert progress.read_until([working, cut_off], ["reports"]) is None
    assert progress.read_until([cut_off], ["reports"]) == 0
    assert "lacks its queues" in progress.broker_outage([working, cut_off])
