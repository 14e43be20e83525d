"""Trains the predictor on the start of a trace, and scores it and the baselines on the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dualplane.forecast.scoring import FEWEST_JOBS, Split, median_scores, scores, split_history
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import NO_ROW, REQUEST, Floats, Timeline
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput

_FEWEST_TO_SCORE = 10


@dataclass(frozen=True)
class Evaluation:
    """A trace that is split for training and testing, and the scores of each estimator on it."""

    timeline: Timeline
    split: Split

    @classmethod
    def of(cls, jobs: Sequence[JobFacts]) -> "Evaluation":
        finished = sorted((job for job in jobs if job.duration_s is not None), key=lambda job: job.submit_s)
        if len(finished) < _FEWEST_TO_SCORE:
            raise InvalidInput(
                f"the trace has too few finished jobs to split ({len(finished)}); "
                f"give at least {_FEWEST_TO_SCORE}, or {FEWEST_JOBS} to train the network"
            )
        split = split_history(finished)
        return cls(Timeline(finished, split.known_at_s), split)

    @property
    def truth_ln(self) -> Floats:
        return self.timeline.duration_ln[self.split.test]

    def baselines(self) -> dict[str, dict[str, float]]:
        timeline, split = self.timeline, self.split
        median_ln = float(np.median(timeline.seen_ln(split.train, split.known_at_s)))
        return {
            "global_median": median_scores(np.full(len(split.test), median_ln), self.truth_ln),
            "last_5": median_scores(self._last_five_ln(median_ln), self.truth_ln),
            "simple": scores(timeline.predict(simple_estimator(timeline), split.test), self.truth_ln),
        }

    def network_scores(self, progress: Callable[[int, int], None]) -> dict[str, float]:
        """Through ONNX Runtime, as it is served."""
        from dualplane.forecast.model import DurationModel
        from dualplane.forecast.training import TrainingConfig, train

        model = DurationModel(train(self.timeline, self.split, TrainingConfig(), progress))
        return scores(self.timeline.predict(model.on(self.timeline), self.split.test), self.truth_ln)

    def _last_five_ln(self, otherwise_ln: float) -> Floats:
        """The median of the last five with the same request that have finished."""
        timeline, query = self.timeline, self.timeline.queries(self.split.test)
        rows = timeline.finished[REQUEST].latest(query.groups[:, REQUEST], timeline.ends_by(query.at_s), 5)
        durations_ln = np.where(rows == NO_ROW, np.nan, timeline.duration_ln[rows])
        durations_ln[rows[:, 0] == NO_ROW] = otherwise_ln
        medians_ln: Floats = np.nanmedian(durations_ln, axis=1)
        return medians_ln
