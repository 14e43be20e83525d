"""The history's promise on real brokers and both databases, through `kill -9` of all that an event passes."""

import asyncio
import contextlib
import json
import random
from collections import Counter

import numpy as np
import pytest
import simplejpeg

from dualplane.cli.local.cluster import LocalCluster
from dualplane.client import Cluster, Unavailable
from dualplane.schemas.wire.results import Event
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.faults import mend
from tests.support.clusters.traffic import PATIENCE_S, Traffic
from tests.support.databases.postgresql import running_postgresql
from tests.support.sites import MODELS, apply

pytestmark = [pytest.mark.brokers, pytest.mark.timeout(900), pytest.mark.usefixtures("patient_producers")]

KILLS = ["history"] * 9 + ["worker"] * 8 + ["rabbitmq"] * 3
FPS = 10
REGIONS = {
    "zones": {"dock": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]], "dwell": "500ms"}},
    "lines": {"door": {"points": [[0.4, 1], [0.4, 0]]}},
}
PLACES = [*range(0, 90, 6), *range(90, 0, -6)]
BITS, SIDE, DIM = 16, 8, 60


def streams_of(name):
    options = {"model": "squares", "min_fps": 2 * FPS, "deadline": "60s", **REGIONS}
    return {f"default/{name}-{n}": options | {"delivery": "live" if n % 2 else "lossless"} for n in range(4)}


class NumberedTraffic(Traffic):
    """A square that goes to and fro, above two rows of marks, too dim to be detected, that name the frame."""

    def image(self, stream, seq):
        pixels, x = np.zeros((128, 128, 3), np.uint8), PLACES[seq % len(PLACES)]
        pixels[40:72, x : x + 32] = 255
        bits = [[number >> n & 1 for n in range(BITS)] for number in (int(stream[-1]), seq)]
        pixels[-2 * SIDE :] = np.kron(bits, np.full((SIDE, SIDE), DIM))[..., None]
        return simplejpeg.encode_jpeg(pixels, quality=95)


def frame_in(picture):
    """The number of the stream, and the `seq`."""
    marks = simplejpeg.decode_jpeg(picture)[-2 * SIDE + SIDE // 2 :: SIDE, SIDE // 2 :: SIDE, 0] > DIM / 2
    return tuple(int(row @ 2 ** np.arange(BITS)) for row in marks)


@pytest.fixture(scope="module")
def local(tmp_path_factory, models):
    with LocalCluster(tmp_path_factory.mktemp("kills"), workers=2, disposable=True).running(restart=False) as running:
        asyncio.run(apply(running, models, MODELS))
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, local):
    """The server, if it has one."""
    if request.param == "sqlite":
        yield None
        return
    with running_postgresql() as server:
        local.services["history"].kill()
        local.add_service("history", "history", DUALPLANE_HISTORY_DATABASE=server.new_database())
        yield server


async def test_the_stored_events_are_a_durable_subscribers_each_with_its_frame(local, database, tmp_path):
    name, chance = "postgresql" if database else "sqlite", random.Random(19)
    async with contextlib.aclosing(Cluster(local.gateway())) as cluster:
        await mend(local, cluster)
        await apply(local, tmp_path, json.dumps({"version": 1, "streams": streams_of(name)}))
        async with NumberedTraffic(cluster, [], FPS).flowing({stream: {} for stream in streams_of(name)}) as traffic:
            for number, victim in enumerate(chance.sample(KILLS, len(KILLS))):
                await traffic.run_for(chance.uniform(0.2, 1.0))
                workers = sorted(set(traffic.workers().values()))
                process = local.services.get(chance.choice(workers) if victim == "worker" else victim)
                await asyncio.to_thread((process or local.brokers.rabbitmq).kill)
                if database and number % 10 == 5:  # Beyond the twenty.
                    await asyncio.to_thread(database.kill)
                    await asyncio.to_thread(database.start)
                if process:  # Streams and alarms go on without it.
                    await traffic.progress()
                await mend(local, cluster)
        assert judge(traffic.history).faults == []

        results = [each.result for arrivals in traffic.arrivals.values() for each in arrivals]
        heard = {event.id: (result, event) for result in results for event in result.events}
        assert len(heard) == sum(len(result.events) for result in results) > 100
        stored = await stored_events(cluster, f"{name}-*", heard.keys())
        assert Counter(each.id for each in stored) == Counter(heard.keys())
        for each in stored:
            result, event = heard[each.id]
            assert (each.stream, each.run) == (result.stream, result.run)
            assert each.seq == (result.seq if event.seq is None else event.seq)
            assert fields_of(each) == fields_of(event)
            assert frame_in(await cluster.picture(each)) == (int(each.stream[-1]), each.seq), each
        rows = (await cluster.counts(f"{name}-*", since="1d", total=True)).rows
        kinds = Counter(event.direction or event.type for _, event in heard.values())
        for column, kind in (("entered", "enter"), ("left_to_right",) * 2, ("right_to_left",) * 2):
            assert sum(getattr(row, column) or 0 for row in rows) == kinds[kind] > 0
        print(f"{name}: {len(stored)} events of {len(results)} frames")


def fields_of(event):
    return {field: getattr(event, field) for field in Event.model_fields.keys() - {"seq", "captured_at"}}


async def stored_events(cluster, pattern, awaited):
    """Once those are among them. The visits that ended with their streams came after the subscriber had gone."""
    found = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_S):
            while not awaited <= {each.id for each in found}:
                await asyncio.sleep(0.2)
                with contextlib.suppress(Unavailable):
                    found = [each async for each in cluster.events(pattern) if not each.run.endswith("-end")]
    return found
