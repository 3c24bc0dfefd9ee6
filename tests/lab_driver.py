"""Drive a private InfiniBand lab from Python. `lab/rig/README.md` describes the lab itself."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.waiting import wait_for

RIG = Path(__file__).resolve().parent / "lab/rig"
PROJECT = RIG.parents[2]

C_IBACM = "/usr/sbin/ibacm"
C_ACME = "/usr/bin/ib_acme"
OUR_IBACM = str(Path(sys.executable).with_name("ibacm"))
OUR_ACME = str(Path(sys.executable).with_name("acme"))
WITHOUT_NET_RAW = "setpriv", "--bounding-set=-net_raw", "--inh-caps=-net_raw"


def lid_of(host):
    """The LID that a host starts with."""
    return 10 + int(host.removeprefix("host"))


def gid_of(host):
    return f"fe80::200:0:0:{int(host.removeprefix('host')):x}01"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def settle(folder):
    """A send completes before the switch has seen it. Let that catch up, and return its ports."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.settimeout(60)
        control.connect(str(folder / "control"))
        control.send(b'["settle"]')
        return json.loads(control.recv(1 << 20))


def read_trace(folder):
    settle(folder)
    lines = (folder / "trace.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines[:-1]]


class Lab:
    """A context manager: `with Lab("--hosts", "3") as lab: lab("sm", "stop")`."""

    def __init__(self, *options, trace=True):
        self.options = ("--trace", *options) if trace else options
        self.folder = Path(tempfile.mkdtemp(prefix="iblab-"))
        self.environment = {
            "LAB_CACHE": str(PROJECT / "build/lab"),
            **os.environ,
            "LAB_DIR": str(self.folder),
        }

    def __enter__(self):
        self("up", *self.options)
        return self

    def __exit__(self, *exception):
        self("down")

    def __call__(self, *arguments, check=True, timeout=120):
        """Run a `lab` command. The result's `stdout` holds its standard error too."""
        result = subprocess.run(
            [RIG / "lab", *map(str, arguments)],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        if check and result.returncode:
            raise AssertionError(f"lab {arguments} exited {result.returncode}:\n{result.stdout}")
        return result

    def run(self, host, *command, check=True, timeout=120):
        return self("run", host, "--", *command, check=check, timeout=timeout)

    def start(self, host, *command):
        """Start a program in the background and return its PID."""
        return int(self("start", host, "--", *command).stdout)

    def popen(self, host, *command, **options):
        """A `subprocess.Popen` of a program on a host."""
        arguments = [RIG / "lab", "run", host, "--", *map(str, command)]
        return subprocess.Popen(arguments, env=self.environment, **options)

    def path(self, host, name):
        """A file of a host, under `etc/`, `run/`, `log/` or `sys/`."""
        return self.folder / "hosts" / host / name

    def socket(self, host):
        """The daemon's unix socket, which also works from outside the lab."""
        return str(self.path(host, "run/ibacm-unix.sock"))

    def status(self):
        return json.loads(self("status", "--json").stdout)

    def trace(self):
        """Every datagram and event so far."""
        return read_trace(self.folder)

    def log(self, host, name="ibacm.log"):
        """So far. A thread writes our daemon's, so a line may come after the reply it goes with."""
        file = self.path(host, f"log/{name}")
        return file.read_text(errors="replace") if file.exists() else ""

    def wait_for_log(self, host, text):
        """The first whole line with this text."""

        def lines():
            return [line for line in self.log(host).split("\n")[:-1] if text in line]

        return wait_for(lines, what=f"{text!r} in the log of {host}")[0]

    def final_log(self, host):
        """End the host's programs, so that what the log lacks was never said."""
        self("stop", host)
        return self.log(host)

    def joins(self, host):
        """How many multicast joins the daemon on this host has completed since it started."""
        log = self.log(host)
        return log.count("join successful") + log.count("joined")

    def wait_for_joins(self, **counts):
        """Until these hosts have joined so often, and the switch forwards to every member."""
        wait_for(lambda: all(self.joins(host) >= count for host, count in counts.items()))
        wait_for(lambda: not any(port["awaits_multicast"] for port in settle(self.folder).values()))

    def configure(self, host, options="", addresses=""):
        """Write the two files: what the host started with, then these lines."""
        for name, extra in ("ibacm_opts.cfg", options), ("ibacm_addr.cfg", addresses):
            file, original = self.path(host, f"etc/{name}"), self.path(host, f"{name}.orig")
            if not original.exists():
                file.rename(original)
            file.write_text(original.read_text() + extra)

    def start_c(self, host, options="", addresses="", groups=None):
        """Like `start_ours`, for the C daemon."""
        return self._restart(host, [C_IBACM], options, addresses, groups)

    def start_ours(self, host, options="", addresses="", groups=None, wrapper=(), announce=False):
        """End the host's programs, start our daemon, and return its PID once it serves.

        It also waits for `groups` joins: by default, one for each partition with an address.
        Announcements come at random times and fill peers' caches, so they are off unless wanted.
        """
        options += "" if announce or "announce" in options else "\nannounce no\n"
        return self._restart(host, [*wrapper, OUR_IBACM], options, addresses, groups)

    def _restart(self, host, command, options, addresses, groups):
        if groups is None:
            groups = len({"default", *(line.split()[3] for line in addresses.splitlines())})
        self("stop", host)
        self.configure(host, options, addresses)
        listening = [self.path(host, f"run/ibacm-{name}") for name in ("unix.sock", "tcp.port")]
        for file in self.path(host, "log/ibacm.log"), *listening:
            file.unlink(missing_ok=True)
        pid = self.start(host, *command, "-P")

        def serving():
            assert is_running(pid), f"{command[-1]} ended on {host}"
            said_so = command == [C_IBACM] or "serving on" in self.log(host)
            return said_so and self.joins(host) >= groups and any(map(Path.exists, listening))

        try:
            wait_for(serving, what=f"the daemon on {host}")
            self.wait_for_joins()
        except (AssertionError, TimeoutError) as error:
            logs = self.log(host) + self.log(host, "console.log")
            raise AssertionError(f"{error}\n{logs}") from None
        return pid


def show_logs(lab):
    """pytest shows this output if the test has failed."""
    for file in sorted(lab.folder.glob("hosts/*/log/*.log")):
        print(f"--- {file.relative_to(lab.folder)}\n{file.read_text(errors='replace')[-4000:]}")
