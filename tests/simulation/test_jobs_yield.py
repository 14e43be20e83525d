"""Video jobs beside cameras, on the real scheduler, migrator and workers, on virtual time."""

import pytest

from dualplane.gateway.controllers.video_jobs import BACKGROUND_STREAM
from dualplane.gateway.jobs.views import live_view
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.schemas.api.jobs import VideoWork
from dualplane.schemas.names import job_stream
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.records.jobs import Attempt, JobRecord, JobRun
from dualplane.worker.scheduling.rate_allocator import Headroom, RateAllocator
from tests.support.clusters.virtual import WORKER_FPS, Camera, play
from tests.support.fakes.cluster import FakeCluster, proposed_moves
from tests.support.services.reorder_buffers import buffer_of, deliver

END_S = 16


def jobs(tenant, fps, count=1):
    return [Camera(job_stream(tenant, str(number)), fps / count, BACKGROUND_STREAM) for number in range(count)]


def cameras(tenant, fps, options=None, **more):
    return [Camera(f"{tenant}/cam-{number}", fps / 2, options or {}, **more) for number in range(2)]


def assert_unharmed(played, tenant, fps):
    assert played.statuses(f"{tenant}/cam") == {"ok"}
    assert played.rates(f"{tenant}/cam", 10, END_S)["ok"] == pytest.approx(fps, rel=0.06)
    own = (each for each in played.outcomes if each.stream.startswith(f"{tenant}/cam"))
    assert max(each.seen_s - each.sent_s for each in own if each.sent_s > 10) < 1


@pytest.mark.parametrize(
    ("limit", "all_fps", "workers", "count", "options", "added_s"),
    [
        ({"ceiling": 0.4}, 0.4 * WORKER_FPS, 1, 2, {}, 0),
        ({"ceiling": 0.2}, 0.4 * WORKER_FPS, 2, 2, {"fps": 10}, 6),
        ({"ceiling": 0.2}, 0.4 * WORKER_FPS, 2, 1, {"delivery": "lossless"}, 6),
        ({"max_bandwidth": 27}, 27, 2, 1, {}, 6),  # A frame is one byte.
        ({}, WORKER_FPS, 1, 2, {"delivery": "lossless"}, 6),
    ],
)
def test_jobs_get_what_their_tenants_cameras_leave(limit, all_fps, workers, count, options, added_s):
    streams = jobs("t", 1.2 * all_fps, count) + cameras("t", 20, options, added_s=added_s)
    played = play(streams, {"t": limit}, workers=workers, end_s=END_S)
    assert_unharmed(played, "t", 20)
    assert played.rates("t/", 11, END_S)["ok"] == pytest.approx(all_fps, rel=0.12)


def test_jobs_wait_while_cameras_need_the_whole_ceiling_and_then_finish():
    job = Camera(job_stream("t", "0"), 50, BACKGROUND_STREAM, added_s=6, stops_s=8)
    played = play([job, *cameras("t", 12, stops_s=END_S)], {"t": {"ceiling": 0.2}}, end_s=END_S, drain_s=12)
    assert_unharmed(played, "t", 12)
    assert (played.statuses(job.name), played.unanswered) == ({"ok"}, {})


@pytest.mark.parametrize("workers", [1, 2])
def test_cameras_have_their_tenants_guarantee_first_and_its_job_has_the_rest(workers):
    floods = [Camera(f"other/{number}", 35) for number in range(2 * workers)]
    tenants = {"t": {"guaranteed": 0.6 / workers}, "other": {"guaranteed": 0.4, "weight": 100}}
    played = play(jobs("t", 45) + cameras("t", 26) + floods, tenants, workers=workers, end_s=END_S)
    assert_unharmed(played, "t", 26)
    assert played.share("t/", 10, END_S) == pytest.approx(0.6, abs=0.07)


