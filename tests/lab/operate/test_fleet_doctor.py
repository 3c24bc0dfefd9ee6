"""`acme doctor` names the real cause, from the head node and from one end of the path.

The host `sm` is the head node. hostN is a name on Ethernet, and hostN-ib one on IPoIB.
"""

import json
import os
import re
import signal
import subprocess

import pytest

import libacm
from tests.lab_driver import OUR_ACME, Lab, gid_of, is_running, show_logs
from tests.waiting import wait_for

# Without announcements, a node hears of a peer only if it asks or is asked.
OPTIONS = "server_mode open\nretries 0\ntimeout 2500\nannounce no\n"
OURS = "host1", "host2", "host3"
C_ROW = "host4", "ok (C ibacm, checked as far as its protocol allows)"


@pytest.fixture(scope="module")
def subnet():
    with Lab("--hosts", "4", "--ethernet", trace=False) as lab:
        lab.pids = {}
        yield lab


@pytest.fixture
def lab(subnet):
    """Our daemon on three hosts, and the C one on host4. A test stops those that it disturbs."""
    for host in *OURS, "host4":
        if not is_running(subnet.pids.get(host)):
            start = subnet.start_ours if host in OURS else subnet.start_c
            subnet.pids[host] = start(host, OPTIONS)
    yield subnet
    show_logs(subnet)


def stop(lab, *hosts):
    for host in hosts:
        lab("stop", host)


