"""Three nodes of each broker on loopback, clustered as docs/guides/own-brokers.md says. It stands in for `Brokers`."""

import contextlib
import os
import signal

import httpx

from dualplane.cli.local.broker_programs import find_nats, find_rabbitmq
from dualplane.cli.local.broker_state import BrokerState, Ports, lock_folder
from dualplane.cli.local.nats_server import NatsServer
from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.cli.local.rabbitmq_server import RabbitmqServer
from tests.support.waiting import until

NATS_NODES = ("box-1", "box-2", "box-3")
RABBIT_NODES = tuple(f"{box}@localhost" for box in NATS_NODES)

_RABBIT_CLUSTER = "\n".join(
    [
        "cluster_formation.peer_discovery_backend = classic_config",
        *(f"cluster_formation.classic_config.nodes.{n} = {node}" for n, node in enumerate(RABBIT_NODES, 1)),
        "cluster_partition_handling = pause_minority\n",
    ]
)


def _nats_cluster(name, route_ports, monitor_port, password):
    routes = ", ".join(
        f'"nats://route:{password}@{LOOPBACK}:{port}"' for box, port in route_ports.items() if box != name
    )
    return f"""\
server_name: {name}
http: "{LOOPBACK}:{monitor_port}"
cluster {{
  name: dualplane
  listen: "{LOOPBACK}:{route_ports[name]}"
  authorization {{ user: route, password: "{password}", timeout: 10 }}
  routes: [{routes}]
}}
"""


def kill(server):
    """Only the node: its own `kill` would take along the epmd that all three use."""
    os.kill(server.pid, signal.SIGKILL)
    until(lambda: server.poll() is not None)


class ThreeNodes:
    def __init__(self, folder):
        self.nats, self.rabbitmq = {}, {}
        self.dir = self._folder = folder
        self._state = BrokerState()
        self._monitor_ports = {name: free_port() for name in NATS_NODES}
        self._held = contextlib.ExitStack()

    unsynced_nats_store = None

    def nats_url_for(self, role):
        return ",".join(server.url_for(role) for server in self.nats.values())

    @property
    def nats_url(self):
        return ",".join(node.url for node in self.nats.values())

    @property
    def amqp_url(self):
        return ",".join(node.url for node in self.rabbitmq.values())

    @property
    def amqp_admin_url(self):
        return ",".join(node.admin_url for node in self.rabbitmq.values())

    def reserve(self):
        lock = lock_folder(self._folder)
        self._held.callback(os.close, lock)
        self._prepare(lock)

    def start(self):
        nodes = [*self.rabbitmq.values(), *self.nats.values()]
        for node in nodes:
            self._held.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_until_ready()
        until(lambda: len(self.running_rabbits()) == len(RABBIT_NODES))
        until(self._jetstream_is_formed)

    def stop(self):
        self._held.close()

    def running_rabbits(self):
        return {node["name"] for node in self._ask_rabbit("nodes") if node.get("running")}

    def is_whole(self):
        """Every node runs, and has its replica of each queue and of the records."""
        followers = (self.store() or {}).get("replicas", [])
        return (
            [follower["current"] for follower in followers] == [True, True]
            and len(self.running_rabbits()) == len(RABBIT_NODES)
            and all(len(queue.get("online") or RABBIT_NODES) == len(RABBIT_NODES) for queue in self.queues().values())
        )

    def queues(self, tenant="default"):
        return {queue["name"]: queue for queue in self._ask_rabbit(f"queues/dualplane.{tenant}")}

    def store(self):
        """The records' replica group as its leader sees it, or None during an election."""
        for name, report in self._jetstream_reports():
            for account in report.get("account_details", []):
                for stream in account.get("stream_detail", []):
                    if stream["cluster"].get("leader") == name:
                        return stream["cluster"]
        return None

    def _prepare(self, lock):
        route_ports = {name: free_port() for name in NATS_NODES}
        for box, rabbit in zip(NATS_NODES, RABBIT_NODES, strict=True):
            # Nodes on one host find each other through one epmd. The first to start it serves all.
            ports = Ports(epmd=self._state.ports.epmd)
            state = self._state.model_copy(update={"node_name": rabbit, "ports": ports})
            cluster = _nats_cluster(box, route_ports, self._monitor_ports[box], state.nats_passwords["admin"])
            folder = self._folder / box
            folder.mkdir()
            self.nats[box] = NatsServer(find_nats(), folder, state, lock, more=cluster)
            self.rabbitmq[rabbit] = RabbitmqServer(find_rabbitmq(), folder, state, lock, more=_RABBIT_CLUSTER)

    def _jetstream_is_formed(self):
        groups = [report.get("meta_cluster", {}) for _, report in self._jetstream_reports()]
        return any([peer["current"] for peer in group.get("replicas", [])] == [True, True] for group in groups)

    def _jetstream_reports(self):
        for name, port in self._monitor_ports.items():
            if self.nats[name].poll() is None:
                yield name, _get(f"http://{LOOPBACK}:{port}/jsz?accounts=true&streams=true")

    def _ask_rabbit(self, path):
        node = next(node for node in self.rabbitmq.values() if node.poll() is None)
        return _get(
            f"{node.admin_url}/api/{path}?disable_stats=true", auth=(self._state.user, self._state.amqp_password)
        )


def _get(url, auth=None):
    return httpx.get(url, auth=auth, timeout=30, trust_env=False).raise_for_status().json()
