"""Load and faults in the lab: `python -m tests.soak [--minutes 10] [--seed 0]`.

Exits non-zero if a request goes unanswered, an answer is wrong once the fabric is quiet, a daemon
logs an internal error, or a daemon's memory or descriptors grow.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from tests.job import Job
from tests.lab_driver import OUR_ACME, Lab, gid_of, lid_of
from tests.load import run_load
from tests.messages import NODELAY, PERF_QUERY, connect, exchange, lookup, message, path, resolve
from tests.processes import descriptors, megabytes

# host1 never restarts, so that growth shows. host2 restarts with its clients connected.
# host3 runs ours too, and host4 the C daemon.
WATCHED = "host1", "host2"
HOSTS = *WATCHED, "host3", "host4"
BLUE = "0x8002=host1,host2"
OPTIONS = "timeout 500\nsa_notices yes\nannounce yes\n"
QUIET = 5
PATIENCE = 30
MOST_GROWTH_MB = 3
MOST_GROWTH_DESCRIPTORS = 2


def requests_for(source, host, lid):
    number = host.removeprefix("host")
    by_address = [lookup(each, source) for each in (host, f"192.0.2.{number}")]
    by_port = [resolve(path(dlid=lid)), resolve(path(dgid=gid_of(host)))]
    return [*by_address, lookup(f"2001:db8::{number}", None), *by_port]


class Soak:
    def __init__(self, lab, seed):
        self.lab = lab
        self.random = Random(seed)
        self.lids = {host: lid_of(host) for host in HOSTS}
        self.spare_lids = itertools.count(100)
        self.pids = {host: self.start(host) for host in HOSTS}
        self.job = Job(functools.partial(lab.popen, "host2"))
        self.is_over = threading.Event()
        self.counts = collections.Counter()
        self.samples = {host: [] for host in WATCHED}
        self.problems = []

    def start(self, host):
        if host == "host4":
            return self.lab.start_c(host)
        blue = f"{host}-blue ibsim0 1 8002\n" if host in WATCHED else ""
        return self.lab.start_ours(host, OPTIONS, blue)

    # Faults. Each returns with the fabric whole again.

    def sm_restart(self):
        self.lab("sm", "stop")
        time.sleep(self.random.uniform(0, 3))
        self.lab("sm", "start")

    def lid_change(self):
        host = self.random.choice(HOSTS)
        self.lids[host] = next(self.spare_lids)
        self.lab("lid", host, self.lids[host])

    def cable(self):
        host = self.random.choice(HOSTS)
        self.lab("link", host, "down")
        time.sleep(self.random.uniform(0, 3))
        self.lab("link", host, "up")

    def partition(self):
        self.lab("partition", "0x8002=")
        time.sleep(self.random.uniform(0, 3))
        self.lab("partition", BLUE)

    def loss(self):
        self.lab("loss", 0.2)
        for host in WATCHED:
            self.lab("event", host, "CLIENT_REREGISTER")
        time.sleep(4)
        self.lab("loss", 0)

    def peer_restart(self):
        self.start("host3")

    def restart(self):
        self.lab.run("host2", OUR_ACME, "restart")

    def restart_with_the_sm(self):
        """The new SM gives a peer another LID, perhaps while the daemon is not there to hear it."""
        with self.lab.popen("host2", OUR_ACME, "restart") as acme:
            time.sleep(self.random.uniform(0, 1.5))
            self.lid_change()
        if acme.returncode:
            self.problems.append(f"acme restart exited {acme.returncode}")

    # Load.

    def ask_steadily(self, host, random):
        """One connection for the whole run. Returns the statuses of its answers."""
        statuses = collections.Counter()
        with connect(self.lab.socket(host), PATIENCE) as sock:
            while not self.is_over.wait(0.05):
                peer = random.choice(HOSTS)
                requests = requests_for(host, peer, self.lids[peer])
                requests.append(lookup(f"{random.choice(WATCHED)}-blue", f"{host}-blue"))
                if random.random() < 0.1:
                    absent = f"absent{random.getrandbits(40)}"
                    requests.append(lookup(absent, host, flags=random.choice([0, NODELAY])))
                requests = [
                    request[:8] + tid.to_bytes(8, "big") + request[16:]
                    for tid, request in enumerate(requests)
                ]
                replies = exchange(sock, *requests)
                assert sorted(reply.tid for reply in replies) == list(range(len(requests)))
                statuses.update(reply.status for reply in replies)
        return statuses

    def be_rude(self, random):
        visits = 0
        while not self.is_over.wait(0.1):
            host = random.choice(WATCHED)
            last_words = [
                b"",
                random.randbytes(random.randrange(600)),
                lookup("host3", host)[: random.randrange(160)],
                lookup(f"absent{random.getrandbits(40)}", host),
                message(PERF_QUERY) * 2000,
            ]
            with connect(self.lab.socket(host)) as sock, contextlib.suppress(ConnectionError):
                sock.sendall(random.choice(last_words))
                time.sleep(random.choice([0, 0.05]))
            visits += 1
        return visits

    def burst(self):
        host, reconnect = self.random.choice(WATCHED), self.random.random() < 0.5
        result = run_load(self.lab.socket(host), 64, 0.3, *HOSTS, source=host, reconnect=reconnect)
        self.counts["answers in bursts"] += result["answered"]
        if result["failed"] or result["dropped_clients"]:
            self.problems.append(f"a burst of cache hits on {host} went wrong: {result}")

    # Checks.

    def check_answers(self, fault):
        for host in WATCHED:
            with connect(self.lab.socket(host), PATIENCE) as sock:
                for peer in HOSTS:
                    requests = requests_for(host, peer, self.lids[peer])
                    if peer in WATCHED:
                        requests.append(lookup(f"{peer}-blue", f"{host}-blue"))
                    for number, request in enumerate(requests):
                        (reply,) = exchange(sock, request)
                        found = reply.status or (reply.path.slid, reply.path.dlid, reply.path.dgid)
                        self.counts["answers checked"] += 1
                        if found != (self.lids[host], self.lids[peer], gid_of(peer)):
                            self.problems.append(
                                f"after {fault}: {host}'s request {number} for {peer} gave {found}"
                            )

    def check_job(self, fault):
        for peer in HOSTS:
            found = self.job.ask(f"192.0.2.{peer.removeprefix('host')}")
            if found != self.lids[peer]:
                self.problems.append(f"after {fault}: the librdmacm job got {found} for {peer}")

    def check_daemons(self):
        for host, samples in self.samples.items():
            if "internal error" in self.lab.log(host):
                self.problems.append(f"{host} logged an internal error:\n{self.lab.log(host)}")
            # The first third is for warming up.
            third = max(1, len(samples) // 3)
            middle, last = (
                [statistics.median(column) for column in zip(*part)]
                for part in (samples[-2 * third : -third] or samples, samples[-third:])
            )
            print(
                f"{host}: {samples[0][0]:.1f} MB at first; medians of the middle and last thirds:"
                f" {middle[0]:.1f} and {last[0]:.1f} MB, {middle[1]:g} and {last[1]:g} descriptors"
            )
            if (
                last[0] > middle[0] + MOST_GROWTH_MB
                or last[1] > middle[1] + MOST_GROWTH_DESCRIPTORS
            ):
                self.problems.append(f"{host} has grown")

    def run_round(self, fault):
        fault()
        if fault in (self.sm_restart, self.lid_change, self.cable, self.restart_with_the_sm):
            self.start("host4")  # the C daemon may not survive these with its paths right
        time.sleep(QUIET)
        self.check_answers(fault.__name__)
        self.check_job(fault.__name__)
        self.burst()
        self.counts[fault.__name__] += 1
        for host, samples in self.samples.items():
            samples.append((megabytes(self.pids[host]), descriptors(self.pids[host])))

    def run(self, seconds):
        started = time.monotonic()
        faults = [self.sm_restart, self.lid_change, self.cable, self.partition, self.loss]
        faults += [self.peer_restart, self.restart, self.restart_with_the_sm]
        rounds = (
            each for _ in itertools.count() for each in self.random.sample(faults, len(faults))
        )
        with ThreadPoolExecutor(16) as pool, self.job:
            seeds = (Random(self.random.random()) for _ in itertools.count())
            steady = [pool.submit(self.ask_steadily, host, next(seeds)) for host in WATCHED * 4]
            rude = pool.submit(self.be_rude, next(seeds))
            try:
                for fault in rounds:
                    self.run_round(fault)
                    elapsed = time.monotonic() - started
                    print(
                        f"{elapsed:4.0f} s {fault.__name__}: {len(self.problems)} problems so far"
                    )
                    if elapsed > seconds or any(client.done() for client in [rude, *steady]):
                        break
            finally:
                self.is_over.set()
        statuses = sum((client.result() for client in steady), collections.Counter())
        self.counts["rude clients"] = rude.result()
        print(f"steady requests, all answered, by status: {dict(sorted(statuses.items()))}")
        print(dict(self.counts))
        self.check_daemons()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with Lab("--hosts", "4", "--partition", BLUE, trace=False) as lab:
        soak = Soak(lab, arguments.seed)
        try:
            soak.run(60 * arguments.minutes)
        finally:
            print(*soak.problems, sep="\n", file=sys.stderr)
    return 1 if soak.problems else 0


if __name__ == "__main__":
    sys.exit(main())
