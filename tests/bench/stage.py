"""What every row is given: a lab with both daemons, and the rounds and sizes to run."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import attrs

from etc import build_hit_loop
from tests import large_subnet as subnet
from tests.lab_driver import C_IBACM, Lab

from . import programs
from .daemons import Daemon
from .figures import Figure

_STOPWATCH = Path(__file__).with_name("stopwatch.py")


@attrs.frozen
class Effort:
    rounds: int
    seconds: float  # of load in each round
    shrink: int  # divides every size

    def size(self, full):
        return max(1, full // self.shrink)


FULL = Effort(rounds=5, seconds=0.5, shrink=1)
QUICK = Effort(rounds=1, seconds=0.05, shrink=100)


@attrs.frozen
class Stage:
    lab: Lab
    effort: Effort
    ours: Daemon  # with the compiled loop
    c: Daemon
    peer: Daemon  # answers the address requests of both

    @property
    def both(self):
        return self.ours, self.c

    @contextlib.contextmanager
    def beside(self, *commands):
        """One or two more daemons, which the other rows must not have running."""
        hosts = "host4", "host5"
        daemons = [Daemon(self.lab, host, *command) for host, command in zip(hosts, commands)]
        try:
            yield daemons
        finally:
            for daemon in daemons:
                daemon.stop()

    def with_rounds(self, rounds):
        return attrs.evolve(self, effort=attrs.evolve(self.effort, rounds=rounds))

    def fewer_rounds(self, most):
        return self.with_rounds(min(most, self.effort.rounds))

    def alternate(self, measure, *cases):
        """Each case's results, taken in turns so that noise affects all cases alike."""
        results = {index: [] for index in range(len(cases))}
        for _ in range(self.effort.rounds):
            for index, values in results.items():
                values.append(measure(cases[index]))
            results = dict(reversed(results.items()))
        return [results[index] for index in range(len(cases))]

    def figures(self, unit, measure, *cases):
        return [Figure(values, unit) for values in self.alternate(measure, *cases)]

    def preload(self, daemon, options=""):
        """Have it serve 1,000 destinations, in every form, from its cache."""
        count = self.effort.size(1000)
        options += subnet.preload_options(self.lab, daemon.host, count, (subnet.name, subnet.ip))
        daemon.keep(options, until=subnet.name(count - 1))

    def start_large(self, daemon, ports):
        """Start it with so many ports, each with a route, a name and an IP address.

        Returns the seconds until it answers for the hosts file's last line.
        """
        options = subnet.preload_options(self.lab, daemon.host, ports, (subnet.name, subnet.ip))
        return daemon.start(options, until=subnet.ip(ports - 1))

    def destinations(self, form=subnet.name):
        """The preloaded ones."""
        return [form(number) for number in range(self.effort.size(1000))]

    def timed(self, host, *command):
        """A command's seconds, peak memory and output, without the cost of entering the host."""
        stopwatch = "env", "-u", "LD_PRELOAD", sys.executable, _STOPWATCH
        # The lines before the last are the command's standard error.
        return json.loads(self.lab.run(host, *stopwatch, *command).stdout.splitlines()[-1])


@contextlib.contextmanager
def open_stage(effort, passive=0):
    build_hit_loop.update()
    options = "--hosts", "5", "--passive", str(passive)
    with Lab(*options) as lab, contextlib.ExitStack() as cleanup:
        make = functools.partial(Daemon, lab)
        daemons = (
            make("host1", *programs.COMPILED_LOOP),
            make("host2", C_IBACM),
            make("host3", C_IBACM),
        )
        for daemon in daemons:
            cleanup.callback(daemon.stop)
        for host in "host1", "host2", "host4":
            lab.run(host, "ip", "route", "add", subnet.NETWORK, "dev", "ib0")
        yield Stage(lab, effort, *daemons)


def columns(rounds, *units):
    """A figure for each of the values that every round gave."""
    return [Figure(values, unit) for values, unit in zip(zip(*rounds), units)]
