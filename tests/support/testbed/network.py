"""Hosts on a switch that has one management network and any number of data networks."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tests.support.testbed.namespaces import Namespace, find_program
from tests.support.testbed.ports import Port

_MOST_HOSTS = 126
_ALL_MANAGEMENT_ADDRESSES = "10.0.0.0/25"  # Narrower than the link's own route, and so preferred.
# Sysfs shows the interfaces of whoever mounted it. The cgroups below the old one are kept, for the CPU quota.
_AS_A_HOST = """
echo "$1" >/proc/sys/kernel/hostname && cd /sys/fs/cgroup && mount -n -t sysfs "$1" /sys &&
mount -n --no-canonicalize --rbind . /sys/fs/cgroup && cd "$OLDPWD" && shift && exec "$@"
"""


class Host(Namespace):
    """Host N is 10.0.0.N on eth0 for management, and 10.1.0.N on eth1, 10.2.0.N on eth2 and so on for data."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.ports: list[Port] = []

    @property
    def management(self) -> Port:
        return self.ports[0]

    @property
    def data(self) -> list[Port]:
        return self.ports[1:]

    def command(self, *argv: str | Path) -> list[str | Path]:
        """Runs `argv` on this host, under its name and with its interfaces in /sys. The pid stays the same."""
        enter = [find_program("nsenter"), f"--net={self.path}", find_program("unshare"), "--mount", "--uts"]
        return [*enter, "/bin/sh", "-c", _AS_A_HOST, "sh", self.name, *argv]


class Network:
    """`with` ends it. The namespaces go as soon as nothing runs in them."""

    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self.planes = 2
        self._held = contextlib.ExitStack()
        self.switch = self._held.enter_context(contextlib.closing(Namespace()))
        self._bridges = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def add_host(self, name: str, data_mbps: Sequence[float | None], management_mbps: float | None = None) -> Host:
        """With one link for each rate, on the data networks from the first on. None is unshaped."""
        if name in self.hosts or not data_mbps or self.planes != 2 or len(self.hosts) == _MOST_HOSTS:
            raise ValueError(f"{name} needs a new name, a data link, two planes and a free address")
        host = self.hosts[name] = self._held.enter_context(contextlib.closing(Host(name)))
        number = len(self.hosts)
        host.run("ip", "link set lo up")
        for net, mbps in enumerate([management_mbps, *data_mbps]):
            if net == self._bridges:
                self.switch.run("ip", f"link add net{net} up type bridge mcast_snooping 0")
                self._bridges += 1
            port = Port(self.switch, f"h{number}n{net}", f"net{net}", f"eth{net}", f"10.{net}.0.{number}")
            port.plug(host, mbps)
            host.ports.append(port)
        return host

    def use_planes(self, planes: int) -> None:
        """With 1, management traffic takes each host's first data link, which gains the management link's rate.

        Addresses stay, so open connections carry on.
        """
        if planes not in (1, 2):
            raise ValueError("there is one plane, or there are two")
        if planes == self.planes:
            return
        for host in self.hosts.values():
            management, shared = host.management, host.data[0]
            route = f"{_ALL_MANAGEMENT_ADDRESSES} dev {shared.interface} src {management.address}"
            host.run("ip", f"route {'add' if planes == 1 else 'delete'} {route}")
            if shared.mbps and management.mbps:
                shared.shape(shared.mbps + (management.mbps if planes == 1 else -management.mbps))
        self.planes = planes
