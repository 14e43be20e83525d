"""Outputs, in metrics."""

from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.gateway.outputs.accounts import FATES
from dualplane.gateway.outputs.dispatch import Dispatch
from dualplane.runtime.service.metrics import counter, gauge, stream_labels

_LABELS = ("tenant", "output")


def output_metrics(dispatch: Dispatch) -> Iterator[Metric]:
    outputs = {stream_labels(each.name): each for each in dispatch.describe()}
    accounts = {key: dispatch.accounts.of(each.name) for key, each in outputs.items()}
    fates = {(*key, fate): each.counts[fate] for key, each in accounts.items() for fate in FATES}
    failures = {key: each.counts["failures"] for key, each in accounts.items()}
    losing = {key: float(bool(each.recent_losses())) for key, each in accounts.items()}
    gaps = {key: each.gaps for key, each in outputs.items()}
    backlogs = {key: each.backlog for key, each in outputs.items()}
    kept = {key: each.kept for key, each in outputs.items()}
    failing = {key: float(each.state == "failing") for key, each in outputs.items()}
    yield counter("output_messages", "Events or results: sent, rejected, shed or discarded.", fates, *_LABELS, "fate")
    yield counter("output_failures", "Tries that failed.", failures, *_LABELS)
    yield counter("output_gaps", "Losses of an unknown number of messages.", gaps, *_LABELS)
    yield gauge("output_backlog", "Batches of results that wait to be sent.", backlogs, *_LABELS)
    yield gauge("output_kept", "Rejected messages that can be sent again.", kept, *_LABELS)
    yield gauge("output_failing", "1 while an output cannot deliver.", failing, *_LABELS)
    yield gauge("output_losing", "1 for 10 minutes after an output has lost messages.", losing, *_LABELS)
