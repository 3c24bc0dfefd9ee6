"""`route_prefetch` on paper: the daemon's own scheduler on every node, and an SA that is a queue.

The cluster boots, a job starts, the SM fails over, and another job starts. The SA does one thing at
a time, at OpenSM's measured costs, and drops what has waited for 10 s.
"""

import logging
import math
from random import Random
from types import SimpleNamespace

import attrs
import trio
import trio.testing

from ibacm.base.context import Context
from ibacm.base.limits import Limits
from ibacm.cache.cache import Load
from ibacm.cache.trust import Sources
from ibacm.config.load import Config
from ibacm.config.options import Options
from ibacm.fabric.interface import PortState
from ibacm.resolve.prefetch import Prefetcher
from ibacm.sa.tables import TableError

# OpenSM 3.3.23 over ibsim, with 10,000 adapters: a table took 47 ms, and a single query 29 us.
TABLE_SECONDS_PER_NODE = 4.7e-6
QUERY_SECONDS = 29e-6
PORTS_PER_NODE = 1.14  # with the switches
QUEUE_SECONDS = 10
BOOT_SECONDS = 300
PHASE_SECONDS = 3 * 3600  # from the boot or the fail-over to the job


@attrs.define
class Phase:
    tables: int = 0
    longest_wait: float = 0.0  # of an ordinary query, had it come at the worst moment
    last_needed_table: float = 0.0  # seconds from the start of the phase
    missing: int = 0  # routes that the job would have to ask the SA for


class Sa:
    def __init__(self):
        self.nodes = 0
        self.phase, self.began = Phase(), trio.current_time()
        self._free_at = 0.0

    def _accept(self, work):
        """The time until it is done, or None if it is dropped."""
        now = trio.current_time()
        wait = max(0, self._free_at - now)
        if wait > QUEUE_SECONDS:
            return None
        self._free_at = now + wait + work
        self.phase.longest_wait = max(self.phase.longest_wait, wait + work)
        return wait + work

    async def paths(self, info, timeout):
        nodes = self.nodes
        self.phase.tables += 1
        seconds = self._accept(nodes * TABLE_SECONDS_PER_NODE)
        await trio.sleep(timeout if seconds is None else seconds)
        if seconds is None:
            raise TableError("dropped")
        return range(64 * nodes)  # only its length matters

    async def subnet_size(self, info):
        seconds = self._accept(2 * QUERY_SECONDS)
        await trio.sleep(seconds or QUEUE_SECONDS)
        return seconds and round(self.nodes * PORTS_PER_NODE)


class Node:
    """As much of an endpoint, and of its cache, as the scheduler sees."""

    is_closed = False

    def __init__(self, context, sa):
        sa.nodes += 1
        state = PortState(True, lid=round(sa.nodes * PORTS_PER_NODE))
        self.info = SimpleNamespace(state=state, event_at=-math.inf, is_default=True, pkey=0xFFFF)
        self.cache, self.table, self.trust, self._sequence = self, None, Sources(), 0
        self.follow_up = math.inf
        self.prefetcher = Prefetcher(context, sa, lambda: [self])
        self._sa = sa

    @property
    def routes(self):
        return self.table.rows if self.table and self.table.sequence > self.trust.route_epoch else 0

    def tick(self):
        self._sequence += 1
        return self._sequence

    async def take_table(self, records, began):
        now, rows = trio.current_time(), len(records) // 64
        if rows > self.routes:
            self._sa.phase.last_needed_table = now - self._sa.began
        self.table = Load(rows, now, began)


async def _model(count, spread):
    log = logging.Logger("model", logging.ERROR)
    config = Config(Options(route_prefetch="yes", prefetch_spread=spread))
    context, sa, nodes = Context(config, None, log, Limits(), Random(count)), Sa(), []

    async def finish_phase():
        await trio.sleep_until(sa.began + PHASE_SECONDS)
        phase, sa.phase, sa.began = sa.phase, Phase(), trio.current_time()
        phase.missing = sum(count - node.routes for node in nodes)
        return phase

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nodes.append(Node(context, sa))
            nursery.start_soon(nodes[-1].prefetcher.run)
            await trio.sleep(BOOT_SECONDS / count)
        boot = await finish_phase()
        for node in nodes:
            node.trust.note_event(node.tick())
            node.prefetcher.review()
        fail_over = await finish_phase()
        nursery.cancel_scope.cancel()
    return boot, fail_over


def model(nodes, spread=None):
    """The boot's `Phase` and the fail-over's. A `spread` of None is `auto`."""
    return trio.run(_model, nodes, spread, clock=trio.testing.MockClock(autojump_threshold=0))


def print_table(sizes):
    print(
        "| Ports | prefetch_spread | Event | Tables | Longest wait of a query | All routes in after"
        " | Job start: SA queries besides audits | Without prefetch |"
    )
    print("| --- " * 8 + "|")
    for nodes in sizes:
        pairs = nodes * (nodes - 1)
        for spread in None, 0:
            for event, phase in zip(("boot", "SM fail-over"), model(nodes, spread)):
                complete = "never" if phase.missing else f"{phase.last_needed_table:,.0f} s"
                print(
                    f"| {nodes:,} | {'auto' if spread is None else spread} | {event}"
                    f" | {phase.tables:,} | {phase.longest_wait:.3f} s | {complete}"
                    f" | {phase.missing:,} | {pairs:,} |",
                    flush=True,
                )
