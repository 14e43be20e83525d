"""Flows with frames in them, for tests of the worker's pure parts."""

import itertools

from dualplane.runtime.data.plane import Delivered
from dualplane.schemas.codec import encode
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint
from dualplane.schemas.wire.frames import Frame
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.telemetry.stream_stats import StreamStats

tags = itertools.count(1)


def flow_of(name="t/cam", backlog=0, saved=None, **spec):
    spec, saved = StreamSpec(model="m", **spec), saved or Checkpoint()
    return ReorderBuffer(name, spec, StreamStats(), saved, blameless=saved.released, backlog=backlog, wall_offset_s=0.0)


def deliver(flow, *seqs, sent_at=0.0, now_s=0.0, returns=0, **fields):
    for seq in seqs:
        frame = Frame(**{"run": "r", "seq": seq, "sent_at": sent_at, "captured_at": 0, "image": b"0"} | fields)
        flow.accept(Delivered(encode(frame), next(tags), returns), now_s)
    return flow
