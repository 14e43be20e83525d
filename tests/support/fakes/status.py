"""Small clusters of records and heartbeats, and the status that a gateway builds of them."""

from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.schemas.records.cluster import Assignment
from tests.support.fakes.cluster import World


def one_running_stream(service_s=0.01, reported=None, **spec):
    world = World()
    world.stream("t/cam", **spec)
    world.put(Assignment(name="t/cam", worker="a", admitted_fps=1))
    world.worker("a", service_s, running=["t/cam"], **reported or {})
    world.member("migrator", "m")
    world.wait(5)
    return world


def status_of(world, **seen):
    return build_status(world.records, world.membership, Observations(**seen), world.now_s)


def running_streams(*names, **reported):
    world = World()
    world.worker("a", 0.01)
    for name in names:
        world.stream(name, deadline=0.25)
    world.schedule()
    world.worker("a", 0.01, running=names, **reported)
    world.wait(0.25)
    return world
