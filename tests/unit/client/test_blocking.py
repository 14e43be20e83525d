import asyncio
import contextlib
import threading

import pytest
from anyio.from_thread import start_blocking_portal

from dualplane.client import blocking


class SilentFeed:
    def __init__(self):
        self.read = threading.Event()
        self.abandoned = threading.Event()

    async def __anext__(self):
        self.read.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.abandoned.set()


def test_ctrl_c_ends_the_call_so_that_it_takes_no_later_result(monkeypatch):
    feed = SilentFeed()

    def press_ctrl_c(timeout=None):
        assert feed.read.wait(30)
        raise KeyboardInterrupt

    with start_blocking_portal() as portal:
        start = portal.start_task_soon

        def start_and_interrupt_the_wait(*args):
            future = start(*args)
            future.result = press_ctrl_c
            return future

        with monkeypatch.context() as patch:
            patch.setattr(portal, "start_task_soon", start_and_interrupt_the_wait)
            with pytest.raises(KeyboardInterrupt):
                blocking.Results(feed, portal).get()
        assert feed.abandoned.wait(30)


class SlowCluster:
    jobs = None

    def __init__(self, opens):
        self.opens = opens
        self.asked = threading.Event()
        self.closed = threading.Event()

    @contextlib.asynccontextmanager
    async def subscribe(self):
        try:
            self.asked.set()
            if not self.opens:
                await asyncio.Event().wait()
            yield
        finally:
            await asyncio.sleep(0)  # Closing takes calls to the broker, which must not be cancelled too.
            self.closed.set()


@pytest.mark.parametrize("opens", [False, True])
def test_ctrl_c_while_a_subscription_opens_leaves_nothing_open(monkeypatch, opens):
    cluster = SlowCluster(opens)
    subscribe = blocking._entering(SlowCluster.subscribe, blocking.Results)

    with start_blocking_portal() as portal:
        start = portal.start_task_soon

        def start_and_press_ctrl_c(*args):
            monkeypatch.setattr(portal, "start_task_soon", start)
            start(*args)
            assert cluster.asked.wait(30)
            raise KeyboardInterrupt

        monkeypatch.setattr(portal, "start_task_soon", start_and_press_ctrl_c)
        with pytest.raises(KeyboardInterrupt), subscribe(blocking.Cluster(cluster, portal)):
            pytest.fail("it was interrupted")
        assert cluster.closed.wait(30)


def test_ctrl_c_while_a_subscription_closes_lets_it_close(monkeypatch):
    closing, closed, broker_answers = threading.Event(), threading.Event(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def subscription():
        yield
        closing.set()
        await broker_answers.wait()
        closed.set()

    with start_blocking_portal() as portal:
        call = portal.call

        def call_and_press_ctrl_c(*args):
            monkeypatch.setattr(portal, "call", call)
            call(*args)
            assert closing.wait(30)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), blocking._entered(subscription(), portal):
            monkeypatch.setattr(portal, "call", call_and_press_ctrl_c)
        portal.call(broker_answers.set)
        assert closed.wait(30)
