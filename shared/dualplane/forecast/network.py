"""The graph attention network.

Two rounds of attention run over a job's neighbours. The first gathers them into the job's state. The second points:
it puts probability on the durations of those that it attends to, so it can copy one and need not average them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dualplane.forecast.graph import BIN_LN, BINS

_ABSENT = -1e4
_SPREADS_BINS = (0.4, 1.2, 4.0, 8.0)
"""At first, how far each pointer blurs a duration."""


@dataclass(frozen=True)
class NetworkShape:
    """The sizes of the network's layers."""

    width: int = 64
    edge_width: int = 32
    heads: int = 4
    dropout: float = 0.1
    attention: bool = True
    """Without, every neighbour has the same weight."""


class Network(nn.Module):
    """Predicts the distribution of a job's duration from its neighbours."""

    def __init__(self, shape: NetworkShape, job_features: int, neighbours: int, edge_features: int) -> None:
        super().__init__()
        self.shape = shape
        width, edge_width, pointers = shape.width, shape.edge_width, len(_SPREADS_BINS)
        self.job = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(job_features, width), nn.ReLU())
        self.edge = nn.Linear(edge_features, edge_width, bias=False)
        self.slots = nn.Parameter(0.1 * torch.randn(neighbours, edge_width))
        self.job_to_edge = nn.Linear(width, edge_width)
        self.message = nn.Linear(edge_width, edge_width)
        self.gatherers = nn.Linear(width, shape.heads * edge_width)
        self.update = nn.Sequential(
            nn.Linear(width + shape.heads * edge_width, 2 * width),
            nn.ReLU(),
            nn.Dropout(shape.dropout),
            nn.Linear(2 * width, width),
        )
        self.norm = nn.LayerNorm(width)
        self.pointers = nn.Linear(width, pointers * edge_width)
        self.gates = nn.Linear(width, pointers + 1)
        self.curves = nn.Linear(width, 2 * (BINS // 5))

        bins = torch.arange(BINS, dtype=torch.float32)
        shifts = bins[None, :] - bins[:, None]
        self.register_buffer("shifts", shifts.long() + BINS - 1)
        self.register_buffer("smooth", torch.exp(-0.5 * ((bins[2::5, None] - bins) / 4) ** 2))
        steps = torch.arange(1 - BINS, BINS, dtype=torch.float32)
        blurs = [-3 * torch.log1p((steps / spread) ** 2 / 3) for spread in _SPREADS_BINS]
        # The last points at jobs that have not finished, whose age is a lower bound.
        blurs[-1] = blurs[-1] - 3.0 * (steps < 0)
        self.blurs = nn.Parameter(torch.stack(blurs))
        self.register_buffer("kinds", torch.tensor([[1.0, 0.0]] * (pointers - 1) + [[0.0, 1.0]]))

    def forward(self, job: Tensor, edges: Tensor, seen_ln: Tensor, states: Tensor) -> Tensor:
        """The probability of each bin."""
        state = self.job(job)
        # In place, since these are the only large tensors.
        messages = self.edge(edges).add_(self.slots).add_(self.job_to_edge(state)[:, None]).relu_()
        messages = self.message(messages.flatten(0, 1)).relu_().reshape(messages.shape)
        states = states.transpose(1, 2)
        gathered = self._attend(self.gatherers(state), messages, states.sum(1, keepdim=True)) @ messages
        state = self.norm(state + self.update(torch.cat([state, gathered.flatten(1)], 1)))

        weights = self._attend(self.pointers(state), messages, self.kinds @ states)
        gates = self.gates(state).softmax(1)
        copied = _histograms(weights * gates[:, 1:, None], seen_ln).flatten(1)
        blurs = self.blurs[:, self.shifts].softmax(2).flatten(0, 1)
        own, tilt = (self.curves(state).reshape(-1, 2, BINS // 5) @ self.smooth).unbind(1)
        mixed = copied @ blurs + gates[:, :1] * own.softmax(1)
        return (torch.log(mixed + 1e-7) + tilt).softmax(1)

    def _attend(self, queries: Tensor, messages: Tensor, allowed: Tensor) -> Tensor:
        width = self.shape.edge_width
        scores = (messages @ queries.reshape(-1, width, queries.shape[1] // width)).transpose(1, 2)
        scale = width**-0.5 if self.shape.attention else 0.0
        return (scores * scale + (1 - allowed) * _ABSENT).softmax(2) * allowed


class Ensemble(nn.Module):
    """The mean of several networks that were trained from different seeds."""

    def __init__(self, members: list[Network]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.eval()  # Or the export would turn dropout on again.

    def forward(self, job: Tensor, edges: Tensor, seen_ln: Tensor, states: Tensor) -> Tensor:
        return torch.stack([member(job, edges, seen_ln, states) for member in self.members]).mean(0)


def _histograms(weights: Tensor, seen_ln: Tensor) -> Tensor:
    """Each neighbour's weight, shared between the two bins around its duration."""
    places = (seen_ln / BIN_LN).clamp(0, BINS - 1.001)[:, None]
    lower = places.floor()
    upper_part = weights * (places - lower)
    bins = lower.long().expand_as(weights)
    empty = weights.new_zeros(weights.shape[0], weights.shape[1], BINS)
    return empty.scatter_add(2, torch.cat([bins, bins + 1], 2), torch.cat([weights - upper_part, upper_part], 2))
