"""The rows about a large cache, a large route file and an idle daemon."""

import time

from tests.lab.driver import gid_of

from . import subnet
from .figures import COUNT, MEGABYTES, RATE, SECONDS, Figure, Growth, Line, Target, limit
from .stage import columns

_IDLE_SECONDS = 10


def _large_cache(stage, how, fill):
    """`fill(daemon, names)` starts the daemon and returns the seconds that it spent on them."""
    size = stage.effort.size
    most, few = size(48_000), size(1000)

    def measure(case):
        daemon, count = case
        names = [subnet.name(number) for number in range(count)]
        seconds = fill(daemon, names)
        # This first pass does the lookups that are left, and fills our memo of requests.
        seconds += daemon.ask_once(64, names, source=daemon.host)["seconds"]
        report = daemon.hammer(64, 2 * stage.effort.seconds, names, source=daemon.host)
        return seconds, report["per_second"], daemon.memory()

    cases = (stage.ours, most), (stage.ours, few), (stage.ours, most // 10), (stage.c, most)
    large, small, tenth, c = (
        columns(rounds, SECONDS, RATE, MEGABYTES) for rounds in stage.alternate(measure, *cases)
    )
    work = f"{most:,} destinations, {how}"
    yield Line(f"{work}: memory", large[2], limit(120), c[2])
    yield Line(f"{work}: hits", large[1], Target(0.7), small[1], f"with {few:,}")
    yield Growth(work, "time to fill the cache", tenth[0], large[0])
    yield Growth(work, "memory", tenth[2], large[2])
    yield Growth(work, "memory above idle", *_above_idle(stage, tenth[2], large[2]))


def _above_idle(stage, *figures):
    stage.ours.start()
    base = stage.ours.memory()
    return [Figure((max(1, value - base) for value in each.values), MEGABYTES) for each in figures]


def preloaded(stage):
    """48,000 destinations from the route file and the hosts file."""

    def fill(daemon, names):
        options = subnet.preload_options(stage.lab, daemon.host, len(names))
        return daemon.start(options, until=names[-1])

    yield from _large_cache(stage, "preloaded", fill)


def learnt(stage):
    """48,000 names whose routes come from the SA."""

    def fill(daemon, names):
        gids = dict.fromkeys(names, gid_of(stage.peer.host))
        return daemon.start(subnet.hosts_options(stage.lab, daemon.host, gids), until=names[-1])

    # Fewer rounds, since each takes 100,000 queries.
    yield from _large_cache(stage.with_rounds(stage.effort.rounds // 3 or 1), "from the SA", fill)


def routes(stage):
    """The route file of a subnet of 2,000 ports."""
    ports = stage.effort.size(2000)

    def measure(case):
        daemon, count, all_blocks = case
        options = subnet.route_options(stage.lab, daemon.host, count - 1, all_blocks)
        return daemon.start(options, until=subnet.lid(count - 2)), daemon.memory()

    a_tenth_of_the_lines = round(ports / 10**0.5)
    cases = (
        (stage.ours, ports, True),
        (stage.c, ports, True),
        (stage.ours, ports, False),
        (stage.ours, a_tenth_of_the_lines, True),
    )
    ours, c, one_block, tenth = (
        columns(rounds, SECONDS, MEGABYTES) for rounds in stage.alternate(measure, *cases)
    )
    work = f"Route file of {ports:,} ports"
    yield Line(f"{work}: start to first answer", ours[0], Target(at_most=2), c[0])
    yield Line(f"{work}: memory", ours[1], Target(at_most=1.05), one_block[1], "one block")
    yield Growth(f"Route file of {ports**2:,} lines", "time", tenth[0], ours[0])
    yield Growth(f"Route file of {ports**2:,} lines", "memory", tenth[1], ours[1])


def idle(stage):
    """Memory and wake-ups with nothing to do."""
    seconds = _IDLE_SECONDS / stage.effort.shrink
    for daemon in stage.both:
        daemon.start()
    time.sleep(seconds / 2)  # for joins and announcements
    before = [daemon.context_switches() for daemon in stage.both]
    time.sleep(seconds)
    after = [daemon.context_switches() for daemon in stage.both]
    ours, c = (Figure([daemon.memory()], MEGABYTES) for daemon in stage.both)
    yield Line("Idle: memory", ours, limit(50), c)
    ours, c = (Figure([end - start], COUNT) for start, end in zip(before, after))
    yield Line(f"Idle: wake-ups in {seconds:g} s", ours, limit(0), c)
