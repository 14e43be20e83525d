"""What the watchdog counts of a load."""

import asyncio
import threading
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import filelock
import pytest

from dualplane.inference.devices import choose_device
from dualplane.inference.files.cache import locked
from dualplane.worker.models import engine as engine_module
from dualplane.worker.models.engine import OnnxEngine
from dualplane.worker.models.watchdog import Watchdog
from tests.support.fakes.cluster import MODEL
from tests.support.waiting import eventually


@pytest.fixture
async def loader(monkeypatch):
    """Loads models that do `work`, and tells which are being timed."""
    engine, watchdog = OnnxEngine(choose_device("cpu"), 1, SimpleNamespace(fetch=AsyncMock())), Watchdog(30)
    loader = SimpleNamespace(
        load=lambda name: asyncio.create_task(engine.load(MODEL, partial(watchdog.watching, name, 0))),
        watches=lambda: [(watch.model, watch.is_paused) for watch in watchdog._watches],
    )
    model = SimpleNamespace(warm_up=lambda: loader.work() or 0.01)
    monkeypatch.setattr(engine_module, "Model", lambda *_, **__: model)
    yield loader
    await engine.close()


async def test_a_model_is_not_timed_while_it_waits_for_the_loader(loader):
    turns = threading.Semaphore(0)
    loader.work = partial(turns.acquire, timeout=30)
    loads = [loader.load("first"), loader.load("second")]
    for name in ("first", "second"):
        await eventually(lambda name=name: loader.watches() == [(name, False)])
        turns.release()
    await asyncio.gather(*loads)
    assert loader.watches() == []


async def test_nor_while_another_process_builds_an_engine(loader, tmp_path):
    seen = []

    def build():
        with locked(tmp_path / "lock", [tmp_path], "building", 30):
            seen.extend(loader.watches())

    loader.work = build
    with filelock.FileLock(tmp_path / "lock"):
        load = loader.load("m")
        await eventually(lambda: loader.watches() == [("m", True)])
    await load
    assert seen == [("m", False)]
