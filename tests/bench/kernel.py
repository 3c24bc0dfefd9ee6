"""The row about the kernel's requests. It boots the guest, which runs this module as a program."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import guest_fabric as fabric
from tests import large_subnet as subnet
from tests.lab_driver import PROJECT
from tests.processes import cpu_seconds
from tests.waiting import wait_for

from .daemons import require
from .figures import MICROSECONDS, Figure, Line, Target

_CALLERS = {
    "IPoIB": {"traffic_class": 0},
    "the RDMA CM": {"service_id": 0x0106_0000 | 4420, "reversible": True, "qos_class": 0},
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


def _has_path(fields, number):
    """The SA does not know these ports, so a path can only come from the daemon."""
    gids = {"sgid": fabric.node1.gid(), "dgid": subnet.gid(number)}
    return not isinstance(fabric.kernel_path(**gids, **fields, pkey=0xFFFF), int)


def _measure_in_guest(count):
    node, seconds = fabric.node1, {}
    ports = len(_CALLERS) * (count + 1)
    with tempfile.TemporaryDirectory() as folder:
        options = subnet.write_routes(Path(folder, "routes"), node.gid(), node.port().lid, ports)
        options += "log_level 0\nannounce no\n"
        for name, program in _DAEMONS.items():
            os.environ["IBACM_HIT_LOOP"], seconds[name] = name, {}
            unused = iter(range(ports))
            with node.daemon(options, program=program, wait=False) as daemon:
                for caller, fields in _CALLERS.items():
                    wait_for(functools.partial(_has_path, fields, next(unused)), fabric.PATIENCE)
                    time.sleep(1)  # for the daemon to finish starting
                    before = cpu_seconds(daemon.pid)
                    for number in itertools.islice(unused, count):
                        require(_has_path(fields, number), f"{name} gave the kernel no path")
                    seconds[name][caller] = (cpu_seconds(daemon.pid) - before) / count
                loop = daemon.control("status")["hit_loop"] if daemon.is_ours else name
                require(loop == name, f"the {loop} loop runs")
    return seconds


if __name__ == "__main__":
    print(json.dumps(_measure_in_guest(int(sys.argv[1]))))
