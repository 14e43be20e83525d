"""Builds Prometheus metrics. Services read them off their state at each scrape, and keep no metric objects."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from dualplane.schemas.names import name_of, tenant_of

Samples = float | Mapping[Any, float]
"""One value, or one for each tuple of label values."""


def gauge(name: str, help_text: str, samples: Samples, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"dualplane_{name}", help_text, labels=labels), samples)


def counter(name: str, help_text: str, samples: Samples, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"dualplane_{name}", help_text, labels=labels), samples)


def stream_labels(stream: str) -> tuple[str, str]:
    """The values of `tenant` and `stream`."""
    return tenant_of(stream), name_of(stream)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in (samples if isinstance(samples, Mapping) else {(): samples}).items():
        family.add_metric(labels, value)
    return family
