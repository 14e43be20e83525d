"""dualplane: a real `dualplane up`, with the SDK publishing and subscribing."""

import asyncio
import contextlib
import itertools
import json
import math
import secrets
import sys
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.serving.arm import PATIENCE_S, Ask, Served
from benchmarks.serving.figures import Answer
from benchmarks.serving.processes import environment
from benchmarks.serving.work import MODEL, RUNTIME
from dualplane.cli.local.processes import ChildProcess
from dualplane.client import Cluster, Result, Unavailable, connect
from dualplane.client.gateway import GatewayClient
from dualplane.schemas.api.status import Profiles

_MODEL_NAME = "classifier"
_DEADLINE_S = 10.0  # The peers have none. It is long enough that a full pipeline sheds no frame.
_WAKING_S = 1.5
_SETTLE_S = 2.5  # The services work more often for a moment after a stream opens, which no peer has to do for a turn.


class Dualplane(Served):
    def model_entry(self) -> dict[str, Any]:
        return {"source": MODEL, "size": self.setup.size, "runtime": RUNTIME}

    async def start(self) -> None:
        site, state = self.folder / "site.yaml", self.folder / "state"
        site.write_text(json.dumps({"version": 1, "models": {_MODEL_NAME: self.model_entry()}}))
        flags = ["--file", site, "--dir", state, "--port", "0", "--workers", str(self.setup.workers)]
        slots = math.ceil(self.setup.executors / self.setup.workers)
        variables = environment() | {"DUALPLANE_DEVICE": self.setup.device, "DUALPLANE_THREADS": str(slots)}
        argv = [sys.executable, "-m", "dualplane.cli", "up", *flags]
        self.children.append(ChildProcess("dualplane up", argv, variables, self.folder / "up.log"))
        self.children[0].start()
        await self.wait_for((state / "client.env").exists)
        self._url, self._token = (line.partition("=")[2] for line in (state / "client.env").read_text().split())
        # A new model is profiled once, while the workers are idle.
        async with asyncio.timeout(PATIENCE_S), contextlib.aclosing(GatewayClient(self._url, self._token)) as gateway:
            while not (found := (await gateway.ask(Profiles, "GET", "profiles")).profiles):  # noqa: ASYNC110 - no event.
                await asyncio.sleep(0.5)
        self.runtime = found[0].profile.runtime

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Ask]:
        turn = secrets.token_hex(3)
        names = [f"default/{turn}-{number}" for number in range(self.setup.streams * self.setup.executors)]
        options = {"delivery": "lossless" if self.setup.lossless else "live", "deadline": _DEADLINE_S}
        owed: dict[tuple[str, int], asyncio.Future[Result]] = {}
        seqs = {name: itertools.count() for name in names}

        async def ask(lane: int, image: bytes) -> Answer | None:
            stream = streams[lane % len(streams)]
            # Before sending, since a result can overtake the broker's confirmation.
            outcome = owed[stream.name, next(seqs[stream.name])] = asyncio.get_running_loop().create_future()
            await stream.send(image)
            result = await outcome
            return [(each.label, each.score) for each in result.classes] if result.status == "ok" else None

        async def read() -> None:
            async for result in results:
                owed.pop((result.stream, result.seq)).set_result(result)

        async with connect(self._url, self._token) as cluster:
            await _until_whole(cluster)
            async with cluster.subscribe(f"default/{turn}-*") as results, contextlib.AsyncExitStack() as stack:
                opening = (cluster.publish(name, model=_MODEL_NAME, **options) for name in names)
                streams = [await stack.enter_async_context(each) for each in opening]
                await asyncio.sleep(_SETTLE_S)
                async with asyncio.TaskGroup() as tasks:
                    reading = tasks.create_task(read())
                    yield ask
                    reading.cancel()
            await asyncio.gather(*(cluster.delete_stream(name, force=True) for name in names))


async def _until_whole(cluster: Cluster) -> None:
    """After a pause the services take each other for silent, and connect to the brokers again."""
    await asyncio.sleep(_WAKING_S)
    while True:
        with contextlib.suppress(Unavailable):
            status = await cluster.status()
            if not status.problems and all(each.state == "up" for each in (*status.workers, *status.services)):
                return
        await asyncio.sleep(0.1)
