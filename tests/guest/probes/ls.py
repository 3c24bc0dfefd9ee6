"""Plays an LS listener against the kernel, and prints each exchange and its outcome."""

import concurrent.futures
import ctypes
import ipaddress
import os
import socket
import struct
import subprocess
import time
from functools import partial

from tests.guest.dummy_ib import sa_queries
from tests.guest.probes import netlink as nl
from tests.guest_fabric import ask_the_kernel

RESOLVE, SET_TIMEOUT, IP_RESOLVE = nl.LS, nl.LS + 1, nl.LS + 2
FAILED = 0x100
GMP, PRIMARY, ALTERNATE, OUTBOUND, INBOUND, INBOUND_REVERSE = (1 << bit for bit in range(6))
BOTH_WAYS = GMP | PRIMARY | OUTBOUND | INBOUND_REVERSE
SGID, DGID = (ipaddress.IPv6Address(f"fe80::200:0:0:{n}").packed for n in ("101", "201"))
# Component mask: service ID, DGID, SGID, traffic class, path count, P_Key, QoS class.
MASK, REVERSIBLE = 0x3 | 1 << 2 | 1 << 3 | 1 << 10 | 1 << 12 | 1 << 13 | 1 << 14, 1 << 11
pool = concurrent.futures.ThreadPoolExecutor()
cases = []


class Connection:
    """An rdma_cm ID without librdmacm, which wants user verbs that dummy_ib lacks."""

    def __init__(self):
        self.fd = os.open("/dev/infiniband/rdma_cm", os.O_RDWR)
        self.out = ctypes.create_string_buffer(512)
        self.command(0, struct.pack("=QQHB5x", 1, ctypes.addressof(self.out), 0x106, 2))
        (self.id,) = struct.unpack_from("=I", self.out)

    def close(self):
        os.close(self.fd)

    def command(self, number, body):
        os.write(self.fd, struct.pack("=IHH", number, len(body), len(self.out)) + body)

    def event(self):
        self.command(12, struct.pack("=Q", ctypes.addressof(self.out)))
        kind, status = struct.unpack_from("=12xIi", self.out)
        names = ["ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR"]
        return {"event": names[kind], "status": status}

    def resolve_address(self, text, milliseconds=1500):
        address = ipaddress.ip_address(text)
        family, gap = (socket.AF_INET, 0) if address.version == 4 else (socket.AF_INET6, 4)
        target = struct.pack("=H", family) + struct.pack(">H", 7471) + bytes(gap) + address.packed
        self.command(3, struct.pack("=28x28sII", target, self.id, milliseconds))
        return self.event()

    def resolve_route(self):
        self.command(4, struct.pack("=II", self.id, 1000))
        return self.event()


def record(dlid=0, slid=0):
    ends = struct.pack(">Q16s16sHH", 0x0106_1D2F, DGID, SGID, dlid, slid)
    return ends + struct.pack(">4xBBHHBBB7x", 0x20, 0x81, 0x8001, 0x123 << 4, 0x84, 0x87, 0x92)


def path(flags, dlid=7, kind=1):
    return nl.attribute(kind, struct.pack("=I4x", flags) + record(dlid, 2))


def query(mask):
    return ask_the_kernel("dummy_ib0", mask, record())


def case(name, link, action, body=None, flags=0, skew=0):
    before, started = sa_queries(), time.monotonic()
    pending, entry = pool.submit(action), {"name": name}
    if link:
        request = link.recv(65536)
        _, kind, _, sequence, _ = nl.HEADER.unpack_from(request)
        entry["request"] = request.hex()
        if body is not None:
            reply = nl.message(kind, flags, sequence + skew, body)
            link.send(reply)
            entry["reply"] = reply.hex()
    entry["result"] = pending.result(20)
    entry["seconds"] = round(time.monotonic() - started, 2)
    entry["kernel_asked_the_sa"] = sa_queries() > before
    entry["received_afterwards"] = [each.hex() for each in nl.drain(link, 0.1)] if link else []
    cases.append(entry)


def set_timeout(name, link, milliseconds, flags=nl.REQUEST | nl.ACK):
    sent = nl.message(SET_TIMEOUT, flags, 1, nl.attribute(2, struct.pack("=I", milliseconds)))
    link.send(sent)
    cases.append(
        {
            "name": name,
            "sent": sent.hex(),
            "received_afterwards": [each.hex() for each in nl.drain(link, 0.1)],
        }
    )


def one_way():
    return query(MASK)


def reversible():
    return query(MASK | REVERSIBLE)


subprocess.run(
    """set -e
    modprobe -a dummy_ib ib_ipoib
    ip link set ib0 up
    ip address add 198.51.100.1/24 dev ib0
    ip address add 2001:db8:1::1/64 dev ib0 nodad
    ip route add 203.0.113.0/24 via 198.51.100.254
    ip route add 2001:db8:2::/64 via 2001:db8:1::fe
    """,
    shell=True,
    check=True,
)
case("no listener", None, reversible)
link = nl.connect(nl.GROUP_LS)
case("reversible", link, reversible, path(BOTH_WAYS))
case(
    "reversible, three records",
    link,
    reversible,
    path(BOTH_WAYS) + path(PRIMARY | OUTBOUND, 8) + path(PRIMARY | INBOUND, 9),
)
case("one way", link, one_way, path(PRIMARY | OUTBOUND))
case("only a DGID", link, lambda: query(1 << 2), path(BOTH_WAYS))
case("one way, record not outbound", link, one_way, path(PRIMARY | INBOUND))
case("reversible, record not primary", link, reversible, path(ALTERNATE | OUTBOUND))
case("record marked mandatory", link, reversible, path(BOTH_WAYS, kind=1 | 1 << 13))
case("empty reply", link, reversible, b"")
case("error reply", link, reversible, b"", FAILED)
case("record too long", link, reversible, nl.attribute(1, path(BOTH_WAYS)[4:] + bytes(4)))
case("no reply, default timeout", link, reversible)
set_timeout("SET_TIMEOUT 500", link, 500)
case("no reply, timeout 500", link, reversible)
case("reply marked as a request", link, reversible, path(BOTH_WAYS), nl.REQUEST)
case("reply with another sequence number", link, reversible, path(BOTH_WAYS), skew=100)
set_timeout("SET_TIMEOUT 1", link, 1)
case("no reply, timeout 1", link, reversible)
set_timeout("SET_TIMEOUT not marked as a request", link, 500, flags=0)
set_timeout("SET_TIMEOUT 2000", link, 2000)

for version, target in [("IPv4", "203.0.113.9"), ("IPv6", "2001:db8:2::9")]:
    cm = Connection()
    case(f"IP_RESOLVE {version}", link, partial(cm.resolve_address, target), nl.attribute(4, DGID))
    case(f"rdma_cm route {version}", link, cm.resolve_route, path(BOTH_WAYS))
case(
    "IP_RESOLVE error reply", link, lambda: Connection().resolve_address("203.0.113.9"), b"", FAILED
)

os.seteuid(65534)
unprivileged = nl.connect(nl.GROUP_LS)
os.seteuid(0)
case("listener without CAP_NET_ADMIN", unprivileged, reversible, path(BOTH_WAYS))
nl.print_capture(cases=cases)
