"""The composition root gives every route what it asks for, and every controller its period."""

import asyncio
import importlib
import pkgutil
from typing import Annotated, get_args, get_origin

import pytest

from dualplane.gateway import http
from dualplane.gateway.status import monitor
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.timing import first_to_end
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import StreamSpec
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.services.gateways import Gateways


def services_asked_for():
    """By module of routes."""
    names = [each.name for each in pkgutil.iter_modules(http.__path__) if each.name.endswith("_routes")]
    asked = {}
    for name in names:
        values = vars(importlib.import_module(f"{http.__name__}.{name}")).values()
        annotated = [get_args(each) for each in values if get_origin(each) is Annotated]
        finders = [(kind, getattr(extra, "dependency", None)) for kind, extra, *_ in annotated]
        asked[name] = {kind for kind, find in finders if find and find.__qualname__.startswith("provide.")}
    return asked


async def test_routes_are_offered_just_the_services_that_they_ask_for(tmp_path):
    gateway = await Gateways(tmp_path).start("one")
    assert set().union(*services_asked_for().values()) == set(map(type, gateway.for_routes))


@pytest.mark.parametrize(("streams", "period_s"), [(1, 1), (2, 1), (6, 3)])
def test_a_steady_gateway_looks_for_stalls_as_often_as_the_size_of_the_site_allows(
    tmp_path, monkeypatch, streams, period_s
):
    looks = []
    monkeypatch.setattr(monitor, "_STREAMS_PER_CHECK", 2)
    monkeypatch.setattr(monitor.HealthMonitor, "_track_progress", lambda *_: looks.append(1))

    async def watch_for_a_minute():
        gateway = await Gateways(tmp_path).start("one")
        [store] = (each for each in gateway.for_routes if isinstance(each, Store))
        for number in range(streams):
            await store.put(StreamRecord(name=f"default/camera-{number}", spec=StreamSpec(model="model")))
        watching = (each for each in gateway.controllers if each.name in ("health", "streams' progress"))
        await first_to_end(asyncio.sleep(60), *(each.run(Pace()) for each in watching))

    VirtualLoop().finish(watch_for_a_minute())
    assert len(looks) >= 60 / period_s