def acme(lab, host, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with lab.popen(host, OUR_ACME, *arguments, **pipes) as process:
        output = process.communicate(timeout=120)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def fleet(lab, *arguments, hosts="host[1-4]"):
    """The rows, as (node set, text)."""
    result = acme(lab, "sm", "doctor", "-S", hosts, *arguments)
    rows = [tuple(line.split(None, 1)) for line in result.stdout.splitlines()]
    is_well = all(text.startswith(("ok", "note")) for _, text in rows)
    assert (result.returncode, result.stderr) == (0 if is_well else 1, "")
    return rows


def fault(lab, *arguments, host="host1"):
    """Of one node's own doctor."""
    result = acme(lab, host, "doctor", *arguments, "--json")
    last = json.loads(result.stdout)["links"][-1]
    assert (result.returncode, result.stderr) == (1 if last["mend"] else 0, "")
    return last["mend"] and f"{last['link']}: {last['detail']} => {last['mend']}"


def resolve(lab, host, destination):
    with libacm.connect(lab.socket(host)) as acm:
        return acm.resolve(destination)


def test_a_healthy_fleet(lab):
    assert fleet(lab) == [("host[1-3]", "ok"), C_ROW]
    healthy, (hosts, remark) = fleet(lab, "host3,host4-ib", hosts="host[1-2]")
    assert (healthy, hosts) == (("host[1-2]", "ok"), "host[1-2]")
    assert remark.startswith("note: no IPoIB route leads to the IP address of host3, so it was")
    assert fleet(lab, "host[1-4]") == [("host[1-3]", "ok"), C_ROW]
    assert acme(lab, "host1", "doctor", "host[2-4]-ib").stdout.endswith(
        "\nhost[2-4]-ib  ok\n\nAll is well.\n"
    )
    assert re.match("source: .*host2-ib", fault(lab, "host2"))

    result = acme(lab, "sm", "status", "-S", "host[1,4]", "--json")
    ours, c = json.loads(result.stdout)
    assert (ours["endpoints"][0]["gid"], ours["error"]) == (gid_of("host1"), None)
    assert (c["version"], c["uptime_seconds"]) == ("C", None)
    assert c["endpoints"][0]["addresses"] == ["host4", "192.0.2.4", "2001:db8::4"]
    rows = acme(lab, "sm", "status", "-S", "host[1,4]").stdout.splitlines()
    assert [row.split()[:2] for row in rows[1:]] == [["host1", ours["version"]], ["host4", "C"]]
    # It could not bind its port if we had left that in TIME_WAIT.
    lab.pids["host4"] = lab.start_c("host4", OPTIONS)


def test_the_sm_is_stopped(lab):
    lab("sm", "stop")
    try:
        ((hosts, text),) = fleet(lab)
        assert hosts == "host[1-4]"
        assert text.startswith("SM down: the subnet manager at LID 1 answers no node. Start")
        assert fault(lab, "host2-ib").startswith("SM: the SA at LID 1 does not answer")
    finally:
        stop(lab, *OURS, "host4")
        lab("sm", "start")


def test_the_peers_cable_is_out(lab):
    resolve(lab, "host1", "192.0.2.3")
    lab("link", "host3", "down")
    try:
        lab.wait_for_log("host3", "not active")
        row = "host3", "port down: ibsim0 port 1 has no link. Check its cable"
        assert fleet(lab) == [("host[1-2]", "ok"), C_ROW, row]
        off = "the port of host3-ib is not on the fabric"
        assert f"{off}: ibsim0 port 1 has no link => check its cable" in fault(lab, "host3-ib")
        # With no daemon there to say so, the SA does: by the cached GID, or by the host's name.
        lab("stop", "host3")
        wait_for(lambda: "host3" not in lab.run("host1", "saquery", "NR").stdout)
        assert f"{off} => check its cable" in fault(lab, "host3-ib")
        acme(lab, "host1", "cache", "flush")
        assert f"{off} => check its cable" in fault(lab, "host3-ib")
    finally:
        stop(lab, "host3")
        lab("link", "host3", "up")


def test_a_c_peer_loses_its_cable_and_then_its_host(lab):
    def rows():
        return fleet(lab, "host4-ib", "--timeout", "60", hosts="host[1-2]")

    lab("link", "host4", "down")
    try:
        wait_for(lambda: "host4," not in acme(lab, "sm", "-S", "host4", "-e").stdout)
        for host in "host1", "host2":
            acme(lab, host, "cache", "flush")
        healthy, (hosts, text) = rows()
        assert (healthy, hosts) == (("host[1-2]", "ok"), "host4-ib")
        assert text.startswith("port down: the ibacm of host4-ib (C) has no working endpoint")
        lab.run("sm", "ip", "route", "add", "unreachable", "198.51.100.4")
        assert rows()[1][1].startswith("unreachable: nobody answers for host4-ib, and its host")
    finally:
        lab.run("sm", "ip", "route", "del", "unreachable", "198.51.100.4", check=False)
        stop(lab, "host4")
        lab("link", "host4", "up")


def test_both_ends_are_limited_members(subnet):
    subnet("partition", "0x7fff=sm,host3,host4")
    try:
        for host in OURS:
            subnet.start_ours(host, OPTIONS)
        cause = "are both limited members of partition 0x7fff, which cannot reach each other"
        assert f"host1 and host2-ib {cause}" in fault(subnet, "host2-ib")
        healthy, (hosts, text) = fleet(subnet, hosts="host[1-3]")
        assert (healthy, hosts) == (("host3", "ok"), "host[1-2]")
        assert text.startswith(f"limited members: host[1-2] {cause}")
        subnet("stop", "host2")
        assert "both are limited members, unless" in fault(subnet, "host2-ib")
    finally:
        stop(subnet, *OURS)
        subnet("partition", "0x7fff=sm,host1,host2,host3,host4")


def test_the_peers_daemon_is_absent_or_stuck_or_has_tcp_off(lab):
    lab("stop", "host2")
    os.kill(lab.pids["host3"], signal.SIGSTOP)
    try:
        rows = dict(fleet(lab))
        assert rows["host2"].startswith("daemon absent: no ibacm answers on its TCP port, or on")
        assert rows["host3"].startswith("daemon stuck: ")
        text = acme(lab, "host1", "doctor", "host[2-4]-ib").stdout
        assert re.search(
            "host2-ib +daemon absent: the port .* is on the fabric, and no ibacm", text
        )
        assert re.search("host3-ib +daemon stuck: the port .* is on the fabric, and the ib", text)
        errors = acme(lab, "sm", "-P", "host[1-3]", "--timeout", "2").stderr
        assert "probably not running" in errors and "host3: it accepts connections" in errors
        assert "server_mode" not in errors
    finally:
        os.kill(lab.pids["host3"], signal.SIGKILL)
    lab.start_ours("host2")
    assert dict(fleet(lab, hosts="host[1-2]"))["host2"].startswith("TCP off: its ibacm answers on")
    stop(lab, "host2")


def test_a_name_has_moved_or_has_two_owners(lab):
    def give(host, lines):
        lab.configure(host, OPTIONS, lines)
        assert acme(lab, host, "reload").returncode == 0

    line = "service ibsim0 1 default\n"
    give("host2", line)
    assert resolve(lab, "host1", "service").dlid == 12
    assert "dlid: 12" in acme(lab, "sm", "-S", "host4", "-f", "n", "-d", "service").stdout
    give("host2", "")
    give("host3", line)
    moved = f"service has moved to {gid_of('host3')}, but host1 still had it at {gid_of('host2')}"
    assert moved in fault(lab, "service")
    assert (fault(lab, "service"), resolve(lab, "host1", "service").dlid) == (None, 13)
    assert dict(fleet(lab, "service"))["host4"].startswith("address moved: service is at")

    give("host2", line)
    (hosts, text) = fleet(lab)[-1]
    assert hosts == "host[2-3]"
    assert text.startswith("address conflict: service belongs to each of host[2-3]")
    stop(lab, *OURS, "host4")
