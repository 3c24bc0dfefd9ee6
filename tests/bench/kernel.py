"""The row about the kernel's requests. It boots the guest, which runs this module as a program."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from libacm import PathRecord
from tests.guest import fabric
from tests.lab.driver import PROJECT
from tests.processes import cpu_seconds

from . import subnet
from .daemons import require
from .figures import MICROSECONDS, Figure, Line, Target

# Bits of the SA's component mask.
_SERVICE_ID, _GIDS, _TRAFFIC_CLASS, _REVERSIBLE = 3, 3 << 2, 1 << 10, 1 << 11
_PATH_COUNT, _PKEY, _QOS_CLASS = 1 << 12, 1 << 13, 1 << 14
_ALWAYS = _GIDS | _PATH_COUNT | _PKEY
_NVME = 0x0106_0000 | 4420
_CALLERS = {
    "IPoIB": (_ALWAYS | _TRAFFIC_CLASS, {}),
    "the RDMA CM": (_ALWAYS | _SERVICE_ID | _REVERSIBLE | _QOS_CLASS, {"service_id": _NVME}),
}
_DAEMONS = {"C": fabric.C_IBACM, "compiled": fabric.OUR_IBACM, "python": fabric.OUR_IBACM}


def kernel(stage):
    """The kernel's first request for each cached route, in the guest."""
    guest = PROJECT / "tests/guest/guest", "-n", "1", "--"
    command = *guest, sys.executable, "-m", __name__, str(stage.effort.size(1000))
    result = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True)
    require(not result.returncode, f"the guest failed:\n{result.stdout}")
    seconds = json.loads(result.stdout.splitlines()[-1])
    for caller in _CALLERS:
        c, compiled, python = (Figure([seconds[each][caller]], MICROSECONDS) for each in _DAEMONS)
        work = f"The kernel's request for {caller}: CPU time in the guest"
        yield Line(work, compiled, Target(at_most=2), c)
        yield Line(f"{work}, Python loop", python, Target(at_most=2), c)


def _ask(node, mask, fields, numbers):
    """One request at a time. The kernel must not have to ask the SA."""
    fields = {**fields, "sgid": node.gid(), "pkey": 0xFFFF, "num_paths": 1}
    paths = [
        bytes(PathRecord(dgid=subnet.gid(each), reversible=bool(mask & _REVERSIBLE), **fields))
        for each in numbers
    ]
    device, queries = node.port().adapter, node.kernel_queries()
    for path in paths:
        result = fabric.ask_the_kernel(device, mask, path)
        require(result["status"] == 0, f"the kernel got no path: {result}")
    require(node.kernel_queries() == queries, "the kernel asked the SA")


def _measure_in_guest(count):
    node, seconds = fabric.node1, {}
    ports = len(_CALLERS) * (count + 1)
    with tempfile.TemporaryDirectory() as folder:
        options = subnet.write_routes(Path(folder, "routes"), node.gid(), node.port().lid, ports)
        for name, program in _DAEMONS.items():
            os.environ["IBACM_HIT_LOOP"], seconds[name] = name, {}
            numbers = iter(range(ports))
            with node.daemon(options, program=program) as daemon:
                if daemon.is_ours:
                    loop = daemon.control("status")["hit_loop"]
                    require(loop == name, f"the {loop} loop runs")
                for caller, (mask, fields) in _CALLERS.items():
                    _ask(node, mask, fields, [next(numbers)])
                    before = cpu_seconds(daemon.pid)
                    _ask(node, mask, fields, [next(numbers) for _ in range(count)])
                    seconds[name][caller] = (cpu_seconds(daemon.pid) - before) / count
    return seconds


if __name__ == "__main__":
    print(json.dumps(_measure_in_guest(int(sys.argv[1]))))
