"""The user and the process behind a connection from this node."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import struct
import time
from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32un, Padding, Struct

from . import netlink

CREDENTIALS = struct.Struct("iII")  # struct ucred, from SO_PEERCRED: PID, user, group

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


def read_credentials(sock: socket.socket) -> bytes:
    """The packed `CREDENTIALS` of the other end of a unix socket."""
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)


class TcpPeer(NamedTuple):
    """The socket at the other end, as sock_diag(7) tells it."""

    uid: int
    inode: int


def is_loopback(host: str) -> bool:
    return host.startswith(("127.", "::ffff:127.")) or host == "::1"


def tcp_peer_user(sock: socket.socket) -> int | None:
    peer = tcp_peer(sock)
    return peer.uid if peer else None


def tcp_peer(sock: socket.socket) -> TcpPeer | None:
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
    return TcpPeer(reply.user, reply.inode) if reply.inode else None


def process_with_socket(peer: TcpPeer, cpu_seconds: float) -> int | None:
    """None if it is hidden from us, or is not found in that time. New processes are tried first."""
    link, deadline = f"socket:[{peer.inode}]", time.thread_time() + cpu_seconds
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc"))), reverse=True):
        with contextlib.suppress(OSError):  # the process has exited, or is hidden
            is_candidate = os.stat(f"/proc/{pid}").st_uid == peer.uid
            for fd in os.listdir(f"/proc/{pid}/fd") if is_candidate else ():
                with contextlib.suppress(OSError):  # the descriptor has been closed
                    if os.readlink(f"/proc/{pid}/fd/{fd}") == link:
                        return pid
                if time.thread_time() > deadline:
                    return None
    return None


def process_name(pid: int) -> str | None:
    """None if the process has exited, or is hidden from us."""
    try:
        with open(f"/proc/{pid}/comm", "rb", buffering=0) as file:
            return netlink.string(file.read().removesuffix(b"\n"))
    except OSError:
        return None
