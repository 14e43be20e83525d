"""A constant-velocity Kalman filter for many boxes at once.

The four axes (centre x, centre y, width, height) are independent, so each has a 2x2 covariance and no matrix is
inverted. Time is in frames. The frame rate is unknown, so the noise grows with an object's own speed: what moves far
in one frame can also change course by much in one frame. A library's filter would step one box at a time, by BLAS.
"""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Estimates = NDArray[np.float64]
"""[5, boxes, 4]: position, velocity, position variance, covariance and velocity variance, for each axis."""

# Standard deviations, as shares of the box's size.
_DETECTOR_NOISE = np.array([0.05, 0.05, 0.08, 0.08])
_FIRST_SPEED = 0.7
_LEAST_FIRST_SPEED = 0.2
_DRIFT = np.array([0.01, 0.01, 0.03, 0.03])
_ACCELERATION = 0.004
# Standard deviations, as shares of the object's speed.
_DRIFT_BY_SPEED = 0.1
_BRAKING = 0.15
_TURNING = 0.05

_MANOEUVRE_SIGMAS = 3.0
_MOVES = np.array([1.0, 1.0, 0.0, 0.0])
"""Sizes get no velocity, or a lost box would shrink to nothing."""
_SIDE_OF_AXIS = np.array([2, 3, 2, 3])


def start(boxes: Doubles, peers: Estimates) -> Estimates:
    """A new track is expected to move about as fast as its `peers`, which adapts to the camera and its rate."""
    speeds_squared = (np.square(peers[1]) / _areas(peers[0])).sum(axis=0)
    usual = (speeds_squared + _FIRST_SPEED * _FIRST_SPEED) / (peers.shape[1] + 1)
    estimates = np.zeros((5, len(boxes), 4))
    estimates[0] = boxes
    estimates[2] = detector_variance(boxes)
    estimates[4] = _areas(boxes) * (usual + _LEAST_FIRST_SPEED * _LEAST_FIRST_SPEED) * _MOVES
    return estimates


def stop(estimates: Estimates) -> Estimates:
    stopped = estimates.copy()
    stopped[[1, 3]] = 0.0
    return stopped


def predict(estimates: Estimates, frames: Doubles) -> Estimates:
    """Moves each estimate on by its own number of frames, in one step."""
    position, velocity, position_variance, covariance, velocity_variance = estimates
    steps = frames[:, None]
    squares = np.square(velocity)
    speed_squared = squares[:, :1] + squares[:, 1:2]
    drift = np.square(position.take(_SIDE_OF_AXIS, 1) * _DRIFT) + speed_squared * (_DRIFT_BY_SPEED * _DRIFT_BY_SPEED)
    any_way = _areas(position) * (_ACCELERATION * _ACCELERATION) + speed_squared * (_TURNING * _TURNING)
    acceleration = steps * (any_way * _MOVES + squares * (_BRAKING * _BRAKING))
    return np.array(
        [
            position + steps * velocity,
            velocity,
            position_variance + steps * (drift + 2 * covariance + steps * (velocity_variance + acceleration / 3)),
            covariance + steps * (velocity_variance + acceleration / 2),
            velocity_variance + acceleration,
        ]
    )


def correct(estimates: Estimates, boxes: Doubles, noise: Doubles, frames: Doubles) -> Estimates:
    """`noise` is the variance of each of the measured `boxes`, and `frames` is as in `predict`."""
    position, velocity, position_variance, covariance, velocity_variance = estimates
    innovation = boxes - position
    # What noise cannot explain is a sudden start, stop or turn. A settled filter would lag and lose the object.
    unexplained = np.maximum(
        np.square(innovation) - _MANOEUVRE_SIGMAS * _MANOEUVRE_SIGMAS * (position_variance + noise), 0
    )
    share = _MOVES / (2 * frames[:, None])
    position_variance, covariance = position_variance + unexplained, covariance + unexplained * share
    velocity_variance = velocity_variance + unexplained * 2 * np.square(share)

    total = position_variance + noise
    position_gain, velocity_gain = position_variance / total, covariance / total
    return np.array(
        [
            position + position_gain * innovation,
            velocity + velocity_gain * innovation,
            position_gain * noise,
            velocity_gain * noise,
            velocity_variance - velocity_gain * covariance,
        ]
    )


def detector_variance(boxes: Doubles) -> Doubles:
    variance: Doubles = np.square(boxes.take(_SIDE_OF_AXIS, 1) * _DETECTOR_NOISE)
    return variance


def _areas(boxes: Doubles) -> Doubles:
    return boxes[:, 2:3] * boxes[:, 3:]
