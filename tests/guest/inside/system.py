"""The guest's system, as its tests see and change it."""

import contextlib
import ctypes
import subprocess
from pathlib import Path

import trio

from tests.guest_fabric import PATIENCE

_CAP_NET_ADMIN = 12
_CAPABILITY_VERSION = 0x20080522


def shell(script):
    command = ["sh", "-ec", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


async def eventually(condition):
    with trio.fail_after(PATIENCE):
        while not (result := condition()):
            await trio.sleep(0.05)
    return result


def listeners(protocol, group):
    """How many netlink sockets are in a multicast group."""
    rows = (line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:])
    return sum(int(row[1]) == protocol and int(row[3], 16) >> group - 1 & 1 for row in rows)


@contextlib.contextmanager
def without_net_admin():
    """This thread lacks CAP_NET_ADMIN meanwhile. Programs that it starts have it again."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~(1 << _CAP_NET_ADMIN)
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0
