"""What a tenant is told in place of the admin's lines."""

import pytest

from dualplane.gateway.auth import tenant_wording as wording
from dualplane.gateway.health.root_causes import for_tenant
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.tenant_view import tenant_view
from dualplane.runtime.data.plane import QueueContents
from dualplane.schemas.api import causes
from dualplane.schemas.control.heartbeat import SpoolReport
from dualplane.schemas.errors import NotFound, Refused, Unavailable
from dualplane.schemas.records.cluster import Assignment, DrainRecord, SubscriptionRecord
from dualplane.schemas.records.keys import wrong_key
from dualplane.schemas.wire.reasons import HELD_BACK
from tests.support.fakes.cluster import FakeCluster


def seen_by(tenant, cluster, seen=Observations()):  # noqa: B008 - it is a tuple.
    status = build_status(cluster.records, cluster.membership, seen, 0.0, for_tenants=True)
    return tenant_view(status.model_copy(update={"problems": for_tenant(status.problems, tenant)}), tenant)


@pytest.mark.parametrize(
    ("worker", "told"),
    [
        ({"service_s": 0.1}, "not admitted: the cluster has no room for the 20 frames/s asked of m"),
        ({"model": {"state": "failed", "reason": "no /srv/m.onnx"}}, "not admitted: no worker can load model m"),
        ({"service_s": 0.01, "drained": True}, "no worker takes streams at the moment"),
    ],
)
def test_a_refusal_by_the_scheduler_keeps_its_cause_and_loses_the_workers(worker, told):
    cluster = FakeCluster()
    if worker.get("drained"):
        cluster.put(DrainRecord(name="a"))
    cluster.worker("a", worker.get("service_s"), model=worker.get("model"))
    cluster.stream("shop/1", fps=20)
    cluster.schedule()
    assert [each.message for each in seen_by("shop", cluster).problems] == [told]


def test_a_spools_folder_a_readers_address_and_the_times_of_others_models_are_left_out():
    cluster = FakeCluster()
    cluster.stream("shop/1", source="rtsp://camera/1", delivery="lossless")
    cluster.put(Assignment(name="shop/1", worker="a", ingest="i", admitted_fps=1))
    cluster.put(SubscriptionRecord(name="shop/all", pattern="shop/*"))
    cluster.worker("a", 0.01, running=["shop/1"])
    spool = SpoolReport(frames=0, size_bytes=0, max_bytes=1, trouble="the disk of /marked is nearly full; make room")
    cluster.member("ingest", "i", {"shop/1": "running"}, {"spool": spool})
    cluster.wait(0.25)
    full = QueueContents(
        waiting=9, unacknowledged=0, waiting_bytes=9, max_bytes=9, has_consumer=True, consumer_host="marked"
    )
    seen = Observations(backlogs={"shop/all": [full]})
    assert build_status(cluster.records, cluster.membership, seen, 0.0).model_dump_json().count("marked") == 4
    shop = seen_by("shop", cluster, seen)
    assert "marked" not in shop.model_dump_json()
    assert {each.cause for each in shop.problems} == {causes.SUBSCRIPTION, causes.SPOOLING}
    assert (shop.models[0].service_ms, seen_by("yard", cluster).models[0].service_ms) == (10, None)


@pytest.mark.parametrize(
    ("reword", "line", "told"),
    [
        (wording.move_reason, "a is draining", "a is draining"),
        (wording.move_reason, "a cannot reach the broker marked", "a had lost its link"),
        (wording.move_reason, "a was needed for a tenant's guarantee", "the room on a was needed"),
        (wording.move_reason, "some marked reason of another release", "a better place"),
        (wording.job_reason, HELD_BACK, HELD_BACK),
        (wording.job_reason, "tenant shop has a ceiling of 20%, and needs 45%; lower fps, or raise it", "needs 45%"),
        (wording.job_reason, "/marked/a b.mp4 is cut off at 3.0 s: 9 frames are missing; copy it", "is cut off at 3"),
        (wording.job_reason, "1 of its 9 files could not be read in full (mon/a.ts), and all the rest", "mon/a.ts"),
        (wording.job_reason, "many of tenant shop's jobs are ahead of it", "jobs are ahead of it"),
        (wording.job_reason, "it exited with code 3; see `dualplane job logs 1`", "code 3"),
        (wording.job_reason, "it needs 9 cores, and the most on one runner is 8; ask for less", "needs 9 cores"),
        (wording.job_reason, "runner r still has a container of the former job marked; wait", "no runner that could"),
        (
            wording.job_reason,
            "cannot pull a/b:1 (proxy marked:3128 (tcp) refused); check its name",
            "pull a/b:1; check",
        ),
        (wording.job_reason, "cannot fetch the video (marked); check DUALPLANE_FILES_URL", "cannot run it"),
        (wording.output_problem, wrong_key("outputs"), "another key; tell"),
        (wording.output_problem, "it refuses connections; check that it runs, and the port", "refuses connections"),
        (wording.output_problem, "RabbitMQ lacked its queue, so it may have missed messages; marked", "may have lost"),
        (wording.output_problem, "its queue filled while nobody read it, and RabbitMQ shed marked", "may have lost"),
        (wording.output_problem, "its alarms go without pictures, because marked; set DUALPLANE_X", "pictures; if"),
        (wording.output_problem, "its links to pictures lack the gateway's address; marked", "address; if"),
        (wording.output_problem, "no outputs service is running; run `marked`", "cannot send it"),
        (wording.output_problem, "it holds a rejected message, because outputs/marked.db is full; x", "cannot store"),
    ],
)
def test_a_line_keeps_what_is_the_tenants_own(reword, line, told):
    assert (told in reword(line), "marked" in reword(line)) == (True, False), reword(line)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (Unavailable("cannot reach NATS at marked:4222; start it"), "cannot store or look up changes"),
        (Unavailable("cannot write to /marked"), "out of order"),
        (Unavailable("the queue of shop/1 is full or out of reach; slow down"), "slow down"),
        (NotFound("there is no tenant 'shop'; add it, or choose from default, marked"), "has been removed"),
        (Refused("shop/1 has another producer; stop that one"), "another producer"),
    ],
)
def test_an_error_keeps_its_kind_and_names_nothing_of_the_cluster(error, told):
    plain = wording.request_error(error)
    assert (type(plain), told in str(plain), "marked" in str(plain)) == (type(error), True, False)
