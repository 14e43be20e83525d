import asyncio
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
