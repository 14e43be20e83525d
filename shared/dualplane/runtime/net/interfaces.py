"""What Linux says about this box's network interfaces, routes and sockets."""

import asyncio
import contextlib
import ipaddress
import socket
import struct
from pathlib import Path

import psutil

from dualplane.schemas.control.heartbeat import Bond, Nic

_NETLINK_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ROUTE = struct.Struct("=BBB9x")  # rtmsg: the family, and the lengths of the two addresses in bits.
_ATTRIBUTE = struct.Struct("=HH")
_GET_ROUTE, _NEW_ROUTE, _REQUEST = 26, 24, 1
_DESTINATION, _SOURCE, _INTERFACE = 1, 2, 4
_NETLINK_TIMEOUT_S = 0.2

_NET = Path("/sys/class/net")
_NAME_BYTES = 16
_ANY_PORT = 9
_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's tcp_info.


def interface_towards(destination: str, source: str, bound_to: str | None = None) -> str | None:
    """What `ip route get` would say, or None where the system does not say. psutil knows no routes."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        to, origin = (ipaddress.ip_address(each.partition("%")[0]) for each in (destination, source))
        attributes = {_DESTINATION: to.packed, _SOURCE: origin.packed}
        if bound_to:
            attributes[_INTERFACE] = struct.pack("=I", socket.if_nametoindex(bound_to))
        family = socket.AF_INET if to.version == 4 else socket.AF_INET6
        body = _ROUTE.pack(family, to.max_prefixlen, origin.max_prefixlen)
        body += b"".join(
            _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value for kind, value in attributes.items()
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
            kernel.settimeout(_NETLINK_TIMEOUT_S)
            kernel.send(_NETLINK_HEADER.pack(_NETLINK_HEADER.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body)
            return _interface_in(kernel.recv(4096))
    return None


def _interface_in(reply: bytes) -> str | None:
    if _NETLINK_HEADER.unpack_from(reply)[1] != _NEW_ROUTE:
        return None
    at = _NETLINK_HEADER.size + _ROUTE.size
    while at + _ATTRIBUTE.size <= len(reply):
        size, kind = _ATTRIBUTE.unpack_from(reply, at)
        if kind == _INTERFACE:
            return socket.if_indextoname(struct.unpack_from("=I", reply, at + _ATTRIBUTE.size)[0])
        at += max(-(-size // 4) * 4, _ATTRIBUTE.size)
    return None


def interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address.partition("%")[0] for each in addresses):
            return name.partition(":")[0]  # `eth0:1` is a second address on eth0.
    return None


def nic_of(connected: socket.socket) -> Nic | None:
    """The interface that a connected socket sends through."""
    with contextlib.suppress(OSError):
        source, bound_to = connected.getsockname()[0], b""
        if hasattr(socket, "SO_BINDTODEVICE"):
            bound_to = connected.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME_BYTES).rstrip(b"\0")
        name = interface_towards(connected.getpeername()[0], source, bound_to.decode()) or interface_with(source)
        return read_nic(name) if name else None
    return None


async def nic_towards(host: str) -> Nic | None:
    """The interface that packets to the host leave through. Nothing is sent."""
    with contextlib.suppress(OSError):
        found = await asyncio.get_running_loop().getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        with socket.socket(*found[0][:2]) as unsent:
            unsent.connect(found[0][4])
            return nic_of(unsent)
    return None


def read_nic(name: str, net: Path = _NET) -> Nic:
    stats, lowest = psutil.net_if_stats().get(name), _lowest(name, net)
    is_loopback = stats is not None and "loopback" in stats.flags
    has_hardware = any((net / each / "device").exists() for each in lowest)
    return Nic(
        name=name,
        mbps=stats.speed or None if stats else None,
        bond=next(filter(None, (_read_bond(net / each / "bonding") for each in (name, *_below(name, net)))), None),
        rides_on=tuple(each for each in lowest if each != name),
        is_loopback=is_loopback,
        is_virtual=(net / name).exists() and not (has_hardware or is_loopback),
    )


def _below(name: str, net: Path) -> list[str]:
    return sorted(link.name.removeprefix("lower_") for link in (net / name).glob("lower_*"))


def _lowest(name: str, net: Path) -> list[str]:
    return [lowest for lower in _below(name, net) for lowest in _lowest(lower, net)] or [name]


def _read_bond(folder: Path) -> Bond | None:
    try:
        mode, policy, members = ((folder / name).read_text().split() for name in ("mode", "xmit_hash_policy", "slaves"))
    except OSError:
        return None
    return Bond(mode=mode[0], hash_policy=policy[0], members=tuple(members))


def bytes_carried(connected: socket.socket) -> tuple[int, int]:
    """Sent and received so far. Zeros where the system does not say."""
    with contextlib.suppress(AttributeError, OSError, ValueError, struct.error):
        return _BYTE_COUNTS.unpack(connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size))
    return 0, 0


async def dial(host: str, port: int, *, via: str | None = None, silence_limit_s: int | None = None) -> socket.socket:
    """Connects by TCP from the interface or address `via`. It breaks after `silence_limit_s` without an answer."""
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    for family, kind, _, _, address in await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as on_failure:
            try:
                sock = on_failure.enter_context(socket.socket(family, kind))
                sock.setblocking(False)
                if via:
                    _bind(sock, via)
                if silence_limit_s:
                    _limit_silence(sock, silence_limit_s)
                await loop.sock_connect(sock, address)
            except OSError as error:
                failure = error
            else:
                on_failure.pop_all()
                return sock
    raise failure


def _bind(sock: socket.socket, via: str) -> None:
    try:
        ipaddress.ip_address(via)
    except ValueError:
        interface: str | None = via
        if not hasattr(socket, "SO_BINDTODEVICE"):
            raise OSError(f"this system cannot bind to the interface {via}; give its address") from None
    else:
        # Linux routes by the destination alone, so the address would not choose the interface.
        interface = interface_with(via) if hasattr(socket, "SO_BINDTODEVICE") else None
    try:
        if interface != via:
            sock.bind((via, 0))
        if interface:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    except OSError as error:
        raise OSError(f"cannot send via {via}: {error.strerror}") from None


def _limit_silence(sock: socket.socket, silence_limit_s: int) -> None:
    """Uses the kernel's keep-alive probes, which a busy event loop on either side cannot delay."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 1), ("TCP_KEEPINTVL", 1), ("TCP_USER_TIMEOUT", silence_limit_s * 1000)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
