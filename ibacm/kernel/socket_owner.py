"""The user behind a TCP connection from this node, as sock_diag(7) tells it."""

from __future__ import annotations

import ipaddress
import socket

from construct import Bytes, Int8ub, Int16ub, Int32un, Padding, Struct

from . import netlink

_SOCK_DIAG, _BY_FAMILY = 4, 20  # the netlink protocol, and its request
_ANY = 0xFFFFFFFF

_REQUEST = Struct(  # inet_diag_req_v2
    "family" / Int8ub,
    "protocol" / Int8ub,
    Padding(2),
    "states" / Int32un,
    "ports" / Int16ub[2],
    "addresses" / Bytes(16)[2],
    Padding(4),
    "cookie" / Int32un[2],
)
_REPLY = Struct(Padding(64), "user" / Int32un, "inode" / Int32un)  # inet_diag_msg


def tcp_peer_user(sock: socket.socket) -> int | None:
    """None if the peer is on another machine or has gone, or if the kernel does not say."""
    try:
        ends = sock.getpeername(), sock.getsockname()
        ips = [ipaddress.ip_address(end[0].partition("%")[0]) for end in ends]
        ips = [getattr(ip, "ipv4_mapped", None) or ip for ip in ips]
        request = {
            "family": socket.AF_INET if ips[0].version == 4 else socket.AF_INET6,
            "protocol": socket.IPPROTO_TCP,
            "states": _ANY,
            "ports": [end[1] for end in ends],
            "addresses": [ip.packed.ljust(16, b"\0") for ip in ips],
            "cookie": [_ANY, _ANY],
        }
        if not ips[0].is_loopback:
            return None
        with netlink.open_socket(_SOCK_DIAG) as kernel:
            reply = _REPLY.parse(
                netlink.Requester(kernel).ask(_BY_FAMILY, _REQUEST.build(request))[0]
            )
    except OSError:
        return None
    # A socket that its process has closed has no inode, and reads as root's.
    return int(reply.user) if reply.inode else None
