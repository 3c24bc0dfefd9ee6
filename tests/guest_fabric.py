"""Nodes, daemons and jobs on the guest's InfiniBand fabric. See guest/README.md."""

import contextlib
import json
import os
import signal
import socket
import string
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import libacm
from tests.waiting import wait_for

PATIENCE = 90  # seconds on the guest's clock
OUR_IBACM = str(Path(sys.executable).with_name("ibacm"))
OUR_ACME = str(Path(sys.executable).with_name("acme"))
C_IBACM = "/usr/sbin/ibacm"
WIRE = Path("/sys/kernel/debug/ibwire")
STATE = Path("/dev/shm/ibwire")

# The server's command, and the client's up to the server's address.
JOBS = {
    "rping": ("rping -s -C 2 -V", "rping -c -C 2 -V -a"),
    "ucmatose": ("ucmatose", "ucmatose -s"),
    "rdma_client": ("rdma_server", "rdma_client -s"),
}
# The bits of a path query's component mask.
_COMPONENTS = {
    "service_id": 0b11,
    "dgid": 1 << 2,
    "sgid": 1 << 3,
    "traffic_class": 1 << 10,
    "reversible": 1 << 11,
    "pkey": 1 << 13,
    "qos_class": 1 << 14,
}


def fabric(*words):
    """A command of bin/fabric: `fabric("pull", node2, 0)`."""
    subprocess.run(["fabric", *map(str, words)], check=True)


class Port:
    """One line of the wire's file `ports`."""

    def __init__(self, line):
        self.adapter, number, self.switch, self.state, *values = line.split()
        self.number = int(number)
        self.counters = Counter({name: int(n) for name, n in (each.split("=") for each in values)})
        self.lid = self.counters.pop("lid")


def ports():
    return [Port(line) for line in (WIRE / "ports").read_text().splitlines()]


