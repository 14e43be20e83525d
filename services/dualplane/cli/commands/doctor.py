"""`dualplane doctor`: checks the networks, clocks, brokers and devices."""

import os
import socket
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from dualplane.cli.gateway_calls import with_gateway
from dualplane.cli.terminal import Json, Report, report_reply, say, table
from dualplane.client.gateway import GatewayClient
from dualplane.policy.cluster.diagnosis import problems_of, warnings_of
from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT
from dualplane.runtime.data.brokers import close_all, examine_lanes
from dualplane.runtime.data.rabbit.plane import rabbit_planes
from dualplane.runtime.net.addresses import apply_lanes
from dualplane.schemas.control.checkup import Checkup, ServiceCheck
from dualplane.schemas.control.heartbeat import Nic

_TIMEOUT_S = 900.0


def doctor(
    throughput: Annotated[
        bool, typer.Option(help="Measure each lane's throughput, which fills it for about 2 s.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Check the networks, clocks, brokers and devices. Exits with 1 if there is a problem."""
    checkup = with_gateway(lambda gateway: _examine(gateway, throughput))
    report_reply(checkup, _describe(checkup), as_json=as_json, exclude={"broker"})
    raise typer.Exit(1 if checkup.problems else 0)


async def _examine(gateway: GatewayClient, throughput: bool) -> Checkup:
    """Has the gateway examine every service, and then tries the lanes from this machine too."""
    say("examining every service")
    checkup = await gateway.ask(Checkup, "POST", "checkups", query={"throughput": throughput}, timeout_s=_TIMEOUT_S)
    if checkup.broker is None or not checkup.broker.url.startswith("amqp"):
        return checkup
    urls = apply_lanes(checkup.broker.url, os.environ.get("DUALPLANE_LANES"))
    planes = rabbit_planes(urls, heartbeat_s=10, login=(checkup.broker.username, gateway.token), tls=gateway.tls)
    try:
        lanes = await examine_lanes(planes, throughput=False)  # A token may make no queue for the test.
    finally:
        await close_all(planes)
    here = ServiceCheck(role="client", name="this machine", host=socket.gethostname(), lanes=lanes)
    services = [*checkup.services, here]
    problems = [*checkup.problems, *problems_of([here])]
    return checkup.model_copy(update={"services": services, "warnings": warnings_of(services), "problems": problems})


def _describe(checkup: Checkup) -> Iterator[Report]:
    services = checkup.services
    devices = [(s.name, d.id, d.name, "fails" if d.failure else "works") for s in services for d in s.devices]
    for headings, rows in (
        (("SERVICE", "HOST", "TO NATS", "ROUND TRIP", "CLOCK"), list(_management_rows(services))),
        (("SERVICE", "LANE", "INTERFACE", "ROUND TRIP", "CAPACITY", "SENT", "RECEIVED"), list(_lane_rows(services))),
        (("WORKER", "DEVICE", "NAME", "INFERENCE"), devices),
    ):
        if rows:
            yield table(headings, rows), ""
    if any(lane.nic and lane.nic.is_virtual for service in services for lane in service.lanes):
        yield "note: what carries a virtual interface cannot be seen from inside it; run this on each host as well"
    yield [f"warning: {each}" for each in checkup.warnings]
    yield [f"problem: {each}" for each in checkup.problems] or "no problems, and no broker alarms"


def _management_rows(services: Sequence[ServiceCheck]) -> Iterator[Sequence[object]]:
    for each in services:
        if each.role != "client":
            clock = None if each.skew_s is None else f"{round(each.skew_s * 1000):+} ms"
            yield each.name, each.host, _described(each.management), _ms(each.round_trip_s), clock


def _lane_rows(services: Sequence[ServiceCheck]) -> Iterator[Sequence[object]]:
    for service in services:
        for lane in service.lanes:
            yield (
                service.name,
                lane.address + (f" x{lane.connections}" if lane.connections > 1 else ""),
                _described(lane.nic),
                _ms(lane.round_trip_s) if lane.up else "down",
                lane.capacity_from and f"{_mbps(lane.capacity_bytes_per_s)} ({lane.capacity_from})",
                _mbps(lane.tested_send_bytes_per_s),
                _mbps(lane.tested_receive_bytes_per_s),
            )


def _described(nic: Nic | None) -> str | None:
    if nic is None:
        return None
    if nic.bond:
        return f"{nic.name} (bond of {len(nic.bond.members)}, {nic.bond.mode}, {nic.bond.hash_policy})"
    return f"{nic.name} (virtual)" if nic.is_virtual else nic.name


def _ms(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:.1f} ms"


def _mbps(bytes_per_s: float | None) -> str | None:
    return None if bytes_per_s is None else f"{bytes_per_s / BYTES_PER_MEGABIT:.0f} Mbit/s"
