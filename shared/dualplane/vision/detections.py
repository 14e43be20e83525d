"""A frame's detections as arrays, which is how they go from the decoder to the tracker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from dualplane.schemas.wire.results import Detection
from dualplane.vision.errors import ModelError

_COLUMNS = ("label", "score", "box")
_POINT_FIELDS = ("outline", "keypoints")


@dataclass(frozen=True, slots=True, eq=False)
class DetectionArrays(Sequence[Detection]):
    """Reads like a list, but makes a `Detection` only when one is asked for."""

    labels: list[str]
    scores: list[float]
    boxes: NDArray[np.float64]
    """A row of x1, y1, x2, y2 for each."""
    extras: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    """By position, any other fields, such as `classes` and `outline`."""

    @staticmethod
    def of(detections: Sequence[Detection]) -> "DetectionArrays":
        if isinstance(detections, DetectionArrays):
            return detections
        boxes = np.array([each.box for each in detections], np.float64).reshape(len(detections), 4)
        scores = [each.score for each in detections]
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise ModelError("a detection has NaN or infinite values; check the model's decoder")
        others = [{name: value for name, value in vars(each).items() if name not in _COLUMNS} for each in detections]
        return DetectionArrays([each.label for each in detections], scores, boxes, dict(enumerate(others)))

    def reaching(self, threshold: float, by_label: Mapping[str, float] | None = None) -> list[int]:
        """The positions of those that score so high. A label in `by_label` has that threshold instead."""
        if by_label:
            return [n for n, score in enumerate(self.scores) if score >= by_label.get(self.labels[n], threshold)]
        return [n for n, score in enumerate(self.scores) if score >= threshold]

    def select(self, positions: list[int]) -> "DetectionArrays":
        if positions == list(range(len(self))):
            return self
        labels, scores = [self.labels[n] for n in positions], [self.scores[n] for n in positions]
        extras = {new: self.extras[old] for new, old in enumerate(positions) if old in self.extras}
        return DetectionArrays(labels, scores, self.boxes.take(positions, 0), extras)

    def with_fields(self, fields: Mapping[int, Mapping[str, Any]]) -> "DetectionArrays":
        """`fields` go by position."""
        changed = {n: {**self.extras.get(n, {}), **each} for n, each in fields.items()}
        return DetectionArrays(self.labels, self.scores, self.boxes, {**self.extras, **changed})

    def scaled(self, across: float, down: float, shift: tuple[float, float] = (0, 0)) -> "DetectionArrays":
        """Scales boxes, outlines and key points, and then adds `shift` to their x and y."""
        left, top = shift
        # NumPy rounds some halves the other way.
        edges = [round(edge, 1) for edge in (self.boxes * ((across, down) * 2) + shift * 2).ravel().tolist()]

        def move(points: Iterable[Sequence[float]]) -> tuple[tuple[float, ...], ...]:
            return tuple((round(x * across + left, 1), round(y * down + top, 1), *score) for x, y, *score in points)

        extras = {
            n: {**each, **{name: move(each[name]) for name in _POINT_FIELDS if each.get(name)}}
            for n, each in self.extras.items()
        }
        return DetectionArrays(self.labels, self.scores, np.array(edges).reshape(-1, 4), extras)

    def build(self, positions: Iterable[int]) -> list[Detection]:
        rows = self.boxes.tolist()
        return [
            Detection(**{"label": self.labels[n], "score": self.scores[n], "box": rows[n], **self.extras.get(n, {})})
            for n in positions
        ]

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.build(range(len(self))))

    @overload
    def __getitem__(self, index: int) -> Detection: ...
    @overload
    def __getitem__(self, index: slice) -> list[Detection]: ...
    def __getitem__(self, index: int | slice) -> Detection | list[Detection]:
        positions = range(len(self))[index]
        return self.build(positions) if isinstance(positions, range) else self.build([positions])[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
