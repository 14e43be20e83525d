"""Which services are missed, through deaths, goodbyes and restarts."""

from dualplane.gateway.state.expected_services import missing_services, plan_service_records
from dualplane.policy.cluster.membership import Membership
from dualplane.schemas.api import causes
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import ServiceRecord
from tests.support.fakes.status import one_running_stream, status_of


def missing_after_update(world, after_s=5):
    world.wait(after_s)
    plan = plan_service_records(world.records, world.membership, world.now_s)
    for record in plan.write:
        world.put(record)
    for name in plan.delete:
        world.delete(ServiceRecord, name)
    return [each.name for each in missing_services(world.records, world.membership, world.now_s)]


def restart_the_gateway(world):
    world.membership = Membership("scheduler", "me")


def test_a_dead_worker_is_one_problem_through_restarts_and_for_hours_until_it_returns():
    world = one_running_stream()
    assert missing_after_update(world) == []
    heartbeat, died_at = world.beating.pop("a"), world.now_s
    assert missing_after_update(world) == ["worker/a"]
    assert missing_after_update(world, after_s=700) == ["worker/a"]
    restart_the_gateway(world)
    assert missing_after_update(world, after_s=0.25) == ["worker/a"]
    [problem] = status_of(world).problems
    assert (problem.cause, problem.since, problem.streams) == (causes.WORKER_DOWN, died_at, ["t/cam"])
    assert "`dualplane worker forget a`" in problem.fix
    assert [(each.name, each.state) for each in status_of(world).workers] == [("a", "silent")]
    world.beating["a"] = heartbeat
    assert (missing_after_update(world), status_of(world).problems) == ([], [])


def test_a_worker_that_was_forgotten_or_said_goodbye_is_not_missed():
    world = one_running_stream()
    world.worker("b")
    missing_after_update(world)
    world.membership.hear(world.beating.pop("b").model_copy(update={"gone": True}), world.now_s)
    del world.beating["a"]
    assert missing_after_update(world) == ["worker/a"]
    world.delete(ServiceRecord, "worker/a")
    assert (missing_after_update(world), status_of(world).workers) == ([], [])


def test_a_newcomer_replaces_any_service_but_a_worker_that_was_seen_to_die():
    world = one_running_stream()
    world.worker("b")
    missing_after_update(world)
    del world.beating["a"], world.beating["m"]
    missing_after_update(world)
    del world.beating["b"]
    restart_the_gateway(world)
    assert missing_after_update(world) == ["migrator/m", "worker/a", "worker/b"]
    world.member("migrator", "n")
    for name in "cd":
        world.worker(name)
    assert missing_after_update(world) == ["worker/a"]


def test_the_services_of_a_dead_box_are_one_problem():
    world = one_running_stream()
    for role, name in (("worker", "w2"), ("ingest", "i2")):
        world.member(role, name)
        world.beating[name] = world.beating[name].model_copy(update={"host": "box-2"})
    missing_after_update(world)
    del world.beating["w2"], world.beating["i2"]
    world.wait(2)
    [problem] = status_of(world).problems
    assert (problem.subject, problem.message) == ("host box-2", "ingest i2, worker w2 have gone silent")


def test_a_worker_that_leaves_because_its_gpu_failed_is_missed():
    world = one_running_stream()
    missing_after_update(world)
    failed = [DeviceReport(id="cuda:0", name="gpu", slots=1, fault="it fell off the bus")]
    world.membership.hear(world.beating.pop("a").model_copy(update={"gone": True, "devices": failed}), world.now_s)
    assert missing_after_update(world) == ["worker/a"]


def test_a_service_that_comes_back_after_a_goodbye_replaces_nobody():
    world = one_running_stream()
    world.worker("b")
    missing_after_update(world)
    del world.beating["a"]
    restart_the_gateway(world)
    heartbeat = world.beating.pop("b")
    world.membership.hear(heartbeat.model_copy(update={"gone": True}), world.now_s)
    assert missing_after_update(world) == ["worker/a"]
    world.beating["b"] = heartbeat
    assert missing_after_update(world) == ["worker/a"]


def test_a_worker_that_dies_just_after_the_cluster_was_restarted_is_missed():
    world = one_running_stream()
    missing_after_update(world)
    world.delete(ServiceRecord, "worker/a")
    restart_the_gateway(world)
    missing_after_update(world, after_s=1)
    del world.beating["a"]
    assert missing_after_update(world) == ["worker/a"]
