"""Drives dummy_ib.c, and the kernel's own RDMA clients on top of it. Only for the guest."""

import ctypes
import ipaddress
import os
import socket
import struct
from pathlib import Path

from tests.guest.fabric import ask_the_kernel

DEBUG = Path("/sys/kernel/debug/dummy_ib")
GID = "fe80::200:0:0:101"


def sa_queries():
    return int((DEBUG / "sa_path_queries").read_text())


def query(mask, record):
    return ask_the_kernel("dummy_ib0", mask, record)


def set_netdev(name):
    """Attach an interface to the port, or with None detach it."""
    (DEBUG / "netdev").write_text(str(socket.if_nametoindex(name) if name else 0))


def give_carrier(name):
    (DEBUG / "carrier").write_text(str(socket.if_nametoindex(name)))


def receive(name, protocol, payload):
    header = struct.pack("=I", socket.if_nametoindex(name)) + struct.pack(">H", protocol)
    (DEBUG / "receive").write_bytes(header + payload)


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

    def path(self):
        """The record of a resolved route."""
        self.command(19, struct.pack("=QII", ctypes.addressof(self.out), self.id, 1))
        return self.out.raw[16:80]
