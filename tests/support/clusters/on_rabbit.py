"""Every service in this event loop, as a test can reach into them, but on a real RabbitMQ."""

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.runtime.data.rabbit.plane import rabbit_planes
from dualplane.runtime.data.rabbit.topology import RabbitTopology


class OnRabbit(MemoryCluster):
    def __init__(self, folder, brokers, *, history=False):
        super().__init__(folder, history=history)
        self._real = brokers

    def data(self, *, measured=False, login=None):
        return rabbit_planes(self._real.amqp_url, heartbeat_s=30, login=login)

    def topology(self, data):
        return RabbitTopology(self._real.amqp_url, self._real.amqp_admin_url)
