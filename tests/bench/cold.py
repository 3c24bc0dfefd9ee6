"""The rows about lookups that go to the fabric."""

import contextlib

import libacm
from acme.control import Control
from ibacm.admin.protocol import Command
from tests import large_subnet as subnet
from tests.lab_driver import C_IBACM, OUR_IBACM, Lab
from tests.lab_observe import Wire
from tests.waiting import wait_for

from .daemons import Daemon, require
from .figures import COUNT, MEGABYTES, MILLISECONDS, Growth, Line, Target, limit
from .stage import columns, open_stage

_LOOKUPS_UNDER_LOAD = 10


def _peer_names(stage, count):
    """Give the peer so many names. It is a C daemon, so it announces none of them."""
    names = [f"cold{number}" for number in range(count)]
    stage.peer.keep(addresses="".join(f"{name} ibsim0 1 default\n" for name in names))
    return names


def _start_cold(daemon, peer, options=""):
    """One lookup of the peer's IP address shows that both have joined the multicast group."""

    def has_joined():
        try:
            with libacm.connect(daemon.socket) as acm:
                return acm.resolve(peer.ip, daemon.ip)
        except libacm.AcmError:
            return False

    # Our announcements would start at a random time, and be counted among the lookups' MADs.
    daemon.start(f"announce no\n{options}")
    wait_for(has_joined, what=f"{daemon} to join")


def under_load(stage):
    """Cold lookups by name while 64 clients hit the cache."""
    names, hot = _peer_names(stage, _LOOKUPS_UNDER_LOAD), stage.destinations()

    def slowest(daemon):
        _start_cold(daemon, stage.peer, subnet.preload_options(stage.lab, daemon.host, len(hot)))
        with daemon.begin_load(64, 600, hot, source=daemon.host) as generator:
            try:
                with libacm.connect(daemon.socket) as acm:
                    wait_for(lambda: acm.perf().route_cache > 10_000, what="the load")
                    report = daemon.ask_once(1, names, source=daemon.host)
                    asked = acm.perf().addr_query
            finally:
                generator.terminate()
        require(asked > len(names), f"{daemon} asked for only {asked} addresses")
        return report["max_us"] / 1e6

    ours, c = stage.figures(MILLISECONDS, slowest, *stage.both)
    yield Line(f"Slowest of {len(names)} cold lookups, under 64 clients", ours, limit(100), c)


def by_name(stage):
    """200 cold lookups at once, of the names of one peer."""
    names = _peer_names(stage, _burst_size(stage))
    form = "by name, of one peer"
    yield from _burst(stage, stage.both, stage.peer, form, names, Target(at_most=1.5), ports=1)


def peers(stage):
    """200 cold lookups at once, of the names of 200 peers."""
    count = _burst_size(stage)
    names = [*(f"host{number}" for number in range(2, count + 1)), "sm"]
    with Lab("--hosts", str(count)) as lab, contextlib.ExitStack() as cleanup:
        # The lab has no host to spare, so both daemons take turns on one.
        both = [Daemon(lab, "host1", program) for program in (OUR_IBACM, C_IBACM)]
        owners = [Daemon(lab, name, C_IBACM) for name in names]
        for daemon in *both, *owners:
            cleanup.callback(daemon.stop)
        for owner in owners:
            owner.start()
        lab.wait_for_joins()
        form, target = f"by name, of {count} peers", Target(at_most=1.5)
        # The lab copies each request to every peer, so a round is slow. None asks for only some
        # peers: a C peer that has just overheard a source keeps its old QP number, and its first
        # answer in the next round would be lost.
        yield from _burst(stage.fewer_rounds(3), both, owners[0], form, names, target, grows=False)


def by_lid(stage):
    """200 cold lookups at once, of the LIDs of 200 ports."""
    count = _burst_size(stage)
    lids = [f"lid:{subnet.passive_lid(number)}" for number in range(count)]
    with open_stage(stage.effort, passive=count) as large:
        large.peer.start()
        yield from _burst(large, large.both, large.peer, "by LID", lids, Target(at_most=2))


def _burst_size(stage):
    return max(10, stage.effort.size(200))


def _burst(stage, both, peer, form, destinations, target, ports=None, grows=True):
    """`ports` is how many ports the destinations lead to, if not one each.

    `grows` also measures a tenth of the burst.
    """
    lab, count, are_names = peer.lab, len(destinations), ":" not in destinations[0]

    def measure(case):
        daemon, size = case
        _start_cold(daemon, peer)
        if daemon is both[0]:
            # Ours would reuse the route to that peer for all its names.
            Control.find(daemon.socket, timeout=60).ask(Command.FLUSH)
        lab.folder.joinpath("trace.jsonl").write_text("")
        packets, source = Wire(lab), daemon.host if are_names else None
        seconds = daemon.ask_once(size, destinations[:size], source=source)["seconds"]
        requests, queries = (
            len(packets.sent(daemon.host, kind)) for kind in ("address request", "path query")
        )
        is_cold = requests >= size * are_names and queries >= (ports or size)
        require(is_cold, f"{daemon} sent {requests} requests and {queries} queries for {size}")
        memory = daemon.memory()
        daemon.stop()
        return seconds, queries, memory

    for daemon in both:
        daemon.stop()  # or it would spend time on the other's multicast
    cases = (both[0], count), (both[1], count), *[(both[0], count // 10)] * grows
    ours, c, *smaller = (
        columns(rounds, MILLISECONDS, COUNT, MEGABYTES)
        for rounds in stage.alternate(measure, *cases)
    )
    work = f"{count} cold lookups at once, {form}"
    yield Line(work, ours[0], target, c[0])
    yield Line("The SA queries sent for them", ours[1], limit(ports or count), c[1])
    for tenth in smaller:
        yield Growth(work, "time", tenth[0], ours[0])
        yield Growth(work, "memory", tenth[2], ours[2])