def test_a_job_without_a_guarantee_yields_to_the_cameras_of_others_but_not_to_their_flood():
    played = play(jobs("lab", 45) + cameras("t", 48, added_s=5), {"lab": {}, "t": {}}, end_s=END_S)
    assert_unharmed(played, "t", 48)
    assert played.share("lab", 10, END_S) == pytest.approx(1 - 48 / WORKER_FPS, abs=0.07)
    flooded = play(jobs("lab", 45) + cameras("t", 80), {"lab": {}, "t": {}}, end_s=END_S)
    assert flooded.share("lab", 10, END_S) == pytest.approx(0.5, abs=0.1)  # Seeds give 0.48 to 0.58.


def test_a_job_leaves_a_camera_its_part_of_the_link():
    camera, job = (
        buffer_of("t/cam").stream,
        deliver(buffer_of(job_stream("t", "j"), **BACKGROUND_STREAM), *range(32)).stream,
    )
    camera.stats.start_at(10, 60_000, 0.0)
    job.stats.start_at(10, 10_000, 0.0)
    rates = RateAllocator().allocate({camera: 0.001, job: 0.001}, {}, Headroom(0.5, 100_000), 1.0)
    assert {stream: round(rate.fps) for stream, rate in rates.items()} == {job: 30}


def with_a_job_on_b(tenant, streams_on_a, **spec):
    """Each worker does 100 frames a second, each stream sends 10, and the job fills its worker."""
    cluster, job = FakeCluster(), job_stream(tenant, "j")
    cluster.member("migrator", "m")
    cluster.put(TenantRecord(name=tenant, spec=spec))
    names = [f"t/{number}" for number in range(streams_on_a)]
    for name in names:
        cluster.stream(name)
    cluster.stream(job, **BACKGROUND_STREAM)
    cluster.worker("a", 0.01, running=names, fps=10)
    cluster.worker("b", 0.01, running=[job], fps=100, held=32)
    assert cluster.schedule()[job] == "b"
    return cluster


@pytest.mark.parametrize(
    ("tenant", "guaranteed", "yields"), [("t", 0, True), ("t", 0.5, True), ("lab", 0, True), ("lab", 0.5, False)]
)
def test_the_room_that_a_job_would_yield_is_free_for_streams_that_start_or_move(tenant, guaranteed, yields):
    cluster = with_a_job_on_b(tenant, 9, guaranteed=guaranteed)
    assert {(move.stream[:2], move.target) for move in proposed_moves(cluster)} == ({("t/", "b")} if yields else set())
    cluster.stream("t/new")
    assert cluster.schedule()["t/new"] == ("b" if yields else "a")


def test_a_job_moves_from_behind_a_stream_to_an_idle_worker():
    cluster, job = FakeCluster(), job_stream("t", "j")
    cluster.stream("t/cam")
    cluster.stream(job, **BACKGROUND_STREAM)
    cluster.worker("a", 0.01, running=["t/cam", job], fps=50)
    cluster.schedule()
    cluster.worker("idle", 0.01)
    assert [(move.stream, move.target) for move in proposed_moves(cluster)] == [(job, "idle")]


@pytest.mark.parametrize(("at_limit", "reason"), [(True, "which go first under its ceiling"), (False, None)])
def test_a_job_says_when_it_waits_for_its_tenants_streams_and_that_is_no_problem(at_limit, reason):
    cluster = with_a_job_on_b("t", 2, ceiling=0.1)
    cluster.member("ingest", "ingest")
    cluster.worker("b", 0.01, running=[job_stream("t", "j")], held=32, allowed_fps=0, at_limit=at_limit)
    cluster.put(JobRun(name="j", attempt=Attempt(number=1, started_at=0)))
    cluster.schedule()
    record = JobRecord(name="j", tenant="t", user="u", work=VideoWork(model="m", file="0" * 32), submitted_at=0)
    job = live_view(record, cluster.records, cluster.membership, 1.0)
    assert job.state == "running"
    assert reason in job.reason if reason else job.reason is None
    problems = build_status(cluster.records, cluster.membership, Observations(), 1.0).problems
    assert [each for each in problems if "job" in each.subject or "slowed" in each.message] == []
