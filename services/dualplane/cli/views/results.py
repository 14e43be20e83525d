"""A result as one line of text."""

import contextlib
from collections import Counter
from datetime import datetime

from dualplane.cli.terminal import counted, report_reply
from dualplane.schemas.wire.results import OK, Event, Result

_CLASSES_SHOWN = 3
_NO_TIME = "-".ljust(len("2000-01-01 00:00:00.000"))


def findings(result: Result) -> str:
    if result.status != OK:
        return result.reason or ""
    if result.embedding is not None:
        return f"an embedding of {len(result.embedding)} values"
    if result.tensors:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in result.tensors.items())
    classes = ", ".join(f"{each.label} {each.score:.2f}" for each in result.classes[:_CLASSES_SHOWN])
    return counted(Counter(detection.label for detection in result.detections)) or classes or "nothing"


def report_result(result: Result, *, as_json: bool) -> None:
    texts = [*map(_live_text, result.events), *(_live_text(event, muted=True) for event in result.muted)]
    events = "".join(f"  [{text}]" for text in texts)
    frame = f"{_local_time(result.captured_at)}  {result.stream}  #{result.seq}"
    report_reply(result, f"{frame}  {result.status}  {findings(result)}{events}", as_json=as_json)


def _local_time(unix_s: float | None) -> str:
    """A frame that never reached a worker has none, and a producer may give any number."""
    if unix_s is not None:
        with contextlib.suppress(OverflowError, OSError, ValueError):
            return datetime.fromtimestamp(unix_s).isoformat(" ", "milliseconds")
    return _NO_TIME


def _live_text(event: Event, *, muted: bool = False) -> str:
    """Just after a crash, an event may be of an earlier frame than its result."""
    return event_text(event, muted=muted) + (f", in frame #{event.seq}" if event.seq is not None else "")


def event_text(event: Event, *, muted: bool) -> str:
    words = (event.label, event.type, event.zone, event.line, event.direction, event.state)
    lasted = None if event.seconds is None else f"after {'at least ' * (event.seen is False)}{event.seconds:.1f} s"
    text = " ".join(filter(None, (*words, lasted)))
    if event.seen is False:
        text += ", end not seen"
    if muted:
        text += ", muted"
    return f"{text}: {event.reason}" if event.reason else text
