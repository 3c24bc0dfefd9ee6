"""The rows about cache hits."""

import contextlib
import functools
import itertools
import threading
import time
from random import Random

import libacm
from tests import large_subnet as subnet
from tests.lab_driver import OUR_ACME, OUR_IBACM, gid_of
from tests.waiting import wait_for

from . import programs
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


_FORMS = {"LID": _lid, "GID": _gid, "name": subnet.name, "IP address with no source": subnet.ip}


def _source(daemon, form):
    """C needs one with a name."""
    return daemon.host if form is subnet.name else None


def _rates(stage, daemons, form, count=64, options="", **load):
    """Each daemon's hits a second."""
    destinations, seconds = stage.destinations(form), stage.effort.seconds / 4

    def rate(daemon):
        source = _source(daemon, form)
        report = daemon.measure_hits(count, seconds, destinations, source=source, **load)
        return report["per_second"]

    for daemon in daemons:
        stage.preload(daemon, options)
    return stage.with_rounds(3 * stage.effort.rounds - 2).figures(RATE, rate, *daemons)


def first_use(stage):
    """The first request for each of 48,000 cached destinations, one at a time."""
    ports = stage.effort.size(48_000)
    count = ports // len(_FORMS) // stage.fewer_rounds(5).effort.rounds

    def cpu(daemon):
        numbers = itertools.islice(unused[daemon], count)
        report = daemon.measure_first_use(list(map(form, numbers)), source=_source(daemon, form))
        return report["cpu"]

    with stage.beside(programs.PYTHON_LOOP) as (python,):
        daemons = stage.ours, python, stage.c
        for daemon in daemons:
            stage.start_large(daemon, ports)
        unused = {daemon: iter(Random(0).sample(range(ports), ports)) for daemon in daemons}
        for name, form in _FORMS.items():
            ours, in_python, c = stage.fewer_rounds(5).figures(MICROSECONDS, cpu, *daemons)
            most, most_in_python = (0.7, 1) if form is subnet.ip else (1.1, 2)
            work = f"First use by {name}: CPU time"
            yield Line(work, ours, Target(at_most=most), c)
            yield Line(f"{work}, Python loop", in_python, Target(at_most=most_in_python), c)


def forms(stage):
    """Hits by LID, GID, name and IP address, with 64 and 1,000 clients."""
    with stage.beside(programs.PYTHON_LOOP, programs.released()) as others:
        for count, name in itertools.product([64, stage.effort.size(1000)], ["LID", "GID", "name"]):
            ours, c, python, released = _rates(stage, [*stage.both, *others], _FORMS[name], count)
            work = f"Hits by {name}, {count:,} clients"
            yield Line(work, ours, Target(1), c)
            yield Line(f"{work}, Python loop", python, Target(1), released, "0.2.0")
    ours, c = _rates(stage, stage.both, subnet.ip)
    yield Line("Hits by IP address with no source, 64 clients", ours, Target(1), c)


def one_hit(stage):
    """The time of a hit, for one client."""

    def median(daemon):
        seconds = stage.effort.seconds / 5
        return daemon.measure_hits(1, seconds, stage.destinations(_lid))["p50_us"] / 1e6

    with stage.beside(programs.PYTHON_LOOP) as (python,):
        for daemon in *stage.both, python:
            stage.preload(daemon)
        many = stage.with_rounds(stage.effort.rounds**2)
        ours, c, in_python = many.figures(MICROSECONDS, median, *stage.both, python)
    yield Line("Median time of one hit", ours, Target(at_most=1.05), c)
    yield Line("Median time of one hit, Python loop", in_python, Target(at_most=1.2), c)


def clients(stage):
    """Hits a second by the number of clients."""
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
        return daemon.measure_hits(count, stage.effort.seconds / 2, destinations)["per_second"]

    for daemon in stage.both:
        stage.preload(daemon)
    rates = {daemon: {} for daemon in stage.both}
    for (daemon, count), figure in zip(cases, stage.fewer_rounds(5).figures(RATE, measure, *cases)):
        rates[daemon][count] = figure
    ours, c, many, most = rates[stage.ours], rates[stage.c], size(1000), size(10_000)
    yield Line(f"Hits, {most:,} clients", ours[most], Target(0.5), ours[many], f"at {many:,}")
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


