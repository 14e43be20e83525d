"""What the status calls broken, and how it gathers streams under one cause."""

import pytest

from dualplane.gateway.health.progress import Inactivity
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.tenant_view import tenant_view
from dualplane.schemas.api import causes
from dualplane.schemas.control.heartbeat import RecentLosses
from dualplane.schemas.records.cluster import Assignment, DrainRecord
from tests.support.fakes.cluster import FakeCluster
from tests.support.fakes.status import one_running_stream, running_streams, status_of


def problems(fake, tenant=None):
    status = build_status(fake.records, fake.membership, Observations(), 0.0)
    return [each for each in (tenant_view(status, tenant) if tenant else status).problems if each.streams]


def test_streams_that_find_no_room_are_one_problem_for_each_tenant_with_a_fix():
    fake = FakeCluster()
    for worker in "ab":
        fake.worker(worker, 0.1)
    for name in ("shop/1", "shop/2", "shop/3", "yard/1"):
        fake.stream(name, fps=20)
    fake.schedule()
    shop, yard = problems(fake)
    assert (shop.subject, shop.streams) == ("3 streams of shop", ["shop/1", "shop/2", "shop/3"])
    assert shop.message.startswith("not admitted: a has room for 9 of the 20 frames/s asked of m; b has room for 9")
    assert (yard.subject, yard.fix) == ("stream yard/1", "lower fps, or add a worker")
    assert (problems(fake, "shop"), problems(fake, "yard"), problems(fake, "other")) == ([shop], [yard], [])


def test_a_refusal_from_before_an_edit_is_not_given_as_the_answer_to_it():
    fake = FakeCluster()
    fake.worker("a", 0.1)
    fake.stream("t/cam", fps=20)
    fake.schedule()
    fake.stream("t/cam", fps=15)
    [stream] = build_status(fake.records, fake.membership, Observations(), 0.0).streams
    assert (stream.state, stream.reason) == ("waiting", None)
    fake.schedule()
    assert "of the 15 frames/s" in problems(fake)[0].message


def test_a_model_that_is_being_measured_is_not_broken_but_a_pool_of_drained_workers_is():
    fake = FakeCluster()
    fake.worker("a")
    fake.stream("t/cam")
    fake.schedule()
    assert problems(fake) == []
    fake.put(DrainRecord(name="a"))
    fake.schedule()
    [problem] = problems(fake)
    assert (problem.message, problem.fix.split()[0]) == ("a is draining", "resume")


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        ({"lost": {"past deadline": 2}}, None),
        ({"lost": {"past deadline": 40}, "frames": 1000}, None),
        ({"lost": {"past deadline": 5, "queue full": 5}}, "20% of its frames miss the deadline of 250 ms on a"),
        ({"lost": {}, "overdue": 1.0}, "100% of its frames miss the deadline"),
        ({"lost": {"bad image": 1}}, None),
        ({"lost": {"bad image": 25}, "fault": "cut; short"}, "50% of its frames are bad images (last: cut; short)"),
        ({"lost": {"model failed": 1}, "fault": "NaN"}, "model m fails on a, for 1 of its last 50 frames (last: NaN)"),
    ],
)
def test_losses_are_a_problem_unless_they_are_a_hiccup(losses, words):
    found = problems(running_streams("t/cam", losses=RecentLosses(**{"frames": 50} | losses)))
    assert [words in each.message and bool(each.fix) for each in found] == ([True] if words else [])


def test_the_problem_and_the_status_count_the_same_misses():
    now = status_of(running_streams("t/cam", losses=RecentLosses(frames=50, lost={"past deadline": 10}, overdue=0.8)))
    assert now.streams[0].missed.model_dump() == {"frames": 50, "skipped": 10, "overdue": 40}
    assert now.problems[-1].message.startswith("100% of its frames miss the deadline of 250 ms on a (50 of 50 in the")


def test_an_overload_is_told_once_and_not_again_as_lateness():
    late = RecentLosses(frames=50, lost={"past deadline": 20})
    [problem] = problems(running_streams("t/1", "t/2", fps=5, allowed_fps=2, losses=late))
    assert problem.message == "they are slowed to less than they send, because a is overloaded"


@pytest.mark.parametrize(
    ("still", "state", "found"),
    [
        (Inactivity(7), "idle", []),
        (Inactivity(7, is_overdue=True), "idle", [(causes.IDLE, "no frames are sent", 7)]),
        (Inactivity(7, "worker"), "stalled", [(causes.STALLED, "a holds frames and answers none", 7)]),
    ],
)
def test_a_stream_that_stands_still_does_not_count_as_running(still, state, found):
    now = status_of(one_running_stream(), inactive={"t/cam": still})
    assert (now.streams[0].state, now.streams[0].since) == (state, 7)
    assert [(each.cause, each.message, each.since) for each in now.problems] == found


def test_a_recording_is_not_finished_while_its_frames_are_stuck_on_the_broker():
    fake = one_running_stream(source="/clip.mp4", delivery="lossless")
    fake.put(Assignment(name="t/cam", worker="a", finished_source="/clip.mp4"))
    assert status_of(fake, inactive={"t/cam": Inactivity(7, is_overdue=True)}).streams[0].state == "finished"
    now = status_of(fake, inactive={"t/cam": Inactivity(7, "broker")})
    assert (now.streams[0].state, [each.cause for each in now.problems]) == ("stalled", [causes.STALLED])


def test_a_dead_camera_stays_a_problem_while_its_stream_has_another():
    fake = one_running_stream(source="rtsp://cam/1")
    fake.put(Assignment(name="t/cam", worker="a", ingest="i", admitted_fps=1))
    fake.member("ingest", "i", {"t/cam": "running"}, {"camera": "unreachable", "reason": "it is off; plug it in"})
    fake.wait(1)
    [camera] = status_of(fake).problems
    fake.member("worker", "a", {"t/cam": "starting"}, {"reason": "cannot reach RabbitMQ; start it"})
    fake.wait(1)
    assert camera in status_of(fake).problems
    del fake.beating["a"]
    fake.wait(2)
    assert camera in status_of(fake).problems


def test_a_tenant_is_not_told_to_restart_what_it_cannot():
    seen = Observations(inactive={"t/cam": Inactivity(7, "queue")})
    fake = one_running_stream()
    [found] = build_status(fake.records, fake.membership, seen, fake.now_s, for_tenants=True).problems
    assert found.fix == "tell the cluster's admin"
