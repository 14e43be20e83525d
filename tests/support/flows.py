"""Flows with frames in them, for tests of the worker's pure parts."""

import itertools

from dualplane.runtime.data import Delivered
from dualplane.schemas.checkpoint import Checkpoint
from dualplane.schemas.codec import encode
from dualplane.schemas.frames import Frame
from dualplane.schemas.site import StreamSpec
from dualplane.worker.flow import Flow
from dualplane.worker.tally import Tally

tags = itertools.count(1)


def flow_of(name="t/cam", backlog=0, saved=None, **spec):
    spec, saved = StreamSpec(model="m", **spec), saved or Checkpoint()
    return Flow(name, spec, Tally(), saved, blameless=saved.released, backlog=backlog, wall_offset_s=0.0)


def deliver(flow, *seqs, sent_at=0.0, now_s=0.0, returns=0, **fields):
    for seq in seqs:
        frame = Frame(**{"run": "r", "seq": seq, "sent_at": sent_at, "captured_at": 0, "image": b"0"} | fields)
        flow.accept(Delivered(encode(frame), next(tags), returns), now_s)
    return flow
