"""LightGBM on all that the network is shown, tuned on the same jobs."""

import warnings
from typing import Any

import lightgbm
import numpy as np

from dualplane.forecast.evaluation import Evaluation, known_durations, median_scores
from dualplane.forecast.graph import Floats32, JobGraphBuilder
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import REQUEST, TENANT, USER, Ints

_BINNING = {"max_bin": 63, "feature_pre_filter": False, "num_threads": 1, "verbose": -1, "seed": 0}
_START = {
    "objective": "l1",
    "num_leaves": 31,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.15,
    "learning_rate": 0.06,
    "bagging_fraction": 0.7,
    "bagging_freq": 1,
    "alpha": 0.5,
}
_CHANGES = (
    {"objective": "huber", "learning_rate": 0.12},
    {"num_leaves": 90},
    {"num_leaves": 12},
    {"min_data_in_leaf": 200},
    {"feature_fraction": 0.3},
    {"learning_rate": 0.03},
)
"""Tried in turn. Each is kept if it helps."""
_MOST_TREES, _PATIENCE = 2000, 30


def tuned_lightgbm(trial: Evaluation) -> dict[str, Any]:
    timeline, split = trial.timeline, trial.split
    graphs = JobGraphBuilder(timeline)
    labels, tuning = (known_durations(timeline, rows, split.known_at_s) for rows in (split.train, split.tune))
    training = lightgbm.Dataset(_table(trial, graphs, split.train), labels.seen_ln, params=_BINNING)
    checking = training.create_valid(_table(trial, graphs, split.tune), tuning.seen_ln)

    def error(medians_ln: np.ndarray, _: object) -> tuple[str, float, bool]:
        return "error", tuning.mean_error_ln(np.tile(medians_ln[:, None], 3)), False

    def fit(settings: dict[str, Any]) -> tuple[float, dict[str, Any], lightgbm.Booster]:
        stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
        every = _BINNING | settings | {"metric": "None", "force_col_wise": True}
        booster = lightgbm.train(every, training, _MOST_TREES, [checking], feval=error, callbacks=[stop])
        return booster.best_score["valid_0"]["error"], settings, booster

    best = fit(_START)
    for change in _CHANGES:
        best = min(best, fit(best[1] | change), key=lambda fitted: fitted[0])
    _, settings, booster = best
    medians_ln = booster.predict(_table(trial, graphs, split.test), num_threads=1)
    return median_scores(medians_ln, trial.truth_ln) | {"settings": settings, "trees": booster.best_iteration}


def _table(trial: Evaluation, graphs: JobGraphBuilder, rows: Ints) -> Floats32:
    """A column for each feature of the job and of each edge, and summaries that trees cannot work out themselves."""
    timeline, graph = trial.timeline, graphs.of_rows(rows)
    asked = timeline.queries(rows)
    columns = [graph.job, graph.edges.reshape(len(rows), -1), timeline.predict(simple_estimator(timeline), rows)]
    for relation in (REQUEST, USER, TENANT):
        last = timeline.finished[relation].latest(asked.groups[:, relation], timeline.ends_by(asked.at_s), 12)
        durations_ln = np.where(last < 0, np.nan, timeline.duration_ln[last])
        columns += _summaries(durations_ln[:, :5]) + _summaries(durations_ln)
    for state in (0, 1):
        columns += _summaries(np.where(graph.states[..., state] > 0, graph.seen_ln, np.nan))
    return np.column_stack([column.astype(np.float32, copy=False) for column in columns])


def _summaries(values: np.ndarray) -> list[np.ndarray]:
    with warnings.catch_warnings(action="ignore"):  # A job may have no such neighbour.
        return [summary(values, axis=1) for summary in (np.nanmedian, np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