def reconnect(stage):
    """A new connection for each request."""
    with stage.beside(programs.PYTHON_LOOP) as others:
        ours, c, python = _rates(stage, [*stage.both, *others], _lid, reconnect=True)
    yield Line("A new connection for each hit", ours, Target(1.4), c)
    yield Line("A new connection for each hit, Python loop", python, Target(1.1), c)


def tcp(stage):
    """Hits over TCP."""
    ours, c = _rates(stage, stage.both, _lid, options="server_mode loop\n")
    yield Line("Hits over TCP", ours, Target(0.5), c)


def moving(stage):
    """Hits while a name that nobody uses moves between two other hosts 10 times a second."""
    ports, owners, unknown = stage.effort.size(48_000), (stage.c, stage.peer), itertools.count()
    names = [subnet.name(number) for number in range(ports)]

    def claim(owner):
        """Everyone who hears an address request learns where its source is."""
        with libacm.connect(owner.socket) as acm, contextlib.suppress(libacm.AcmError):
            acm.resolve(f"nobody{next(unknown)}", "mover", nodelay=True)

    def move(has_ended):
        for owner in itertools.cycle(owners):
            claim(owner)
            if has_ended.wait(0.1):
                return

    def cpu(case):
        daemon, is_moving = case
        has_ended = threading.Event()
        mover = threading.Thread(target=move if is_moving else id, args=[has_ended])
        mover.start()
        try:
            return daemon.measure_hits(64, stage.effort.seconds, names, source=daemon.host)["cpu"]
        finally:
            has_ended.set()
            mover.join()

    def follows(daemon, owner):
        claim(owner)
        with libacm.connect(daemon.socket) as acm, contextlib.suppress(libacm.AcmError):
            return acm.resolve("mover", nodelay=True).dgid == gid_of(owner.host)

    for owner in owners:
        owner.start("retries 0\ntimeout 50\n", "mover ibsim0 1 default\n")
    with stage.beside(programs.PYTHON_LOOP) as (python,):
        for daemon, loop in (stage.ours, ""), (python, ", Python loop"):
            stage.start_large(daemon, ports)
            daemon.ask_once(64, names, source=daemon.host)
            cases = (daemon, True), (daemon, False)
            disturbed, quiet = stage.fewer_rounds(5).figures(MICROSECONDS, cpu, *cases)
            for owner in owners:
                wait_for(functools.partial(follows, daemon, owner), what="the name to move")
            daemon.stop()
            work = f"CPU time of a hit while a name moves 10 times a second{loop}"
            yield Line(work, disturbed, Target(at_most=1.2), quiet, "quiet")


def counting(stage):
    """What it costs to count the callers for `acme usage`."""
    uncounted = programs.without_counting(stage.lab.folder / "uncounted")
    loops = {"": programs.COMPILED_LOOP, ", Python loop": programs.PYTHON_LOOP}
    many = stage.with_rounds(2 * stage.effort.rounds**2 - 1)  # to tell 3% from the machine's drift
    seconds, destinations = stage.effort.seconds / 10, stage.destinations(_lid)

    def cpu(daemon):
        return daemon.measure_hits(64, seconds, destinations, reconnect=reconnect)["cpu"]

    for (loop, command), without in zip(loops.items(), uncounted):
        with stage.beside(command, without) as daemons:
            for daemon in daemons:
                stage.preload(daemon)
            for what, reconnect, most in ("a hit", False, 1.03), ("a new connection", True, 1.1):  # noqa: B007
                on, off = many.figures(MICROSECONDS, cpu, *daemons)
                work = f"Counting callers: CPU time of {what}{loop}"
                yield Line(work, on, Target(at_most=most), off, "not counting")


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
