"""A constant-velocity Kalman filter for many boxes at once. It estimates the whole object, also where that is hidden.

The four axes (centre x, centre y, width, height) are independent, so each has a 2x2 covariance and no matrix is
inverted. Time is in frames. A library's filter would step one box at a time, by BLAS.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.vision.tracking.boxes import Doubles, Flags

Estimates = NDArray[np.float64]
"""[5, boxes, 4]: position, velocity, position variance, covariance and velocity variance, for each axis."""

SURPRISE_SIGMAS = 5.0
"""Noise explains no more than this."""

# Standard deviations, as shares of the box's size. Arms and legs make a width less steady than a height.
_DETECTOR_NOISE = np.array([0.09, 0.04, 0.1, 0.022])
_CUT_WIDTH_NOISE = 0.4
_DRIFT = 0.007
_FIRST_SPEED = 0.23
# The same, in a second.
_RESIZING = 0.1
_ACCELERATION = 0.37
_LEAST_FIRST_SPEED = 1.5
# Standard deviations, as shares of the object's speed.
_BRAKING = 0.11
_TURNING = 0.045

_SHRINKING_DOUBT, _GROWING_DOUBT = 0.66, 0.055
"""How much of a change of size counts as noise. A box is more often too small than too large."""
_MOVES = np.array([1.0, 1.0, 0.0, 0.0])
"""Sizes get no velocity, or a lost box would shrink to nothing."""
_FORESHORTENING = np.array([1.0, 0.16, 0.0, 0.0])
"""Of variances. Most cameras look at the floor from the side, and a track soon shows if this one does not."""
_SIDE_OF_AXIS = np.array([2, 3, 2, 3])


class Innovation(NamedTuple):
    """How detections differ from their tracks' predictions. Each field has a column for x and one for y."""

    shift: Doubles
    """Of the point of the box that `pivot` gives."""
    growth: Doubles
    pivot: Doubles
    """From 0 if only the box's left or top side can be believed, to 1 if only the other can."""
    is_cut: Flags
    """The frame's border explains the growth."""
    is_odd: Flags
    """Only one side has moved, and far: something hides a part, such as the legs, or no longer does."""


def start(boxes: Doubles, is_cut: Flags, peers: Estimates, frame_s: float) -> Estimates:
    """A new track is expected to move about as fast as its `peers`, which adapts to the camera."""
    speeds_squared = (np.square(peers[1]) / _areas(peers[0])).sum(axis=0)
    usual = (speeds_squared + _FIRST_SPEED * _FIRST_SPEED) / (peers.shape[1] + 1) * _MOVES
    least = _LEAST_FIRST_SPEED * frame_s
    # What comes in over the border shows only a sliver of itself.
    areas = np.repeat(_areas(boxes), 4, axis=1)
    areas[:, :2] = np.maximum(areas[:, :2], np.square(boxes[:, :1:-1]) * is_cut)
    estimates = np.zeros((5, len(boxes), 4))
    estimates[0] = boxes
    estimates[2] = detector_variance(boxes)
    estimates[2, :, 2] += np.square(boxes[:, 2] * _CUT_WIDTH_NOISE) * is_cut.any(axis=1)
    estimates[4] = areas * (usual + least * least * _FORESHORTENING)
    return estimates


def stop(estimates: Estimates, which: int | slice) -> None:
    """In place."""
    estimates[1::2, which] = 0.0


def rescale(estimates: Estimates, across: float, down: float) -> Estimates:
    factors = np.array([across, down] * 2)
    return np.concatenate([estimates[:2] * factors, estimates[2:] * np.square(factors)])


def predict(estimates: Estimates, frames: Doubles, frame_s: float) -> Estimates:
    """Moves each estimate on by its own number of frames, in one step."""
    position, velocity, position_variance, covariance, velocity_variance = estimates
    steps, squares = frames[:, None], np.square(velocity)
    drift_by_axis = [_DRIFT * _DRIFT] * 2 + [_RESIZING * _RESIZING * frame_s] * 2
    drift = np.square(position.take(_SIDE_OF_AXIS, 1)) * drift_by_axis
    any_way = _areas(position) * (_ACCELERATION * _ACCELERATION * frame_s * frame_s * frame_s)
    any_way += (squares[:, :1] + squares[:, 1:2]) * (_TURNING * _TURNING)
    acceleration = steps * (any_way * _FORESHORTENING + squares * (_BRAKING * _BRAKING))
    return np.array(
        [
            position + steps * velocity,
            velocity,
            position_variance + steps * (drift + 2 * covariance + steps * (velocity_variance + acceleration / 3)),
            covariance + steps * (velocity_variance + acceleration / 2),
            velocity_variance + acceleration,
        ]
    )


def correct(predicted: Estimates, seen: Innovation, noise: Doubles, frames: Doubles) -> tuple[Estimates, Flags]:
    """`noise` is the variance of each measured box. Also says which boxes were too far off for noise to explain.

    An odd size changes no estimate.
    """
    corrected = predicted.copy()
    size_variance, growth = predicted[2, :, 2:], seen.growth
    size_noise = noise[:, 2:] + np.square(growth) * np.where(growth < 0, _SHRINKING_DOUBT, _GROWING_DOUBT)
    size_gain = size_variance / (size_variance + size_noise)
    resized = growth * np.where(seen.is_cut, growth > 0, size_gain) * ~seen.is_odd
    corrected[0, :, 2:] += resized
    corrected[2, :, 2:] = size_gain * size_noise

    position, velocity, position_variance, covariance, velocity_variance = predicted[:, :, :2]
    noise, shift = noise[:, :2], seen.shift
    # What noise cannot explain is a sudden start, stop or turn. A settled filter would lag and lose the object.
    unexplained = np.maximum(np.square(shift) - SURPRISE_SIGMAS * SURPRISE_SIGMAS * (position_variance + noise), 0)
    share = 1 / (2 * frames[:, None])
    position_variance, covariance = position_variance + unexplained, covariance + unexplained * share
    total = position_variance + noise
    position_gain, velocity_gain = position_variance / total, covariance / total
    corrected[:, :, :2] = (
        position + position_gain * shift - (seen.pivot - 0.5) * resized,
        velocity + velocity_gain * shift,
        position_gain * noise,
        velocity_gain * noise,
        velocity_variance + unexplained * 2 * np.square(share) - velocity_gain * covariance,
    )
    return corrected, unexplained.any(axis=1)


def detector_variance(boxes: Doubles) -> Doubles:
    variance: Doubles = np.square(boxes.take(_SIDE_OF_AXIS, 1) * _DETECTOR_NOISE)
    return variance


def _areas(boxes: Doubles) -> Doubles:
    return boxes[:, 2:3] * boxes[:, 3:]
