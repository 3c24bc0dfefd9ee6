"""The rows about a large cache, a large route file and an idle daemon."""

import sys
import time

import libacm
from tests import large_subnet as subnet
from tests.lab_driver import OUR_ACME

from . import programs
from .daemons import require
from .figures import COUNT, MEGABYTES, RATE, SECONDS, Figure, Growth, Line, Target, limit
from .stage import columns, open_stage

_IDLE_SECONDS = 10
_FORMS = subnet.name, subnet.ip
# The least that a daemon on trio could do with the preload files.
_BASELINE = "import sys, trio\nfor file in sys.argv[1:]: open(file).read().split()"


def _above_idle(daemon, *figures):
    daemon.start()
    idle = daemon.memory()
    return [Figure((max(1, value - idle) for value in each.values), MEGABYTES) for each in figures]


def preloaded(stage):
    """48,000 ports, each with a route, a name and an IP address: the start."""
    ours, ports = stage.ours, stage.effort.size(48_000)
    files = subnet.files_in(subnet.preload_options(stage.lab, ours.host, ports, _FORMS))

    def measure(count):
        if count is None:
            return stage.timed(ours.host, sys.executable, "-c", _BASELINE, *files)[:2]
        return stage.start_large(ours, count), ours.memory()

    whole, baseline, tenth = (
        columns(rounds, SECONDS, MEGABYTES)
        for rounds in stage.fewer_rounds(5).alternate(measure, ports, None, ports // 10)
    )
    work = f"{ports:,} ports with a route, a name and an IP"
    first_answer = f"{work}: start to first answer"
    yield Line(first_answer, whole[0], Target(at_most=4), baseline[0], "Python splitting the files")
    smaller, larger = _above_idle(ours, tenth[1], whole[1])
    yield Line(f"{work}: memory above idle", larger, limit(30))
    yield Growth(work, "time to start", tenth[0], whole[0])
    yield Growth(work, "memory above idle", smaller, larger)


def in_use(stage):
    """Those 48,000 ports, once clients have asked for every name."""
    most, few = stage.effort.size(48_000), stage.effort.size(1000)

    def measure(case):
        daemon, count = case
        names = [subnet.name(number) for number in range(count)]
        stage.start_large(daemon, count)
        daemon.ask_once(64, names, source=daemon.host)
        report = daemon.measure_hits(64, stage.effort.seconds, names, source=daemon.host)
        return report["per_second"], daemon.memory()

    with stage.beside(programs.PYTHON_LOOP) as (python,):
        cases = (stage.ours, most), (stage.ours, few), (python, most), (stage.c, most)
        large, small, in_python, c = (
            columns(rounds, RATE, MEGABYTES)
            for rounds in stage.fewer_rounds(3).alternate(measure, *cases)
        )
    work = f"{most:,} ports, every name in use"
    yield Line(f"{work}: memory", large[1], limit(65), c[1])
    yield Line(f"{work}: memory, Python loop", in_python[1], limit(65), c[1])
    yield Line(f"{work}: hits", large[0], Target(0.7), small[0], f"with {few:,}")


def listing(stage):
    """`acme cache list` of those 48,000 ports."""
    ports = stage.effort.size(48_000)
    stage.start_large(stage.ours, ports)
    for flags in [], ["--json"]:
        _, memory, output = stage.timed(stage.ours.host, OUR_ACME, "cache", "list", *flags)
        command = " ".join(["acme cache list", *flags])
        require(output.count("node") >= ports, f"`{command}` left names out: {output[:2000]}")
        work = f"`{command}` of {ports:,} ports: memory of `acme`"
        yield Line(work, Figure([memory], MEGABYTES), limit(80))


def from_sa(stage):
    """2,000 real ports, named in the hosts file, whose routes come from the SA."""
    ports = stage.effort.size(2000)

    def measure(case):
        daemon, count = case
        gids = {subnet.name(number): subnet.passive_gid(number) for number in range(count)}
        daemon.start(subnet.hosts_options(daemon.lab, daemon.host, gids))
        seconds = daemon.ask_once(64, list(gids), source=daemon.host)["seconds"]
        with libacm.connect(daemon.socket) as acm:
            queries = acm.perf().route_query
        require(queries >= count, f"{daemon} sent only {queries} queries for {count} ports")
        return seconds, daemon.memory()

    with open_stage(stage.effort, passive=ports) as large:
        cases = (large.ours, ports), (large.c, ports), (large.ours, ports // 10)
        ours, c, tenth = (
            columns(rounds, SECONDS, MEGABYTES)
            for rounds in stage.fewer_rounds(3).alternate(measure, *cases)
        )
    work = f"{ports:,} ports, routes from the SA"
    yield Line(f"{work}: time to ask for all", ours[0], Target(at_most=2), c[0])
    yield Growth(work, "time", tenth[0], ours[0])
    yield Growth(work, "memory", tenth[1], ours[1])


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
        columns(rounds, SECONDS, MEGABYTES)
        for rounds in stage.fewer_rounds(5).alternate(measure, *cases)
    )
    work = f"Route file of {ports:,} ports"
    yield Line(f"{work}: start to first answer", ours[0], Target(at_most=2), c[0])
    yield Line(f"{work}: memory", ours[1], Target(at_most=1.05), one_block[1], "one block")
    yield Growth(f"Route file of {ports**2:,} lines", "time", tenth[0], ours[0])
    yield Growth(f"Route file of {ports**2:,} lines", "memory", tenth[1], ours[1])


def idle(stage):
    """Memory and wake-ups with nothing to do."""
    seconds = _IDLE_SECONDS / stage.effort.shrink
    with stage.beside(programs.PYTHON_LOOP, programs.released()) as others:
        daemons = *stage.both, *others
        for daemon in daemons:
            daemon.start()
        time.sleep(seconds / 2)  # for joins and announcements
        before = [daemon.context_switches() for daemon in daemons]
        time.sleep(seconds)
        after = [daemon.context_switches() for daemon in daemons]
        ours, c, python, released = (Figure([daemon.memory()], MEGABYTES) for daemon in daemons)
    yield Line("Idle: memory", ours, Target(at_most=1), released, "0.2.0")
    yield Line("Idle: memory, Python loop", python, Target(at_most=1), released, "0.2.0")
    yield Line("Idle: memory beside C", ours, limit(38), c)
    ours, c, python, _ = (Figure([end - start], COUNT) for start, end in zip(before, after))
    yield Line(f"Idle: wake-ups in {seconds:g} s", ours, limit(0), c)
    yield Line(f"Idle: wake-ups in {seconds:g} s, Python loop", python, limit(0), c)
