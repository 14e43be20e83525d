"""The previews that a gateway keeps for the next viewer."""

from dualplane.gateway.dashboard.previews import LastPreviews, ReceivedPreview
from dualplane.policy.cluster.records import Records
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.previews import Preview


def stream(name, source="/a"):
    return StreamRecord(name=name, spec=StreamSpec(model="m", source=source))


def received(name, size_bytes=1):
    fields = {"seq": 0, "worker": "w", "width": 1, "height": 1, "detections": [], "classes": []}
    return ReceivedPreview(Preview(stream=name, image=bytes(size_bytes), **fields), 0.0)


def test_a_picture_goes_with_its_stream_or_its_source():
    last = LastPreviews(records := Records())
    for name in ("t/kept", "t/moved", "t/deleted"):
        records.assume(stream(name))
        last.keep(received(name))
    records.assume(stream("t/moved", "/b"))
    records.forget(StreamRecord, "t/deleted")
    last.sweep()
    records.assume(stream("t/deleted"))
    assert [last.find(name) for name in ("t/kept", "t/moved", "t/deleted")] == [received("t/kept"), None, None]


def test_the_oldest_make_room():
    last = LastPreviews(records := Records())
    for name in ("t/a", "t/b", "t/a", "t/c"):
        records.assume(stream(name))
        last.keep(received(name, 12 * MIB))
    assert [name for name in ("t/a", "t/b", "t/c") if last.find(name)] == ["t/a", "t/c"]
