"""The rows about lookups that go to the fabric."""

import libacm
from tests.lab.driver import lid_of
from tests.lab.observe import Wire
from tests.waiting import wait_for

from . import subnet
from .daemons import require
from .figures import COUNT, MEGABYTES, MILLISECONDS, Growth, Line, Target, limit
from .stage import columns, open_stage

_HAMMERED_LOOKUPS = 10


def _peer_names(stage, count):
    """Give the peer so many names."""
    names = [f"cold{number}" for number in range(count)]
    stage.peer.keep(addresses="".join(f"{name} ibsim0 1 default\n" for name in names))
    return names


def _start_cold(stage, daemon, options=""):
    """One lookup of the peer's own name shows that both have joined the multicast group."""

    def has_joined():
        try:
            with libacm.connect(daemon.socket) as acm:
                return acm.resolve(stage.peer.host, daemon.host)
        except libacm.AcmError:
            return False

    daemon.start(options)
    wait_for(has_joined, what=f"{daemon} to join")


def hammered(stage):
    """Cold lookups by name while 64 clients hit the cache."""
    names, hot = _peer_names(stage, _HAMMERED_LOOKUPS), stage.destinations()

    def slowest(daemon):
        _start_cold(stage, daemon, subnet.preload_options(stage.lab, daemon.host, len(hot)))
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
    count = _burst_size(stage)
    names = _peer_names(stage, count)
    yield from _burst(stage, "by name", count, lambda daemon: (names, daemon.host))


def by_lid(stage):
    """200 cold lookups at once, in a lab of 200 hosts."""
    count = _burst_size(stage)
    with open_stage(stage.effort, hosts=count) as large:
        large.peer.start()
        yield from _burst(large, "by LID", count, lambda daemon: (_other_lids(daemon, count), None))


def _burst_size(stage):
    return max(10, stage.effort.size(200))


def _other_lids(daemon, hosts):
    """The subnet manager's stands in for the daemon's own."""
    lids = [lid_of(f"host{number}") for number in range(1, hosts + 1)]
    return [f"lid:{1 if lid == lid_of(daemon.host) else lid}" for lid in lids]


def _burst(stage, form, count, requests_of):
    def measure(case):
        daemon, size = case
        destinations, source = requests_of(daemon)
        _start_cold(stage, daemon)
        stage.lab.folder.joinpath("trace.jsonl").write_text("")
        packets = Wire(stage.lab)
        seconds = daemon.ask_once(size, destinations[:size], source=source)["seconds"]
        mads, memory = len(packets.sent(daemon.host)), daemon.memory()
        require(mads >= size, f"{daemon} sent {mads} MADs, so not all {size} lookups were cold")
        daemon.stop()
        return seconds, mads, memory

    for daemon in stage.both:
        daemon.stop()  # or it would spend time on the other's multicast
    cases = (stage.ours, count), (stage.c, count), (stage.ours, count // 10)
    ours, c, tenth = (
        columns(rounds, MILLISECONDS, COUNT, MEGABYTES)
        for rounds in stage.alternate(measure, *cases)
    )
    work = f"{count} cold lookups at once, {form}"
    yield Line(work, ours[0], Target(at_most=2), c[0])
    yield Line("The MADs sent for them", ours[1], Target(at_most=1), c[1])
    yield Growth(work, "time", tenth[0], ours[0])
    yield Growth(work, "memory", tenth[2], ours[2])
