"""The row about `acme doctor -S`."""

import json
import subprocess

from ibacm.simulate.simulation import service_address
from tests.lab_driver import OUR_ACME, OUR_IBACM

from .daemons import require
from .figures import SECONDS, Growth, Line, limit


def doctor(stage):
    """`acme doctor -S` over simulated hosts, with cold caches."""
    count, host = max(20, stage.effort.size(1000)), stage.ours.host

    def measure(size):
        listed = stage.lab.path(host, "fleet")
        listed.write_text("\n".join(service_address(number + 1) for number in range(size)))
        with stage.lab.popen(host, OUR_IBACM, "--simulate", size, stdout=subprocess.PIPE) as hosts:
            try:
                require(hosts.stdout.readline(), "the simulation did not start")
                seconds, _, output = stage.timed(host, OUR_ACME, "doctor", "-jS", f"@{listed}")
            finally:
                hosts.terminate()
        report = json.loads(output)
        require(report["ok"] and report["pairs"] >= size, f"not a healthy fleet: {output}")
        return seconds

    stage.ours.stop()
    stage = stage.with_rounds(min(3, stage.effort.rounds))
    whole, tenth = stage.figures(SECONDS, measure, count, count // 10)
    work = f"`acme doctor -S` over {count:,} hosts"
    yield Line(work, whole, limit(10))
    yield Growth(work, "time", tenth, whole)
