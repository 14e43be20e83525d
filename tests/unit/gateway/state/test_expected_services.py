"""Which services are missed, through deaths, goodbyes and restarts."""

from dualplane.gateway.state.expected_services import missing_services, plan_service_records
from dualplane.policy.cluster.membership import Membership
from dualplane.schemas.api import causes
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import DrainRecord, ServiceRecord
from tests.support.fakes.status import one_running_stream, status_of


def missing_after_update(cluster, after_s=5):
    cluster.wait(after_s)
    plan = plan_service_records(cluster.records, cluster.membership, cluster.now_s)
    for record in plan.write:
        cluster.put(record)
    for name in plan.delete:
        cluster.delete(ServiceRecord, name)
    return [each.name for each in missing_services(cluster.records, cluster.membership, cluster.now_s)]


def restart_the_gateway(cluster):
    cluster.membership = Membership("scheduler", "me")


def test_a_dead_worker_is_one_problem_through_restarts_and_for_hours_until_it_returns():
    cluster = one_running_stream()
    assert missing_after_update(cluster) == []
    heartbeat, died_at = cluster.beating.pop("a"), cluster.now_s
    assert missing_after_update(cluster) == ["worker/a"]
    assert missing_after_update(cluster, after_s=700) == ["worker/a"]
    restart_the_gateway(cluster)
    assert missing_after_update(cluster, after_s=0.25) == ["worker/a"]
    [problem] = status_of(cluster).problems
    assert (problem.cause, problem.since, problem.streams) == (causes.WORKER_DOWN, died_at, ["t/cam"])
    assert "`dualplane worker forget a`" in problem.fix
    assert [(each.name, each.state) for each in status_of(cluster).workers] == [("a", "silent")]
    assert not status_of(cluster).workers[0].drained
    cluster.put(DrainRecord(name="a"))
    assert [(each.state, each.drained) for each in status_of(cluster).workers] == [("silent", True)]
    cluster.delete(DrainRecord, "a")
    cluster.beating["a"] = heartbeat
    assert (missing_after_update(cluster), status_of(cluster).problems) == ([], [])


def test_a_worker_that_was_forgotten_or_said_goodbye_is_not_missed():
    cluster = one_running_stream()
    cluster.worker("b")
    missing_after_update(cluster)
    cluster.membership.hear(cluster.beating.pop("b").model_copy(update={"gone": True}), cluster.now_s)
    del cluster.beating["a"]
    assert missing_after_update(cluster) == ["worker/a"]
    cluster.delete(ServiceRecord, "worker/a")
    assert (missing_after_update(cluster), status_of(cluster).workers) == ([], [])


def test_a_newcomer_replaces_any_service_but_a_worker_that_was_seen_to_die():
    cluster = one_running_stream()
    cluster.worker("b")
    missing_after_update(cluster)
    del cluster.beating["a"], cluster.beating["m"]
    missing_after_update(cluster)
    del cluster.beating["b"]
    restart_the_gateway(cluster)
    assert missing_after_update(cluster) == ["migrator/m", "worker/a", "worker/b"]
    cluster.member("migrator", "n")
    for name in "cd":
        cluster.worker(name)
    assert missing_after_update(cluster) == ["worker/a"]


def test_the_services_of_a_dead_box_are_one_problem():
    cluster = one_running_stream()
    for role, name in (("worker", "w2"), ("ingest", "i2")):
        cluster.member(role, name)
        cluster.beating[name] = cluster.beating[name].model_copy(update={"host": "box-2"})
    missing_after_update(cluster)
    del cluster.beating["w2"], cluster.beating["i2"]
    cluster.wait(2)
    [problem] = status_of(cluster).problems
    assert (problem.subject, problem.message) == ("host box-2", "ingest i2, worker w2 have gone silent")


def test_a_worker_that_leaves_because_its_gpu_failed_is_missed():
    cluster = one_running_stream()
    missing_after_update(cluster)
    failed = [DeviceReport(id="cuda:0", name="gpu", slots=1, fault="it fell off the bus")]
    cluster.membership.hear(
        cluster.beating.pop("a").model_copy(update={"gone": True, "devices": failed}), cluster.now_s
    )
    assert missing_after_update(cluster) == ["worker/a"]


def test_a_service_that_comes_back_after_a_goodbye_replaces_nobody():
    cluster = one_running_stream()
    cluster.worker("b")
    missing_after_update(cluster)
    del cluster.beating["a"]
    restart_the_gateway(cluster)
    heartbeat = cluster.beating.pop("b")
    cluster.membership.hear(heartbeat.model_copy(update={"gone": True}), cluster.now_s)
    assert missing_after_update(cluster) == ["worker/a"]
    cluster.beating["b"] = heartbeat
    assert missing_after_update(cluster) == ["worker/a"]


def test_a_worker_that_dies_just_after_the_cluster_was_restarted_is_missed():
    cluster = one_running_stream()
    missing_after_update(cluster)
    cluster.delete(ServiceRecord, "worker/a")
    restart_the_gateway(cluster)
    missing_after_update(cluster, after_s=1)
    del cluster.beating["a"]
    assert missing_after_update(cluster) == ["worker/a"]
