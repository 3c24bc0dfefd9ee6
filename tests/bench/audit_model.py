"""What audits cost the SM, and how a cluster reacts to what they find.

Whole daemons with tables run on the simulated subnet, in virtual time. Each node uses a cached
route every second. The rate for each port does not depend on the cluster's size, so it is scaled
to 10,000 ports at OpenSM's measured cost of a query.
"""

from random import Random

import attrs
import trio
import trio.testing

from libacm.addresses import Gid
from tests.bench.prefetch_model import QUERY_SECONDS
from tests.cluster import open_cluster

PORTS = 10_000
SECONDS = 600
NEW_SL = 5


def _replace(subnet, peer):
    peer.change(active=False)
    peer.change(active=True, gids=(Gid("fe80::300:0:0:1"),))


def _change_policy(subnet, peer):
    subnet.sa.service_level = lambda query: NEW_SL


CHANGES = {
    "none": lambda subnet, peer: None,
    "a peer is replaced": _replace,
    "a peer is off the fabric": lambda subnet, peer: peer.change(active=False),
    "a peer has a new LID": lambda subnet, peer: peer.change(lid=40_000),
    "a new QoS policy": _change_policy,
}


@attrs.define
class Result:
    nodes: int
    queries: int  # single ones, in all
    tables: int
    wrong: int  # of all the routes to the unchanged peers, at the end

    @property
    def share_of_the_sm(self):
        return self.queries / self.nodes / SECONDS * PORTS * QUERY_SECONDS


async def _model(count, change):
    random = Random(count)
    async with open_cluster() as cluster:
        subnet, sa = cluster.subnet, cluster.subnet.sa
        subnet.tap = lambda packet: True
        peer, *nodes = (cluster.add() for _ in range(count + 1))
        for node in nodes:
            await node.start(route_prefetch="yes", announce=False)
        await trio.sleep(3600)
        queries, tables, old_gid = sa.path_queries, sa.table_queries, peer.gid
        CHANGES[change](subnet, peer)
        # The worst case: on every node, the first audit is of the peer that has changed.
        for node in nodes:
            await node.ask(old_gid)
        for _ in range(SECONDS - 1):
            await trio.sleep(1)
            for node in nodes:
                node.ask(random.choice(nodes).gid)
        queries, tables = sa.path_queries - queries, sa.table_queries - tables
        sl = NEW_SL * (CHANGES[change] is _change_policy)
        wrong = sum([(await one.path(other.gid)).sl != sl for one in nodes for other in nodes])
    return Result(count, queries, tables, wrong)


def model(nodes, change):
    return trio.run(_model, nodes, change, clock=trio.testing.MockClock(autojump_threshold=0))


def print_table(nodes):
    print(
        f"| Change, among {nodes} nodes | Queries a node, in {SECONDS} s | Tables a node"
        f" | Wrong routes after that | Those queries at {PORTS:,} ports |"
    )
    print("| --- " * 5 + "|")
    for change in CHANGES:
        result = model(nodes, change)
        # A node checks each route that it uses until its table comes, which does not scale.
        share = "" if result.tables else f"{result.share_of_the_sm:.2%} of the SM"
        print(
            f"| {change} | {result.queries / nodes:.1f} | {result.tables / nodes:g}"
            f" | {result.wrong} | {share} |",
            flush=True,
        )
