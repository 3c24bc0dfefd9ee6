"""The rows about libacm and acme."""

import subprocess
import sys
import time
import tracemalloc

import libacm
from ibacm.simulate.simulation import service_address
from tests import large_subnet as subnet
from tests.lab_driver import C_ACME, OUR_ACME, OUR_IBACM, lid_of

from .daemons import require
from .figures import MEGABYTES, MILLISECONDS, SECONDS, Figure, Growth, Line, Target, limit
from .stage import columns


def many(stage):
    """`resolve_many` beside a loop of `resolve`."""
    names = stage.destinations()
    tenth = names[: len(names) // 10]
    stage.preload(stage.ours)

    def seconds(case):
        resolve_all, wanted = case
        began = time.perf_counter()
        paths = resolve_all(wanted)
        elapsed = time.perf_counter() - began
        lids = [getattr(path, "dlid", path) for path in paths]
        require(lids == list(map(subnet.lid, range(len(wanted)))), f"wrong paths: {lids}")
        return elapsed

    def memory(wanted):
        tracemalloc.start()
        acm.resolve_many(wanted)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return Figure([peak], MEGABYTES)

    with libacm.connect(stage.ours.socket) as acm:
        acm.resolve_many(names)
        loop = (lambda wanted: [acm.resolve(name) for name in wanted]), names
        cases = (acm.resolve_many, names), loop, (acm.resolve_many, tenth)
        at_once, one_by_one, fewer = stage.figures(MILLISECONDS, seconds, *cases)
        work = f"`resolve_many` of {len(names):,}"
        yield Line(work, at_once, Target(at_most=0.5), one_by_one, "a loop")
        yield Growth(work, "time", fewer, at_once)
        yield Growth(work, "memory allocated", memory(tenth), memory(names))


def fleet(stage):
    """`acme -P` over simulated hosts."""
    count, host = stage.effort.size(1000), stage.ours.host

    def measure(size):
        listed = stage.lab.path(host, "fleet")
        listed.write_text("\n".join(service_address(number + 1) for number in range(size)))
        command = "prlimit", "--nofile=1024", OUR_ACME, "-P", f"@{listed}"
        seconds, memory, output = stage.timed(host, *command)
        require(output.count(",0,0,0,0,0,0,0\n") == size, f"counters are missing: {output}")
        return seconds, memory

    stage.ours.stop()
    with stage.lab.popen(host, OUR_IBACM, "--simulate", count, stdout=subprocess.PIPE) as hosts:
        try:
            require(hosts.stdout.readline(), "the simulation did not start")
            whole, tenth = (
                columns(rounds, SECONDS, MEGABYTES)
                for rounds in stage.alternate(measure, count, count // 10)
            )
        finally:
            hosts.terminate()
    work = f"`acme -P` over {count:,} hosts"
    yield Line(f"{work}, 1,024 descriptors", whole[0], limit(3))
    yield Growth(work, "time", tenth[0], whole[0])
    yield Growth(work, "memory", tenth[1], whole[1])


def start(stage):
    """`import libacm` and one `acme -d`, with the interpreter's own start."""
    peer = stage.peer.host

    def importing(_):
        return stage.timed(stage.ours.host, sys.executable, "-c", "import libacm")[0]

    def resolving(case):
        daemon, program = case
        seconds, _, output = stage.timed(daemon.host, program, "-d", peer)
        require(f"dlid: {lid_of(peer)}\n" in output, f"{program} printed no path: {output}")
        return seconds

    yield Line("`import libacm`", *stage.figures(SECONDS, importing, None), limit(0.15))
    stage.peer.keep()
    for daemon in stage.both:
        daemon.start(until=peer)
    ours, c = stage.figures(SECONDS, resolving, (stage.ours, OUR_ACME), (stage.c, C_ACME))
    yield Line("One `acme -d`", ours, limit(0.3), c)