class Node:
    """`node1`, `node2`... or `sm1`. It assumes one port on each adapter."""

    def __init__(self, name):
        self.name = name
        self.number = int(name.lstrip(string.ascii_lowercase))

    def __str__(self):
        return self.name

    def path(self, name):
        """A file of this node, as every node can name it."""
        holder = (STATE / self.name).read_text().strip()
        return Path(f"/proc/{holder}/root{name}")

    def popen(self, *command, **options):
        enter = () if self.name == "node1" else ("on", self.name)
        return subprocess.Popen([*enter, *map(str, command)], text=True, **options)

    def run(self, *command, check=True):
        """The result's `stdout` holds standard error too."""
        with self.background(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            output, _ = process.communicate(timeout=PATIENCE)
        assert not (check and process.returncode), f"{self}: {command} failed:\n{output}"
        return subprocess.CompletedProcess(command, process.returncode, output)

    def shell(self, script):
        return self.run("sh", "-ec", script).stdout

    def acme(self, *words, check=True):
        return self.run(OUR_ACME, *words, check=check)

    @contextlib.contextmanager
    def background(self, *command, **options):
        with self.popen(*command, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def port(self, rail=0):
        (port,) = (each for each in ports() if each.adapter == f"{self}_{rail}")
        return port

    def gid(self, rail=0):
        return f"fe80::200:0:0:{self.number:x}{rail:x}01"

    def ip(self, rail=0):
        return f"10.{rail}.0.{self.number}"

    def kernel_queries(self):
        """How many path queries the kernel, or a user of umad, has sent from this node."""
        ours = (port for port in ports() if port.adapter.startswith(f"{self}_"))
        return sum(port.counters["path_queries_qp1"] for port in ours)

    def pings(self, address, seconds=2):
        return self.run("ping", "-c", 1, "-W", seconds, address, check=False).returncode == 0

    @contextlib.contextmanager
    def serving(self, job):
        """The server of one of `JOBS`, once it listens."""
        command = JOBS[job][0].split()
        with self.background(
            *command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        ) as server:
            listeners = "rdma", "resource", "show", "cm_id", "state", "LISTEN"
            wait_for(lambda: f"pid {server.pid} " in self.run(*listeners).stdout, PATIENCE)
            yield server

    def connect(self, job, server, address=None):
        """Run one of `JOBS` against the node `server`. Both ends must succeed."""
        with server.serving(job) as process:
            self.run(*JOBS[job][1].split(), address or server.ip())
            assert process.wait(PATIENCE) == 0, f"the server of {job} failed"

    @contextlib.contextmanager
    def daemon(self, options="", addresses=None, program=OUR_IBACM, wait=True):
        """A daemon with these lines in its two files. Its log is printed when it ends.

        To start several at once, pass `wait=False` and then call `wait_until_ready` on each.
        """
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            settings = f"log_file {log.name}\nlog_level 1\n{options}\n"
            self.path("/etc/rdma/ibacm_opts.cfg").write_text(settings)
            if addresses is not None:
                self.path("/etc/rdma/ibacm_addr.cfg").write_text(addresses)
            with self.background(program, "-P") as process:
                daemon = Daemon(self, process.pid, Path(log.name), is_ours=program != C_IBACM)
                try:
                    if wait:
                        daemon.wait_until_ready()
                    yield daemon
                    assert process.poll() is None, f"the daemon on {self} has ended"
                finally:
                    process.terminate()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(PATIENCE)
                    self.remove_daemons_files()
                    print(f"The log of {self}:\n{log.read()}")

    def remove_daemons_files(self):
        for folder in "/run", "/etc/rdma", "/var/log":
            for file in self.path(folder).glob("ibacm*"):
                file.unlink()


class Daemon:
    """Its methods start no program, since Python takes seconds to start in the guest."""

    def __init__(self, node, pid, log_file, is_ours=True):
        self.node, self.pid, self.log_file, self.is_ours = node, pid, log_file, is_ours

    def log(self):
        return self.log_file.read_text(errors="replace")

    def client(self):
        return libacm.connect(str(self.node.path("/run/ibacm-unix.sock")), PATIENCE)

    def counters(self):
        with self.client() as client:
            return client.perf()

    def control(self, command):
        """The result of a command of the control socket, such as "status", "flush" or "fetch"."""
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(PATIENCE)
            sock.connect(str(self.node.path("/run/ibacm-control.sock")))
            sock.sendall(f"1 - {command}\n".encode())
            last = json.loads(sock.makefile().readlines()[-1])
        assert "result" in last, last
        return last["result"]

    def wait_until_ready(self):
        """Until it serves, and no endpoint is still joining its multicast group."""

        def is_ready():
            assert Path(f"/proc/{self.pid}/exe").exists(), f"the daemon on {self.node} has ended"
            if not self.is_ours:
                return "join successful" in self.log()
            if "serving on" not in self.log():
                return False
            return not any(each["joining"] for each in self.control("status")["endpoints"])

        wait_for(is_ready, PATIENCE)

    @contextlib.contextmanager
    def paused(self):
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)


def ask_the_kernel(device, mask, record):
    """What `ib_sa_path_rec_get()` gives for a component mask and a path record, on port 1."""
    with open(WIRE / "resolve", "r+b", buffering=0) as file:
        file.write(struct.pack(">64sQ", device.encode(), mask) + record)
        return json.loads(file.read())


def kernel_path(**wanted):
    """The path and its flags, or an errno, when node1's kernel wants one with these fields."""
    mask = sum(_COMPONENTS[name] for name in wanted)
    result = ask_the_kernel("node1_0", mask, bytes(libacm.PathRecord(**wanted)))
    if result["status"]:
        return -result["status"]
    (path,) = result["paths"]
    return libacm.PathRecord.from_bytes(bytes.fromhex(path["record"])), path["flags"]


node1, node2, node3, sm1 = map(Node, ["node1", "node2", "node3", "sm1"])
