"""A figure from several trials, with the range that the true one is likely to be in."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import numpy as np

_RESAMPLES = 10_000
_DIGITS = 3


class Interval(TypedDict):
    """`low` to `high` is the 95% bootstrap interval. With five trials or fewer, a median's is their whole range."""

    value: float
    low: float
    high: float
    trials: int


def median_interval(values: Iterable[float]) -> Interval:
    return _bootstrap(list(values), np.median)


def mean_interval(values: Iterable[float]) -> Interval:
    return _bootstrap(list(values), np.mean)


def _bootstrap(values: list[float], statistic: Callable[..., Any]) -> Interval:
    resampled = statistic(np.random.default_rng(0).choice(values, (_RESAMPLES, len(values))), axis=1)
    value, low, high = (
        round(float(each), _DIGITS) for each in (statistic(values), *np.quantile(resampled, (0.025, 0.975)))
    )
    return Interval(value=value, low=low, high=high, trials=len(values))
