"""Drives module/dummy_ib.c. Only for the guest."""

import socket
from pathlib import Path

DEBUG = Path("/sys/kernel/debug/dummy_ib")


def sa_queries():
    return int((DEBUG / "sa_path_queries").read_text())


def set_netdev(name):
    """Attach an interface to the port, or with None detach it."""
    (DEBUG / "netdev").write_text(str(socket.if_nametoindex(name) if name else 0))
