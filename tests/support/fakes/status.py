"""Small clusters of records and heartbeats, and the status that a gateway builds of them."""

from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.schemas.records.cluster import Assignment
from tests.support.fakes.cluster import FakeCluster


def one_running_stream(service_s=0.01, reported=None, **spec):
    cluster = FakeCluster()
    cluster.stream("t/cam", **spec)
    cluster.put(Assignment(name="t/cam", worker="a", admitted_fps=1))
    cluster.worker("a", service_s, running=["t/cam"], **reported or {})
    cluster.member("migrator", "m")
    cluster.wait(5)
    return cluster


def status_of(cluster, **seen):
    return build_status(cluster.records, cluster.membership, Observations(**seen), cluster.now_s)


def running_streams(*names, **reported):
    cluster = FakeCluster()
    cluster.worker("a", 0.01)
    for name in names:
        cluster.stream(name, deadline=0.25)
    cluster.schedule()
    cluster.worker("a", 0.01, running=names, **reported)
    cluster.wait(0.25)
    return cluster
