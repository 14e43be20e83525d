"""The predictor's work on container jobs: a forecast for each, and a better network from time to time."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import Metric

from dualplane.forecast.evaluation import FEWEST_JOBS, can_train
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from dualplane.policy.cluster.membership import Membership
from dualplane.predictor.job_history import facts_of, history, lacking_forecasts, successes
from dualplane.predictor.retraining import is_due, retrain_in_child, winner
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.jobs import Duration
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.jobs import JobForecast, JobRecord

if TYPE_CHECKING:
    from dualplane.forecast.model import DurationModel

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 200


class ModelFile:
    """The trained network on disk, which is loaded anew whenever its file changes."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "predictor" / "durations.onnx"
        self.model: DurationModel | None = None
        self.written_at = -math.inf
        """Of the model in use."""
        self.faults = 0
        self._seen: tuple[int, int, float] | None = None

    async def refresh(self) -> None:
        """Loads the file if it has changed, so one that is copied here is used too."""
        try:
            status = self.path.stat()
        except OSError:
            if self.model:
                log.warning("%s is gone, so the simple estimator predicts durations", self.path)
            self.model, self.written_at, self._seen = None, -math.inf, None
            return
        if self._seen != (seen := (status.st_ino, status.st_size, status.st_mtime)):
            self._seen = seen
            try:
                self.model, self.written_at = await asyncio.to_thread(load, self.path), status.st_mtime
                log.info("the network in %s predicts durations", self.path)
            except (OSError, InvalidInput) as error:
                self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.model, self.written_at = None, -math.inf
        self.faults += 1
        log.error("cannot use %s: %s; the simple estimator answers until it is replaced", self.path, error)


def load(path: Path) -> "DurationModel":
    from dualplane.forecast.model import DurationModel  # Only now, since ONNX Runtime is large.

    return DurationModel(path.read_bytes())


class Forecaster:
    """Stores a forecast for each container job. Without a folder it has only the simple estimator."""

    def __init__(self, store: Store, folder: Path | None, spawn: Spawn) -> None:
        self._store = store
        self._file = ModelFile(folder) if folder else None
        self._spawn = spawn
        self._training: asyncio.Task[None] | None = None
        self._tried_at = -math.inf
        self._winners = Counter({(name,): 0 for name in ("new", "old", "simple", "none")})
        self._said_why_simple = False

    async def work(self, membership: Membership) -> None:
        records = self._store.records
        if self._file:
            await self._file.refresh()
            self._train_if_due(self._file)
        if lacking := lacking_forecasts(records, membership)[:_MOST_AT_ONCE]:
            await self._forecast(lacking)
            await self._store.announce()
        # Those that were written just as their job ended.
        for name in [name for name in records.of(JobForecast) if name not in records.of(JobRecord)]:
            await self._store.delete(JobForecast, name)

    def metrics(self) -> Iterator[Metric]:
        model, faults = (self._file.model, self._file.faults) if self._file else (None, 0)
        yield gauge("job_history", "Container jobs that succeeded, to learn from.", len(successes(self._store.records)))
        yield gauge("job_network", "1 while a trained network predicts durations.", model is not None)
        yield counter("job_network_faults", "Model files that could not be used.", faults)
        yield counter("job_trainings", "Trainings, by the estimator that won.", self._winners, "winner")

    async def _forecast(self, lacking: list[tuple[JobRecord, list[str]]]) -> None:
        timeline = Timeline(history(self._store.records), wall_s())
        model = self._file and self._file.model
        method, estimate = ("network", model.on(timeline)) if model else ("simple", simple_estimator(timeline))
        if not model and not self._said_why_simple:
            self._said_why_simple = True
            needs = f"{FEWEST_JOBS} jobs that succeeded" if can_train() else "PyTorch, from the extra train"
            log.info("there is no network, so the simple estimator predicts durations; training one needs %s", needs)
        for job, devices in lacking:
            try:
                answers = estimate(timeline.query(facts_of(job), devices))
            except InvalidInput as error:
                assert self._file is not None
                self._file.give_up(error)
                return
            durations = {
                device: Duration(low_s=math.exp(low), median_s=math.exp(median), high_s=math.exp(high))
                for device, (low, median, high) in zip(devices, answers, strict=True)
            }
            await self._store.put(JobForecast(name=job.name, durations=durations, method=method))

    def _train_if_due(self, file: ModelFile) -> None:
        if self._training and not self._training.done():
            return
        ends_s = [past.ended_at for past in successes(self._store.records)]
        if is_due(ends_s, max(self._tried_at, file.written_at), wall_s()) and can_train():
            self._tried_at = wall_s()
            self._training = self._spawn(self._train(file.path))

    async def _train(self, path: Path) -> None:
        try:
            errors = await retrain_in_child(history(self._store.records), wall_s(), path)
        except Unavailable as error:
            self._winners["none",] += 1
            log.error("did not train a network for durations: %s", error)
        else:
            self._winners[winner(errors),] += 1
            listed = ", ".join(f"{name} {error:.3f}" for name, error in errors.items())
            log.info("trained a network for durations, and chose %s by the errors: %s", winner(errors), listed)
