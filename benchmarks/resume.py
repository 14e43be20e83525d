"""A lossless recording through random restarts, edits and kills, against the same recording undisturbed.

python -m benchmarks.resume --json
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.data import data_folder
from benchmarks.people import DETECTOR, LINES, VIDEO, ZONES
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster, Result, Unavailable
from dualplane.media.files.reader import count_frames
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.site.spec import Site
from dualplane.schemas.wire.results import event_id
from tests.support.clusters.traffic import PATIENCE_S

NAME = "hall"
DISTURBANCES = ("restart", "edit", "kill ingest", "kill a worker", "kill RabbitMQ", "kill NATS")
# The footage has 10 frames a second, so none of these changes what is sampled. Paced, it is under way throughout.
EDITS = ({"fps": 10}, {"fps": 12}, {"fps": 15, "priority": 1}, {"fps": 10, "track": True})


class Trial:
    def __init__(self, folder: Path, data: Path) -> None:
        self.results: list[Result] = []
        self.local = LocalCluster(folder, workers=2)
        self._data = data

    async def apply(self, **options: Any) -> None:
        stream = {"model": "detector", "source": str(self._data / VIDEO), "delivery": "lossless"}
        site = {
            "models": {"detector": DETECTOR},
            "streams": {NAME: stream | {"zones": ZONES, "lines": LINES} | options},
            "subscriptions": {NAME: {"streams": NAME}},
        }
        async with contextlib.aclosing(self.local.gateway()) as gateway, asyncio.timeout(PATIENCE_S):
            while True:
                with contextlib.suppress(Unavailable):
                    await LocalSite(Site.model_validate(site), self._data).apply(gateway)
                    return
                await asyncio.sleep(0.5)

    async def read(self, until: Callable[[], bool], patience_s: float = PATIENCE_S) -> None:
        async with (
            contextlib.aclosing(Cluster(self.local.gateway())) as cluster,
            cluster.subscribe(NAME, durable=NAME) as results,
        ):
            while not until():
                self.results.append(await asyncio.wait_for(anext(results), patience_s))

    async def disturb(self, how: str, rng: random.Random) -> None:
        services, brokers = self.local.services, self.local.brokers
        if how == "edit":
            await self.apply(**rng.choice(EDITS))
        elif how == "kill a worker":
            await asyncio.to_thread(services[next(each.worker for each in reversed(self.results) if each.worker)].kill)
        else:
            victims = {"kill ingest": services["ingest"], "kill RabbitMQ": brokers.rabbitmq, "kill NATS": brokers.nats}
            await asyncio.to_thread(victims[how].kill)

    async def follow(self, plan: list[tuple[int, str]], frames: int, rng: random.Random) -> None:
        """One reader, until the next restart or the end. Each step of the plan is due after so many results."""

        async def disturb() -> None:
            while plan:
                await wait_until(lambda: len(self.results) >= plan[0][0], 10 * PATIENCE_S)
                say(f"{plan[0][1]} after {len(self.results)} results")
                if plan[0][1] == "restart":
                    return
                await self.disturb(plan.pop(0)[1], rng)

        disturbing = asyncio.create_task(disturb())
        try:
            await self.read(lambda: disturbing.done() and (bool(plan) or len(self.results) >= frames))
        finally:
            disturbing.cancel()
        disturbing.result()

    def play(self, plan: list[tuple[int, str]], frames: int, rng: random.Random) -> list[Result]:
        while True:
            with self.local.running():
                if not self.results:
                    asyncio.run(self.apply(**(EDITS[0] if plan else {})))
                asyncio.run(self.follow(plan, frames, rng))
                if not plan:
                    with contextlib.suppress(TimeoutError):  # For any repeat to show itself.
                        asyncio.run(self.read(lambda: False, patience_s=5.0))
                    return self.results
            del plan[0]


def frames_of(results: Sequence[Result]) -> list[tuple[object, ...]]:
    return [(each.seq, each.status, each.meta, each.detections) for each in results]


def events_of(results: Sequence[Result], run: str) -> Counter[object]:
    """With the ids that they would have in `run`."""
    return Counter(
        event.model_copy(update={"id": event_id(each.model_copy(update={"run": run}), index)})
        for each in results
        for index, event in enumerate(each.events)
    )


def measure(folder: Path, data: Path, options: argparse.Namespace) -> dict[str, object]:
    rng, frames = random.Random(options.seed), count_frames(data / VIDEO) or 0
    kinds = [DISTURBANCES[number % len(DISTURBANCES)] for number in range(options.disturbances)]
    rng.shuffle(kinds)
    plan = list(zip(sorted(rng.sample(range(1, frames * 9 // 10), len(kinds))), kinds, strict=True))
    calm = Trial(folder / "undisturbed", data).play([], frames, rng)
    disturbed = Trial(folder / "disturbed", data).play(plan, frames, rng)
    due, given = events_of(calm, disturbed[0].run), Counter(event for each in disturbed for event in each.events)
    return {
        "disturbances": Counter(kinds),
        "frames_undisturbed": len(calm),
        "frames": len(disturbed),
        "frames_different": sum(a != b for a, b in zip(frames_of(calm), frames_of(disturbed), strict=False)),
        "runs": len({each.run for each in disturbed}),
        "events": Counter(event.type for event in given.elements()),
        "events_lost": (due - given).total(),
        "events_repeated": (given - due).total(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--disturbances", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options, data = parser.parse_args(), data_folder()
    with tempfile.TemporaryDirectory(prefix="dualplane-resume-") as folder:
        figures = measure(Path(folder), data.absolute(), options)
    print(json.dumps(figures) if options.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
