"""The CPU time that one daemon spends on the announcements of a cluster that boots.

The daemon is whole, on simulated subnets. The other nodes are only their datagrams, made
beforehand. The cost of taking a datagram from a real queue pair is not in the figure.
"""

import argparse
import time

import trio
import trio.testing

from ibacm.fabric.interface import Datagram
from ibacm.mad.acm import PeerRequest
from ibacm.peers.groups import group_target
from libacm.addresses import Address, Gid
from tests.cluster import open_cluster

RAILS = 8, 1


def announcements(nodes, subnet, mgid):
    """Each port has a name and two IP addresses, and the first has the host name too."""
    first = sum(RAILS[:subnet])
    for node in range(2, nodes + 1):
        for rail in range(first, first + RAILS[subnet]):
            gid, lid = Gid(f"fe80::1:{node:x}:{rail:x}"), 20_000 + node * 9 + rail
            texts = (
                f"n{node}-{rail + 1}",
                f"10.{rail}.{node >> 8}.{node & 255}",
                f"fd00::{node:x}:{rail}",
            )
            for address in map(Address.of, [f"n{node}"] * (rail == 0) + list(texts)):
                yield Datagram(PeerRequest(1, [mgid], address, address).encode(), lid, 72, gid)


async def measure(nodes):
    """The number of announcements, and the seconds of CPU."""
    async with open_cluster() as cluster:
        (node,) = await cluster.start_hosts(1, rails=RAILS)
        await trio.sleep(10)
        count = seconds = 0
        for number, endpoint in enumerate([node.endpoints[-1], node.endpoints[0]]):
            subnet, group = cluster.subnets[number], endpoint.groups.base
            subnet.tap = lambda packet: True
            datagrams, target = list(announcements(nodes, number, group.mgid)), group_target(group)
            began = time.process_time()
            for datagram in datagrams:
                subnet.transmit(None, 0xFFFF, target, datagram)
                await trio.lowlevel.checkpoint()
            await trio.sleep(1)
            count, seconds = count + len(datagrams), seconds + time.process_time() - began
        last = Address.of(f"n{nodes}-9")
        assert node.endpoints[0].cache.addresses.get(last.key), "the announcements were not heard"
        return count, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    nodes = parser.parse_args().nodes
    count, seconds = trio.run(measure, nodes, clock=trio.testing.MockClock(autojump_threshold=0))
    print(
        f"{nodes:,} nodes with 8 + 1 rails boot: {count:,} announcements cost each daemon"
        f" {seconds:.1f} s of CPU (target for 1,000 nodes: under 5 s)"
    )


if __name__ == "__main__":
    main()
