"""`python -m tests.lab.bad_peer LID QPN...`, on a lab host: send what no daemon should accept.

Whatever looks like an address request asks for host1, and claims to come from `intruder`.
"""

import random
import struct
import sys

import trio

from ibacm.fabric.interface import Target
from ibacm.fabric.verbs import VerbsFabric
from libacm.addresses import Gid
from tests.fabric_contract import MGID, PATH_RECORD, sa_mad
from tests.lab_driver import gid_of

MTU = 2048


def request(management_class=0x2C, method=1, types=(1, 1), groups=1):
    header = struct.pack(">4BHHQ", 1, management_class, 1, method, 0, 1, 7)
    names = struct.pack("5B3x64s64s", types[0], 64, types[1], 64, groups, b"host1", b"intruder")
    return (header + names + MGID.packed).ljust(256, b"\0")


def bad_datagrams():
    dice = random.Random(1)
    yield from (request()[:size] for size in (1, 16, 24, 100, 255))
    yield from (request().ljust(size, b"\0") for size in (257, 1024, MTU))
    yield request(management_class=0x55)
    yield request(method=0x81)  # a response that nobody asked for
    yield request(types=(0, 0))
    yield request(groups=200)
    yield sa_mad(0x81, PATH_RECORD, 1, 0, bytes(64))
    for _ in range(200):
        yield dice.randbytes(dice.choice([256, MTU, dice.randint(1, MTU)]))


async def main(lid, *queue_pairs):
    fabric = VerbsFabric()
    device = fabric.open(*fabric.devices())
    channel = device.open_channel(1, 0, 1)
    for qpn in queue_pairs:
        await channel.send(Target(lid, qpn), request())  # without a GRH
        for payload in bad_datagrams():
            await channel.send(Target(lid, qpn, gid=Gid(gid_of(f"host{lid - 10}"))), payload)
    device.close()


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))
