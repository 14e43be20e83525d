"""A real cluster on emulated links. See docs/developers/testbed.md."""

from benchmarks.testbed.cluster import Testbed, WorkerHost
from benchmarks.testbed.network import Host, Network
from benchmarks.testbed.ports import Counters, Port

__all__ = ["Counters", "Host", "Network", "Port", "Testbed", "WorkerHost"]
