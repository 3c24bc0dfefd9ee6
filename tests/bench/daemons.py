"""A daemon under measurement, on its own host of the lab."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import libacm
from tests.lab_driver import is_running
from tests.load import load_command
from tests.processes import cpu_seconds, megabytes

PORT = 6125
# The lab turns logging up, which would cost the C daemon a line for many requests.
_DEFAULTS = "log_level 0\n"
_TIMEOUT = 120
# The empty line marks the end of the lab's own start-up. SIGPIPE is ignored as under systemd,
# or the C daemon would die of the first client that leaves before its answer.
_LAUNCH = 'trap "" PIPE; echo; exec "$@" -P >/var/log/console.log 2>&1'
_DAEMON_CORE, _GENERATOR_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


class WrongAnswer(Exception):
    """The measured work failed or was not done, so there is no figure."""


def require(condition, complaint):
    if not condition:
        raise WrongAnswer(complaint)


class Daemon:
    def __init__(self, lab, host, *command):
        self.lab = lab
        self.host = host
        self.socket = lab.socket(host)
        self._command = command
        self._process = None
        self._settings = None

    def __str__(self):
        return f"{' '.join(self._command)} on {self.host}"

    @property
    def ip(self):
        return f"192.0.2.{254 if self.host == 'sm' else self.host.removeprefix('host')}"

    def start(self, options="", addresses="", until=None):
        """Start afresh. Returns the seconds from exec until it resolves `until`, or itself."""
        self.stop()
        self.lab.configure(self.host, _DEFAULTS + options, addresses)
        command = "sh", "-c", _LAUNCH, "sh", *self._command
        self._process = self.lab.popen(self.host, *command, stdout=subprocess.PIPE)
        with self._process.stdout as output:
            output.readline()
        began = time.perf_counter()
        self._settings = options, addresses
        self.service = PORT if "server_mode loop" in options else self.socket
        if self.service == PORT:
            self._wait_until(self.lab.path(self.host, "run/ibacm-tcp.port").exists)
        else:
            self._wait_until(lambda: self._resolves(until or self.host))
        return time.perf_counter() - began

    def keep(self, options="", addresses="", until=None):
        """Like `start`, unless it is running with these settings."""
        if self._settings != (options, addresses):
            self.start(options, addresses, until)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = self._settings = None
            self.lab.path(self.host, "run/ibacm-tcp.port").unlink(missing_ok=True)

    def _wait_until(self, condition):
        deadline = time.monotonic() + _TIMEOUT
        while not condition():
            if not is_running(self._process.pid) or time.monotonic() > deadline:
                logs = self.lab.log(self.host)[-2000:] + self.lab.log(self.host, "console.log")
                raise WrongAnswer(f"{self} did not come up\n{logs}")
            time.sleep(0.004)

    def _resolves(self, destination):
        source = self.host if isinstance(destination, str) else None
        try:
            with libacm.connect(self.socket) as acm:
                return acm.resolve(destination, source, nodelay=True)
        except libacm.AcmError:
            return None

    # Load.

    def begin_load(self, clients, seconds, destinations, wrapper=(), **options):
        """Start the generator on the daemon's host, without the lab's soft adapter."""
        listed = self.lab.path(self.host, f"destinations-{clients}")
        listed.write_text("\n".join(destinations))
        command = load_command(self.service, clients, seconds, f"@{listed}", **options)
        command = "env", "-u", "LD_PRELOAD", *wrapper, *command
        return self.lab.popen(self.host, *command, stdout=subprocess.PIPE)

    def end_load(self, generator):
        report = json.loads(generator.communicate()[0])
        is_sound = report["answered"] and not (report["failed"] or report["dropped_clients"])
        require(is_sound, f"{self} failed requests or dropped clients: {report}")
        return report

    def ask_once(self, clients, destinations, **options):
        """The generator's report on one request for each destination."""
        generator = self.begin_load(clients, _TIMEOUT, destinations, once=True, **options)
        report = self.end_load(generator)
        require(report["answered"] == len(destinations), f"{self} left some unanswered: {report}")
        return report

    def measure_hits(self, clients, seconds, destinations, **options):
        """The generator's report, with the daemon's `cpu` seconds for each hit.

        Every client must be served, and every answer be a hit. The daemon and the generator each
        have a core, or the scheduler's choice would set the rate.
        """
        before, pin = self.counters(), ("taskset", "--cpu-list", _GENERATOR_CORE)
        with self._pinned():
            cpu = cpu_seconds(self._process.pid)
            generator = self.begin_load(clients, seconds, destinations, pin, to_all=True, **options)
            report = self.end_load(generator)
            report["cpu"] = (cpu_seconds(self._process.pid) - cpu) / report["answered"]
        require(report["served_clients"] == clients, f"{self} starved clients: {report}")
        if before:
            hits = self.counters().route_cache - before.route_cache
            # Each client's last request may or may not have been read.
            is_exact = 0 <= hits - report["answered"] <= clients
            require(is_exact, f"{self} counted {hits} hits: {report}")
        return report

    def measure_first_use(self, destinations, **options):
        """As `measure_hits`, for one client that asks for each destination once."""
        return self.measure_hits(1, _TIMEOUT, destinations, once=True, **options)

    @contextlib.contextmanager
    def _pinned(self):
        """Only the main thread, from which both daemons serve their hits."""
        cores = os.sched_getaffinity(self._process.pid)
        os.sched_setaffinity(self._process.pid, {_DAEMON_CORE})
        try:
            yield
        finally:
            os.sched_setaffinity(self._process.pid, cores)

    def counters(self):
        """None over TCP, which only the host itself can reach."""
        if self.service == PORT:
            return None
        with libacm.connect(self.socket) as acm:
            return acm.perf()

    # The process.

    def memory(self):
        """The most that has been resident, in bytes."""
        return megabytes(self._process.pid, "VmHWM") * 1e6

    def context_switches(self):
        """Of all its threads. A sleeping thread makes none."""
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/status")
        counts = (re.findall(r"ctxt_switches:\s*(\d+)", each.read_text()) for each in threads)
        return sum(int(count) for pair in counts for count in pair)
