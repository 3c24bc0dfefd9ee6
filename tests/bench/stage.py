"""What every row is given: a lab with both daemons, and the rounds and sizes to run."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import attrs

from tests.lab.driver import C_IBACM, OUR_IBACM, Lab

from . import subnet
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


FULL = Effort(rounds=9, seconds=0.5, shrink=1)
QUICK = Effort(rounds=1, seconds=0.05, shrink=100)


@attrs.frozen
class Stage:
    lab: Lab
    effort: Effort
    ours: Daemon
    c: Daemon
    peer: Daemon  # answers the address requests of both

    @property
    def both(self):
        return self.ours, self.c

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

    def destinations(self, form=subnet.name):
        """The preloaded ones."""
        return [form(number) for number in range(self.effort.size(1000))]

    def timed(self, host, *command):
        """A command's seconds, peak memory and output, without the cost of entering the host."""
        stopwatch = "env", "-u", "LD_PRELOAD", sys.executable, _STOPWATCH
        # The lines before the last are the command's standard error.
        return json.loads(self.lab.run(host, *stopwatch, *command).stdout.splitlines()[-1])


@contextlib.contextmanager
def open_stage(effort, hosts=3, passive=0):
    options = "--hosts", str(hosts), "--passive", str(passive)
    with Lab(*options) as lab, contextlib.ExitStack() as cleanup:
        make = functools.partial(Daemon, lab)
        daemons = make("host1", OUR_IBACM), make("host2", C_IBACM), make("host3", C_IBACM)
        for daemon in daemons:
            cleanup.callback(daemon.stop)
        for daemon in daemons[:2]:
            lab.run(daemon.host, "ip", "route", "add", subnet.NETWORK, "dev", "ib0")
        yield Stage(lab, effort, *daemons)


def columns(rounds, *units):
    """A figure for each of the values that every round gave."""
    return [Figure(values, unit) for values, unit in zip(zip(*rounds), units)]
