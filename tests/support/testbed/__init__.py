"""A real cluster on emulated links. See docs/developers/testbed.md."""

from tests.support.testbed.cluster import Testbed, WorkerHost
from tests.support.testbed.network import Host, Network
from tests.support.testbed.ports import Counters, Port

__all__ = ["Counters", "Host", "Network", "Port", "Testbed", "WorkerHost"]
