"""The rows about a restart under load."""

import time
from pathlib import Path

import libacm
from tests import large_subnet as subnet
from tests.lab_driver import OUR_ACME
from tests.waiting import wait_for

from .daemons import require
from .figures import SECONDS, Line, Target, limit

_LONGEST_LOAD = 120  # the generator is stopped sooner, unless a request is lost


def _longest_pause(stage, clients, destinations, **load):
    """The slowest answer in seconds, during one restart."""

    def counters():
        with libacm.connect(ours.socket, _LONGEST_LOAD) as acm:
            return acm.perf()

    ours = stage.ours
    before = counters()
    generator = ours.begin_load(clients, _LONGEST_LOAD, destinations, **load)
    wait_for(lambda: counters().resolve > before.resolve + clients)
    stage.lab.run(ours.host, OUR_ACME, "restart")
    time.sleep(stage.effort.seconds)
    generator.terminate()
    report, after = ours.end_load(generator), counters()
    require(report["answered"] == report["asked"], f"{ours} lost requests: {report}")
    counted = after.resolve - before.resolve
    require(counted == report["asked"], f"{ours} counted {counted} requests: {report}")
    return report["max_us"] / 1e6


def restart(stage):
    """`acme restart` with 1,000 busy clients and 48,000 ports cached."""
    ours, ports, clients = stage.ours, stage.effort.size(48_000), stage.effort.size(1000)
    names = [subnet.name(number) for number in range(ports)]
    options = subnet.preload_options(stage.lab, ours.host, ports, (subnet.name, subnet.ip))
    ours.start(options, until=names[-1])
    ours.ask_once(64, names, source=ours.host)
    (pause,) = stage.fewer_rounds(5).figures(
        SECONDS, lambda _: _longest_pause(stage, clients, names, source=ours.host), None
    )
    work = f"Restart with {clients:,} busy clients and {ports:,} ports: longest pause"
    yield Line(work, pause, limit(1))


def rewritten(stage):
    """`acme restart` when a route file of 529 MB has been written again."""
    ports = stage.effort.size(4600)
    options = subnet.route_options(stage.lab, stage.ours.host, ports, all_blocks=True)
    (file,) = map(Path, subnet.files_in(options))
    lids = [f"lid:{subnet.lid(number)}" for number in range(ports)]

    def pause(is_rewritten):
        if is_rewritten:
            file.touch()
        return _longest_pause(stage, 8, lids)

    stage.ours.start(options, until=subnet.lid(ports - 1))
    changed, unchanged = stage.fewer_rounds(3).figures(SECONDS, pause, True, False)
    work = f"Restart with a rewritten route file of {file.stat().st_size / 1e6:.0f} MB"
    stage.ours.stop()
    file.unlink()
    yield Line(f"{work}: longest pause", changed, Target(at_most=1.5), unchanged, "unchanged")
