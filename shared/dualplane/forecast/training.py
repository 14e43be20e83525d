"""Trains the network in PyTorch, and exports it to ONNX."""

import copy
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor

from dualplane.forecast.evaluation import Evaluation, KnownDurations, Split, known_durations, scores
from dualplane.forecast.graph import BIN_LN, BINS, Graph, JobGraphBuilder, bin_quantiles
from dualplane.forecast.model import FORMAT, FORMAT_KEY, DurationModel
from dualplane.forecast.network import Ensemble, Network, NetworkShape
from dualplane.forecast.timeline import Floats, Ints, Timeline

Progress = Callable[[int, int], None]
"""Told the steps done, and the steps in all."""

_MOST_TRAINED_ON = 100_000
_MOST_TUNED_ON = 20_000
_CHECKS = 4
_CHUNK = 512


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of training, which are the same for every trace and every site."""

    shape: NetworkShape = NetworkShape()  # noqa: RUF009
    members: int = 3
    epochs: int = 12
    most_steps: int = 1500
    batch: int = 256
    rate: float = 6e-3
    decay: float = 0.05
    likelihood_weight: float = 0.6


class Examples(NamedTuple):
    """Jobs to learn from, with their durations as far as those are known."""

    graph: Graph
    durations: KnownDurations


def train(timeline: Timeline, split: Split, config: TrainingConfig, progress: Progress = lambda *_: None) -> bytes:
    """The model's file. Nothing that happened after `split.known_at_s` bears on it."""
    graphs = JobGraphBuilder(timeline)

    def examples(rows: Ints) -> Examples:
        return Examples(graphs.of_rows(rows), known_durations(timeline, rows, split.known_at_s))

    tuning = examples(split.tune[-_MOST_TUNED_ON:])
    return export(fit(examples(split.train[-_MOST_TRAINED_ON:]), tuning, config, progress), tuning.graph)


def train_and_score(evaluation: Evaluation, progress: Progress) -> dict[str, float]:
    """Through ONNX Runtime, as it is served."""
    timeline, split = evaluation.timeline, evaluation.split
    model = DurationModel(train(timeline, split, TrainingConfig(), progress))
    return scores(timeline.predict(model.on(timeline), split.test), evaluation.truth_ln)


def fit(training: Examples, tuning: Examples, config: TrainingConfig, progress: Progress = lambda *_: None) -> Ensemble:
    torch.set_num_threads(1)  # More gain nothing at this size, and would change the result from box to box.
    torch.set_flush_denormal(True)
    try:
        return Ensemble([_fit_one(training, tuning, config, seed, progress) for seed in range(config.members)])
    finally:
        torch.set_flush_denormal(False)


def quantiles(network: Network | Ensemble, graph: Graph) -> Floats:
    chunks = zip(*(torch.from_numpy(part).split(_CHUNK) for part in graph), strict=True)
    with torch.no_grad():
        return np.concatenate([bin_quantiles(network(*chunk).numpy()) for chunk in chunks])


def export(ensemble: Ensemble, sample: Graph) -> bytes:
    file, names = io.BytesIO(), [*Graph._fields, "chances"]
    with warnings.catch_warnings(action="ignore"):  # The tracing exporter is deprecated, but needs no further package.
        torch.onnx.export(
            ensemble,
            tuple(torch.from_numpy(part[:2]) for part in sample),
            file,
            input_names=names[:-1],
            output_names=names[-1:],
            dynamic_axes={name: {0: "questions"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    onnx.helper.set_model_props(model, {FORMAT_KEY: FORMAT})
    exported: bytes = model.SerializeToString()
    return exported


def _fit_one(training: Examples, tuning: Examples, config: TrainingConfig, seed: int, progress: Progress) -> Network:
    torch.manual_seed(seed)
    inputs = [torch.from_numpy(part) for part in training.graph]
    seen_ln, horizon_ln = (torch.from_numpy(part).float() for part in training.durations)
    count, job_features = training.graph.job.shape
    network = Network(config.shape, job_features, *training.graph.edges.shape[1:])
    batch = min(config.batch, math.ceil(count / 16))
    steps = min(config.epochs * (count // batch), config.most_steps)
    optimizer = torch.optim.AdamW(network.parameters(), config.rate, weight_decay=config.decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.rate, total_steps=steps, pct_start=0.15)
    order = torch.cat([torch.randperm(count) for _ in range(math.ceil(steps * batch / count))])
    checks = {steps - steps * back // (2 * _CHECKS) for back in range(_CHECKS)}
    candidates: list[Network] = []
    for step, rows in enumerate(order.split(batch)[:steps], 1):
        probabilities = network(*(part.index_select(0, rows) for part in inputs))
        optimizer.zero_grad()
        _loss(probabilities, seen_ln[rows], horizon_ln[rows], config.likelihood_weight).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress(seed * steps + step, config.members * steps)
        if step in checks:
            candidates.append(copy.deepcopy(network).eval())
    return min(candidates, key=lambda each: tuning.durations.mean_error_ln(quantiles(each, tuning.graph)))


def _loss(probabilities: Tensor, seen_ln: Tensor, horizon_ln: Tensor, likelihood_weight: float) -> Tensor:
    """The quantile loss over all levels at once (the CRPS), and some log-likelihood to make it sharp.

    A job that has not finished says only that it outlasts its age.
    """
    bins = torch.arange(BINS)
    place = (seen_ln / BIN_LN).clamp(max=BINS - 1)[:, None]
    finished = (seen_ln < horizon_ln)[:, None]
    truth = torch.relu(1 - (bins - place).abs())
    observable = bins + 1 <= horizon_ln[:, None] / BIN_LN
    ranked = ((probabilities - truth * finished).cumsum(1).square() * observable).sum(1) * BIN_LN
    likelihood = (probabilities * torch.where(finished, truth, bins >= place.floor())).sum(1)
    return (ranked - likelihood_weight * torch.log(likelihood + 1e-6)).mean()
