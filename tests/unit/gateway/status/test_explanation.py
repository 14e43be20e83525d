"""Why a stream is where it is, from records and heartbeats."""

from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.explanation import explain
from dualplane.schemas.api.status import ExplainReply
from dualplane.schemas.records.cluster import Assignment, DrainRecord, StreamRecord
from tests.support.fakes.cluster import FakeCluster


def explained(cluster, told=None, for_admin=True):
    cluster.wait(0.25)
    stream = cluster.records.of(StreamRecord)["t/cam"]
    status = build_status(cluster.records, cluster.membership, Observations(), 0.0)
    return explain(stream, status, cluster.records, cluster.membership, told, for_admin=for_admin)


def on_a(**reported):
    cluster = FakeCluster()
    cluster.stream("t/cam", fps=5, deadline=0.5)
    cluster.put(Assignment(name="t/cam", worker="a", admitted_fps=5))
    cluster.worker("a", 0.1, running=["t/cam"], fps=5, **reported)
    return cluster


def test_each_other_worker_has_its_reason_and_a_tenant_is_shown_none():
    cluster = on_a()
    for name, service_s in {"drained": 0.1, "equal": 0.1, "quick": 0.01, "slow": 0.6, "small": 0.3}.items():
        cluster.worker(name, service_s)
    cluster.worker("broken", model={"state": "failed", "reason": "no such operator"})
    cluster.put(DrainRecord(name="drained"))
    told = explained(cluster)
    assert told.placement.endswith("has stayed there; it takes 50% of a, which is 50% busy")
    assert {other.name: other.why_not for other in told.elsewhere} == {
        "broken": "it cannot load model m: no such operator",
        "drained": "it is draining",
        "equal": "it would be 50% busy, against 50% on a, which is not worth a move",
        "quick": "it would be 5% busy, against 50% on a, so this stream or another should soon move",
        "slow": "it cannot run m within 0.5 s",
        "small": "it has room for 3 of the 5 frames/s asked of m",
    }
    for_tenant = explained(cluster, for_admin=False)
    assert (for_tenant.elsewhere, "%" in for_tenant.placement) == ([], False)


def test_a_failover_is_the_reason_for_the_place_and_the_last_move():
    cluster = on_a()
    cluster.worker("b", 0.1)
    cluster.schedule()
    del cluster.beating["a"]
    cluster.schedule(after_s=2)
    told = explained(cluster)
    assert told.placement.startswith("it moved from a to b, because a was gone")
    assert [(move.source, move.target) for move in told.stream.moves] == [("a", "b")]


def test_a_refused_stream_says_what_it_lacks():
    cluster = FakeCluster()
    cluster.worker("a", 0.1)
    cluster.stream("t/cam", fps=20)
    cluster.schedule()
    told = explained(cluster)
    assert told.placement == "it has no worker: a has room for 9 of the 20 frames/s asked of m"
    assert [problem.fix for problem in told.problems] == ["lower fps, or add a worker"]


def test_frames_that_were_not_ok_come_with_their_meaning_and_the_commonest_first():
    cluster = on_a(reasons={"bad image": 1, "queue full": 7})
    shed, bad = explained(cluster, ExplainReply(ticket="", fault="cut short")).not_ok
    assert (shed.reason, shed.frames, "broker" in shed.meaning) == ("queue full", 7, True)
    assert ("cut short" in shed.meaning, "cut short" in bad.meaning) == (False, True)
