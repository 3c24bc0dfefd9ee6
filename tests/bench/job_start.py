"""A model of a job's start: every rank of every node resolves every other node, by GID.

    python -m tests.bench.job_start [--nodes N...] [--round-trips MS...] [--paper-nodes N...]

Whole daemons run on the simulated subnet, in virtual time, so their own work takes none. Each rank
asks for one node at a time, as librdmacm does, in an order of its own. A second table, from
`prefetch_model.py`, follows `route_prefetch` to sizes that whole daemons cannot reach.
"""

import argparse
import tempfile
from pathlib import Path
from random import Random

import attrs
import trio
import trio.testing

from ibacm.resolve.requests import PathRequest
from libacm.path import PathRecord
from tests.bench import audit_model, prefetch_model
from tests.cluster import open_cluster

RANKS = 64
SA_RATE = 20_000
SA_QUEUE = 512
LARGEST_WITHOUT_CACHE = 30
MODES = {
    "no cache": {"sa_depth": RANKS},  # every request goes to the SA, and none waits for another
    "sa_depth 1": {"sa_depth": 1},
    "auto": {},
    "preload": {"route_preload": "opensm_full_v1"},
    "prefetch": {"route_prefetch": "yes"},
    "prefetch, new SM": {"route_prefetch": "yes", "prefetch_spread": 10**6, "serve_stale": True},
}


@attrs.define
class Result:
    queries: int = 0
    failures: int = 0
    seconds: float = 0.0


@attrs.define
class Job:
    ranks_left: int
    result: Result = attrs.Factory(Result)
    done: trio.Event = attrs.Factory(trio.Event)


class Rank:
    def __init__(self, job, node, known, requests):
        self._job, self._resolver, self._known = job, node.daemon.resolver, known
        self._requests = iter(requests)
        self._is_asking = self._is_answered = False

    def carry_on(self):
        for request in self._requests:
            # A repeat takes no virtual time, but millions would take most of the run.
            if request.path.dgid in self._known:
                continue
            self._dgid, self._is_asking, self._is_answered = request.path.dgid, True, False
            self._resolver.resolve(request, self._take)
            self._is_asking = False
            if not self._is_answered:
                return
        self._job.ranks_left -= 1
        if not self._job.ranks_left:
            self._job.done.set()

    def _take(self, answer):
        self._job.result.failures += answer.status != 0
        if answer.entry:
            self._known.add(self._dgid)
        self._is_answered = True
        if not self._is_asking:
            self.carry_on()


def write_routes(file, nodes):
    rows = "".join(f"{node.lid:#06x} : 0 : 4 : 3\n" for node in nodes)
    with file.open("w") as output:
        for node in nodes:
            guid = node.gid.packed[8:].hex()
            output.write(f'Channel Adapter 0x{guid}, base LID {node.lid}, "hca", port 1\n{rows}')


async def _model(count, mode, round_trip, queue, answers_busy, ranks, folder):
    random = Random(count)
    async with open_cluster() as cluster:
        subnet, routes = cluster.subnet, folder / "routes"
        subnet.tap = lambda packet: True
        nodes = [cluster.add() for _ in range(count)]
        write_routes(routes, nodes)
        for node in nodes:
            await node.start(route_data_file=str(routes), **MODES[mode])
        if mode == "prefetch":
            await trio.sleep(3600)
        elif mode == "prefetch, new SM":  # the job starts before the next tables come
            for node in nodes:
                await node.daemon.resolver.devices.ports[0].prefetcher.fetch_now()
            subnet.restart_sm()
            await trio.sleep(5)
        subnet.sa.seconds_per_query, subnet.sa.queue_limit = 1 / SA_RATE, queue
        subnet.sa.answers_busy_when_full = answers_busy
        subnet.delay = lambda: round_trip / 2

        job, started = Job(count * ranks), trio.current_time()
        earlier = subnet.sa.path_queries + subnet.sa.table_queries
        requests = {
            node: PathRequest(PathRecord(dgid=node.gid), query_sa=mode == "no cache")
            for node in nodes
        }
        for node in nodes:
            others, known = [requests[other] for other in nodes if other is not node], set()
            for _ in range(ranks):
                Rank(job, node, known, random.sample(others, len(others))).carry_on()
        await job.done.wait()
        job.result.seconds = trio.current_time() - started
        await trio.sleep(1)  # for audits, which are sent after the answer
        job.result.queries = subnet.sa.path_queries + subnet.sa.table_queries - earlier
    return job.result


def model(nodes, mode, round_trip, queue=SA_QUEUE, answers_busy=False, ranks=RANKS):
    """`round_trip` is the time of one query, in seconds, when the SA has nothing else to do."""
    with tempfile.TemporaryDirectory() as folder:
        clock = trio.testing.MockClock(autojump_threshold=0)
        arguments = nodes, mode, round_trip, queue, answers_busy, ranks, Path(folder)
        return trio.run(_model, *arguments, clock=clock)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[30, 100, 300])
    parser.add_argument("--round-trips", type=float, nargs="+", default=[5, 0.5], metavar="MS")
    parser.add_argument("--paper-nodes", type=int, nargs="+", default=[100, 1000, 8192, 10_000])
    arguments = parser.parse_args()
    print("| Round trip | Nodes | Setting | SA queries | Failures | Last answer |")
    print("| --- " * 6 + "|")
    for milliseconds in arguments.round_trips:
        for nodes in arguments.nodes:
            for mode in MODES:
                if mode != "no cache" or nodes <= LARGEST_WITHOUT_CACHE:
                    result = model(nodes, mode, milliseconds / 1000)
                    print(
                        f"| {milliseconds:g} ms | {nodes} | {mode} | {result.queries:,}"
                        f" | {result.failures:,} | {result.seconds:.2f} s |",
                        flush=True,
                    )
    print()
    prefetch_model.print_table(arguments.paper_nodes)
    print()
    audit_model.print_table(nodes=40)


if __name__ == "__main__":
    main()
