"""The row about a restart under load."""

import time

import libacm
from tests import large_subnet as subnet
from tests.lab_driver import OUR_ACME
from tests.waiting import wait_for

from .daemons import require
from .figures import SECONDS, Line, limit

_LONGEST_LOAD = 120  # the generator is stopped sooner, unless a request is lost


def restart(stage):
    """`acme restart` with 1,000 busy clients and 48,000 ports cached."""
    ours, ports, clients = stage.ours, stage.effort.size(48_000), stage.effort.size(1000)
    names = [subnet.name(number) for number in range(ports)]
    options = subnet.preload_options(stage.lab, ours.host, ports, (subnet.name, subnet.ip))
    ours.start(options, until=names[-1])
    ours.ask_once(64, names, source=ours.host)

    def counters():
        with libacm.connect(ours.socket, _LONGEST_LOAD) as acm:
            return acm.perf()

    def longest_pause(_):
        before = counters()
        generator = ours.begin_load(clients, _LONGEST_LOAD, names, source=ours.host)
        wait_for(lambda: counters().resolve > before.resolve + clients)
        stage.lab.run(ours.host, OUR_ACME, "restart")
        time.sleep(stage.effort.seconds)
        generator.terminate()
        report, after = ours.end_load(generator), counters()
        require(report["answered"] == report["asked"], f"{ours} lost requests: {report}")
        counted = after.resolve - before.resolve
        require(counted == report["asked"], f"{ours} counted {counted} requests: {report}")
        return report["max_us"] / 1e6

    (pause,) = stage.fewer_rounds(5).figures(SECONDS, longest_pause, None)
    work = f"Restart with {clients:,} busy clients and {ports:,} ports: longest pause"
    yield Line(work, pause, limit(1))
