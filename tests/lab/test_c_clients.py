"""rdma-core's `ib_acme` and librdmacm against our daemon."""

import re
import shlex

import pytest

from tests.lab.rig.record import LAB_OPTIONS
from tests.lab_driver import C_ACME, PROJECT

# What the C client printed against the C daemon, up to the first change of set-up.
TRANSCRIPT = (PROJECT / "fixtures/ib_acme-output.txt").read_text().partition("\n$ ib_acme -A")[0]
RECORDED = re.findall(r"^\$ ib_acme (.*)\n((?s:.*?))\[exit (\d+)\]$", TRANSCRIPT, re.M)

NO_IP_ROUTE = "ib_acm_resolve_ip failed: Cannot assign requested address"
# Where our daemon departs on purpose, and a line that the client prints instead.
DEPARTURES = {
    "-f n -d host2": "  dlid: 12",  # a name needs no source
    "-f i -d 198.51.100.1": NO_IP_ROUTE,
    "-d 12": NO_IP_ROUTE,  # the C client takes it for 0.0.0.12
    "-f l -d 13": "  dlid: 13",  # the default partition, not the last
    "-P 2": "svc,Error Count,Resolve Count,No Data,Addr Query Count,Addr Cache Count,",
    "-P all": "svc,Error Count,Resolve Count,No Data,Addr Query Count,Addr Cache Count,",
}


@pytest.fixture
def lab(make_lab):
    lab = make_lab(*LAB_OPTIONS)
    lab.start_c("host2", addresses="host2-blue ibsim0 1 8002\n")
    lab.start_c("host3")
    return lab


def test_ib_acme_prints_what_it_prints_for_the_c_daemon(lab):
    lab.start_ours("host1", "timeout 600\nretries 1\n", "host1-blue ibsim0 1 8002\n")
    assert len(RECORDED) > 40
    for arguments, expected, status in RECORDED:
        result = lab.run("host1", C_ACME, *shlex.split(arguments), check=False)
        output = result.stdout
        if arguments in DEPARTURES:
            assert f"\n{DEPARTURES[arguments]}" in f"\n{output}", arguments
            continue
        if re.match("-f [lg]", arguments):  # these name no partition
            expected = expected.replace("pkey: 0x8002", "pkey: 0xffff")
        if "-P" in arguments:  # the departures have been counted; test_captures.py compares counts
            output, expected = (re.sub(r"(?<=[, ])\d+\b", "N", text) for text in (output, expected))
        assert (arguments, output, result.returncode) == (arguments, expected, int(status))


@pytest.mark.parametrize("server_mode", ["unix", "loop"])
def test_librdmacm_gets_the_routes_that_the_c_daemon_gives_it(lab, server_mode):
    def routes():
        commands = "-n 192.0.2.2", "192.0.2.2", "-n 192.0.2.2", "192.0.2.3 192.0.2.1"
        commands += "2001:db8::2", "host3", "192.0.2.1", "198.51.100.1"
        return [
            lab.run("host1", "getroute", *each.split(), check=False).stdout for each in commands
        ]

    lab.start_c("host1", f"server_mode {server_mode}\n")
    expected = routes()
    assert [" dlid=" in route for route in expected] == [False, *[True] * 6, False]
    lab.start_ours("host1", f"server_mode {server_mode}\n")
    assert routes() == expected
