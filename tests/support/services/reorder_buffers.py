"""Reorder buffers with frames in them, for tests of the worker's parts."""

import itertools

from dualplane.runtime.data.plane import Delivered
from dualplane.schemas.codec import encode
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint
from dualplane.schemas.wire.frames import Frame
from dualplane.worker.streams.active_stream import ActiveStream
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.streams.result_queue import ResultQueue
from dualplane.worker.telemetry.stream_stats import StreamStats

tags = itertools.count(1)


def buffer_of(name="t/cam", backlog=0, saved=None, **spec):
    stream, saved = ActiveStream(name, StreamSpec(**{"model": "m"} | spec), StreamStats()), saved or Checkpoint()
    return ReorderBuffer(ResultQueue(stream, saved), owner_survived=saved.released, backlog=backlog, wall_offset_s=0.0)


def deliver(buffer, *seqs, sent_at=0.0, now_s=0.0, returns=0, **fields):
    for seq in seqs:
        frame = Frame(**{"run": "r", "seq": seq, "sent_at": sent_at, "captured_at": 0, "image": b"0"} | fields)
        buffer.accept(Delivered(encode(frame), next(tags), returns), now_s)
    return buffer


def publishable(buffer):
    """After the ordered stages, as the pipeline would run them."""
    for delivery in buffer.take_in_order():
        buffer.results.finalize(delivery)
    return buffer.results.publishable()
