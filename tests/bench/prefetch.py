"""The rows about `route_prefetch`."""

import json
import subprocess
import sys
import time
from random import Random

from ibacm.mad.tables import path_table_query, table_reply
from libacm import Gid, PathRecord
from tests import large_subnet as subnet
from tests.lab_driver import PROJECT, gid_of, lid_of
from tests.lab_observe import Wire
from tests.load import load_command
from tests.processes import cpu_seconds

from .daemons import require
from .figures import COUNT, MEGABYTES, MILLISECONDS, SECONDS, Line, Target, limit
from .stage import columns, open_stage

_CLIENTS = 64
_PREFETCH = "route_prefetch yes\nprefetch_spread 0\nlog_level 1\n"


def job_start(stage):
    """1 or 64 clients each resolve 5,000 real ports by GID: ours with its table in, C cold."""
    ports = stage.effort.size(5000)
    gids = [f"gid:{subnet.passive_gid(number)}" for number in range(ports)]

    def measure(case):
        daemon, clients = case
        lab = daemon.lab
        opensm = int((lab.folder / "pids/opensm").read_text().split()[0])
        lab.folder.joinpath("trace.jsonl").write_text("")
        packets, cpu_before = Wire(lab), cpu_seconds(opensm)
        if daemon is large.ours:
            lab.path(daemon.host, "log/ibacm.log").unlink(missing_ok=True)
            daemon.start(_PREFETCH)
            lab.wait_for_log(daemon.host, "fetched a table")
        else:
            daemon.start()
        seconds = _resolve_all(daemon, orders[:clients], ports)
        cpu = cpu_seconds(opensm) - cpu_before
        daemon.stop()
        queries = sum(len(packets.sent(daemon.host, kind)) for kind in ("path query", "path table"))
        return queries, cpu, seconds

    with open_stage(stage.effort, passive=ports) as large:
        orders = [large.lab.folder / f"order-{client}" for client in range(_CLIENTS)]
        for client, file in enumerate(orders):
            file.write_text("\n".join(Random(client).sample(gids, ports)))
        for clients, words in (_CLIENTS, f"{_CLIENTS} clients"), (1, "one client"):
            cases = [(daemon, clients) for daemon in large.both]
            ours, c = (
                columns(rounds, COUNT, MILLISECONDS, SECONDS)
                for rounds in stage.fewer_rounds(3).alternate(measure, *cases)
            )
            work = f"Job start, {words} and {ports:,} ports"
            yield Line(f"{work}: SA queries", ours[0], limit(1), c[0])
            yield Line(f"{work}: OpenSM's CPU time", ours[1], Target(at_most=0.33), c[1])
            yield Line(f"{work}: last answer", ours[2], Target(at_most=1), c[2])


def _resolve_all(daemon, orders, count):
    """A process for each client, so that each asks for every port, in an order of its own."""
    commands = [load_command(daemon.socket, 1, 120, f"@{file}", once=True) for file in orders]
    began = time.perf_counter()
    clients = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    reports = [daemon.end_load(client) for client in clients]
    seconds = time.perf_counter() - began
    require(all(each["answered"] == count for each in reports), f"{daemon} left some unanswered")
    return seconds


def table(stage):
    """Taking in a table of 48,000 rows while a client hits the cache."""
    rows, file = stage.effort.size(48_000), stage.lab.folder / "table"
    own = {"sgid": gid_of("host1"), "slid": lid_of("host1"), "reversible": True, "pkey": 0xFFFF}
    # As in a real table, neither the LIDs nor the GUIDs are in order.
    lids, guids = (Random(seed).sample(range(rows), rows) for seed in (1, 2))
    records = [
        bytes(PathRecord(dgid=subnet.gid(guid), dlid=subnet.lid(lid), mtu=4, rate=3, **own))
        for lid, guid in zip(lids, guids)
    ]
    file.write_bytes(table_reply(path_table_query(Gid(own["sgid"]), 0xFFFF), records))

    def measure(_):
        command = sys.executable, "-m", "tests.bench.table_intake", file
        report = json.loads(subprocess.check_output(command, cwd=PROJECT))
        require(report["rows"] == rows and report["is_sound"], f"the table is not in: {report}")
        return report["slowest"], report["slowest_before"], report["memory"]

    (rounds,) = stage.fewer_rounds(5).alternate(measure, None)
    slowest, before, memory = columns(rounds, MILLISECONDS, MILLISECONDS, MEGABYTES)
    work = f"Taking in a table of {rows:,} rows, from a simulated SA"
    yield Line(f"{work}: slowest hit", slowest, limit(20), before, "with no table")
    yield Line(f"{work}: memory added", memory, limit(5))
