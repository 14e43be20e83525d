"""Asks Linux which interface leads to an address, as `ip route get` does. The source address alone can mislead."""

import contextlib
import ipaddress
import socket
import struct

_MESSAGE = struct.Struct("=IHHII")  # nlmsghdr
_ROUTE = struct.Struct("=BBB9x")  # rtmsg: the family, and the lengths of the two addresses in bits.
_ATTRIBUTE = struct.Struct("=HH")
_GET_ROUTE, _NEW_ROUTE, _REQUEST = 26, 24, 1
_DESTINATION, _SOURCE, _INTERFACE = 1, 2, 4
_TIMEOUT_S = 0.2


def interface_towards(destination: str, source: str, bound_to: str | None = None) -> str | None:
    """None where the system does not say."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        to, origin = (ipaddress.ip_address(each.partition("%")[0]) for each in (destination, source))
        asked = {_DESTINATION: to.packed, _SOURCE: origin.packed}
        if bound_to:
            asked[_INTERFACE] = struct.pack("=I", socket.if_nametoindex(bound_to))
        family = socket.AF_INET if to.version == 4 else socket.AF_INET6
        body = _ROUTE.pack(family, to.max_prefixlen, origin.max_prefixlen)
        body += b"".join(_ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value for kind, value in asked.items())
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
            kernel.settimeout(_TIMEOUT_S)
            kernel.send(_MESSAGE.pack(_MESSAGE.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body)
            return _interface_in(kernel.recv(4096))
    return None


def _interface_in(reply: bytes) -> str | None:
    if _MESSAGE.unpack_from(reply)[1] != _NEW_ROUTE:
        return None
    at = _MESSAGE.size + _ROUTE.size
    while at + _ATTRIBUTE.size <= len(reply):
        size, kind = _ATTRIBUTE.unpack_from(reply, at)
        if kind == _INTERFACE:
            return socket.if_indextoname(struct.unpack_from("=I", reply, at + _ATTRIBUTE.size)[0])
        at += max(-(-size // 4) * 4, _ATTRIBUTE.size)
    return None
