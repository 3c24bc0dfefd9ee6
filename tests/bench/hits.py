"""The rows about cache hits."""

import time

from tests.lab.driver import OUR_ACME, OUR_IBACM

from . import subnet
from .daemons import Daemon, require
from .figures import (
    MEGABYTES,
    MICROSECONDS,
    MILLISECONDS,
    RATE,
    Curve,
    Figure,
    Growth,
    Line,
    Target,
)
from .stage import columns

_MOST_CLIENTS_OF_C = 1000  # it serves from select(), so aborts or refuses soon after
_RUNS_IN_AN_INTERVAL = 20
_SCRAPE_AND_STATUS = r"""
exec 3<>/dev/tcp/127.0.0.1/9125; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3
"$0" status
"""


def _lid(number):
    return f"lid:{subnet.lid(number)}"


def _gid(number):
    return f"gid:{subnet.gid(number)}"


def _compare(stage, work, target, form, *, options="", names_source=False, **load):
    destinations, seconds = stage.destinations(form), stage.effort.seconds

    def rate(daemon):
        source = daemon.host if names_source else None
        return daemon.measure_hits(64, seconds, destinations, source=source, **load)["per_second"]

    for daemon in stage.both:
        stage.preload(daemon, options)
    ours, c = stage.figures(RATE, rate, *stage.both)
    return Line(work, ours, target, c)


def clients(stage):
    """Hits a second by the number of clients, and the time of one hit."""
    size, destinations = stage.effort.size, stage.destinations(_lid)
    counts = 1, 8, 64, size(250), size(1000), size(3000), size(10_000)
    cases = [
        (daemon, count)
        for count in sorted(set(counts))
        for daemon in stage.both
        if daemon is stage.ours or count <= _MOST_CLIENTS_OF_C
    ]

    def measure(case):
        daemon, count = case
        report = daemon.measure_hits(count, stage.effort.seconds, destinations)
        return report["per_second"], report["p50_us"] / 1e6

    for daemon in stage.both:
        stage.preload(daemon)
    rates, medians = {daemon: {} for daemon in stage.both}, {daemon: {} for daemon in stage.both}
    for (daemon, count), rounds in zip(cases, stage.alternate(measure, *cases)):
        rates[daemon][count], medians[daemon][count] = columns(rounds, RATE, MICROSECONDS)
    ours, c, many, most = rates[stage.ours], rates[stage.c], size(1000), size(10_000)
    yield Line("Hits, 64 clients", ours[64], Target(0.7), c[64])
    yield Line(f"Hits, {many:,} clients", ours[many], Target(0.7), c[many])
    yield Line(f"Hits, {most:,} clients", ours[most], Target(0.5), ours[many], f"at {many:,}")
    alone, c_alone = (medians[daemon][1] for daemon in stage.both)
    yield Line("Median time of a hit, one client", alone, Target(at_most=1.3), c_alone)
    yield Curve("this daemon", ours)
    yield Curve("C ibacm", c)

    work = f"{most:,} clients"
    passes = [Figure((n / rate for rate in ours[n].values), MILLISECONDS) for n in (many, most)]
    yield Growth(work, "time to answer each once", *passes)
    memory = []
    for count in many, most:
        stage.ours.stop()
        stage.preload(stage.ours)
        measure((stage.ours, count))
        memory.append(Figure([stage.ours.memory()], MEGABYTES))
    yield Growth(work, "memory", *memory)


def forms(stage):
    """Hits by name, by IP address and by GID."""
    yield _compare(stage, "Hits by name", Target(0.65), subnet.name, names_source=True)
    yield _compare(stage, "Hits by IP address, no source", Target(0.5), subnet.ip)
    yield _compare(stage, "Hits by GID", Target(0.65), _gid)


def reconnect(stage):
    """A new connection for each request."""
    yield _compare(stage, "A new connection for each hit", Target(1.3), _lid, reconnect=True)


def tcp(stage):
    """Hits over TCP."""
    yield _compare(stage, "Hits over TCP", Target(0.5), _lid, options="server_mode loop\n")


def monitored(stage):
    """Hits while Prometheus scrapes and `acme status` runs.

    A machine's speed drifts by more than 5% within a second. So `metrics_listen` is compared in
    many short runs. The cost of a scrape and a status in one longer run is spread over 15 s.
    """
    effort = stage.effort
    short, longer = effort.seconds / 5, 1.5 * effort.seconds
    ours, plain = stage.ours, Daemon(stage.lab, stage.peer.host, OUR_IBACM)

    def rate(daemon, seconds=short, is_scraped=False):
        generator = daemon.begin_load(64, seconds, stage.destinations(_lid), to_all=True)
        if is_scraped:
            time.sleep(seconds / 5)
            shown = stage.lab.run(ours.host, "bash", "-ec", _SCRAPE_AND_STATUS, OUR_ACME).stdout
            require("ibacm_resolve_total" in shown, f"the scrape brought no counters: {shown}")
        return daemon.end_load(generator)["per_second"]

    stage.peer.stop()
    try:
        stage.preload(plain)
        stage.preload(ours, "metrics_listen 127.0.0.1:9125\n")
        scraped, alone = stage.figures(RATE, lambda on: rate(ours, longer, on), True, False)
        on, off = stage.with_rounds(effort.rounds**2).figures(RATE, rate, ours, plain)
    finally:
        plain.stop()
    kept = 1 - (1 - scraped.over(alone)) / _RUNS_IN_AN_INTERVAL
    work = f"Hits with a scrape and `acme status` every {_RUNS_IN_AN_INTERVAL * longer:g} s"
    rates = Figure((kept * each for each in on.values), RATE)
    yield Line(work, rates, Target(0.95), off, "metrics off")
