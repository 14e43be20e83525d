"""A port of the switch: it shapes, counts and cuts one host's link, in both directions."""

import json
from dataclasses import astuple, dataclass

from tests.support.testbed.namespaces import Namespace

NATS_PORT = 4222
AMQP_PORT = 5672
BUFFER_BYTES = 512_000

_UNSHAPED_MBPS = 100_000
_BURST_S = 0.004  # Lets the shaper catch up after a late timer.
# A bundle of segments that is queued when the burst shrinks below its size would block the port for good.
_MOST_BUNDLED_SEGMENTS = 4
_LEAST_BURST_BYTES = 1600 * _MOST_BUNDLED_SEGMENTS
_CLASSES = {"nats": NATS_PORT, "amqp": AMQP_PORT}


@dataclass(frozen=True)
class Counters:
    """One direction of a link. Bytes include the Ethernet, IP and TCP headers. Subtract two for an interval."""

    bytes: int
    packets: int
    dropped_packets: int
    """By the full buffer."""
    nats_bytes: int
    """This and the next two are counted before the buffer, and so include what it dropped."""
    amqp_bytes: int
    other_bytes: int

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class Port:
    """Each direction takes a detour through an ifb device, which has the shaper. The filters on the way count."""

    def __init__(self, switch: Namespace, name: str, bridge: str, interface: str, address: str) -> None:
        self.interface = interface
        """The host's end."""
        self.address = address
        self.mbps: float | None = None
        self._switch = switch
        self._name = name
        self._bridge = bridge
        self._shapers = {"egress": f"{name}-down", "ingress": f"{name}-up"}

    def plug(self, host: Namespace, mbps: float | None) -> None:
        self._switch.run(
            "ip",
            f"link add {self._name} type veth peer name {self.interface} netns {host.path}",
            *(f"link add {shaper} up txqueuelen 1000 type ifb" for shaper in self._shapers.values()),
            f"link set {self._name} master {self._bridge} up",
        )
        self._switch.run(
            "tc", f"qdisc add dev {self._name} clsact", *self._filters("egress"), *self._filters("ingress")
        )
        self.shape(mbps)
        host.run(
            "ip",
            f"address add {self.address}/24 dev {self.interface}",
            f"link set {self.interface} gso_max_segs {_MOST_BUNDLED_SEGMENTS} up",
        )

    def shape(self, mbps: float | None) -> None:
        """Each way. None lifts the limit."""
        bits_per_s = round((_UNSHAPED_MBPS if mbps is None else mbps) * 1e6)
        burst_bytes = max(round(bits_per_s / 8 * _BURST_S), _LEAST_BURST_BYTES)
        bucket = f"tbf rate {bits_per_s}bit burst {burst_bytes} limit {BUFFER_BYTES}"
        self._switch.run(
            "tc", *(f"qdisc replace dev {each} root handle 1: {bucket}" for each in self._shapers.values())
        )
        self.mbps = mbps

    def cut(self) -> None:
        """Silently: the host keeps its carrier, and nobody gets a reset."""
        self._switch.run("ip", f"link set {self._name} nomaster")

    def mend(self) -> None:
        self._switch.run("ip", f"link set {self._name} master {self._bridge}")

    def received(self) -> Counters:
        """By the host, since it was plugged in."""
        return self._count("egress")

    def sent(self) -> Counters:
        """By the host, even into a link that is cut."""
        return self._count("ingress")

    def _filters(self, hook: str) -> list[str]:
        matches = [
            f"protocol ip u32 match ip protocol 6 0xff match ip {end} {port} 0xffff"
            for port in _CLASSES.values()
            for end in ("sport", "dport")
        ]
        detour = f"action mirred egress redirect dev {self._shapers[hook]}"
        return [
            f"filter add dev {self._name} {hook} pref {rank} {match} {detour}"
            for rank, match in enumerate([*matches, "protocol all u32 match u32 0 0"], start=1)
        ]

    def _count(self, hook: str) -> Counters:
        [shaper] = json.loads(self._switch.run("tc", f"qdisc show dev {self._shapers[hook]} root"))
        filters = json.loads(self._switch.run("tc", f"filter show dev {self._name} {hook}"))
        actions = [action for each in filters for action in each.get("options", {}).get("actions", [])]
        # The kernel lists the u32 filters of both hooks, whichever is asked for.
        counted = [action["stats"]["bytes"] for action in actions if action["to_dev"] == self._shapers[hook]]
        from_nats, to_nats, from_amqp, to_amqp, other = counted
        return Counters(
            shaper["bytes"], shaper["packets"], shaper["drops"], from_nats + to_nats, from_amqp + to_amqp, other
        )
