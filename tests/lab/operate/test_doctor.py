"""`acme doctor` finds each fault, and none on a healthy node."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager

import pytest

import libacm
from tests.lab.operate.node import NOBODY, acme, locking_only, without
from tests.lab.test_restarts import HOLD
from tests.lab_driver import gid_of
from tests.route_files import route_file
from tests.waiting import wait_for

CHAIN = [
    *["pyverbs", "device", "port", "SM", "privileges", "locked memory", "daemon", "clients"],
    *["port file", "source", "partition", "group", "conflicts", "preload"],
    *["address", "route", "cached path"],
]


def doctor(lab, *arguments, wrapper=()):
    """The check that failed, its cause and its fix; or None, and each check's result."""
    result = acme(lab, "doctor", *arguments, "--json", wrapper=wrapper)
    report = json.loads(result.stdout)
    links = report["links"]
    names = [link["link"] for link in links if link["link"] != "audit"]
    assert names == CHAIN[: len(names)]
    assert (result.returncode, result.stderr) == (0 if report["ok"] else 1, "")
    if report["ok"]:
        return None, {link["link"]: f"{link['verdict']}: {link['detail']}" for link in links}
    assert report["broken"] == links[-1]["link"]
    return report["broken"], f"{links[-1]['detail']} => {links[-1]['mend']}"


def expect(lab, link, pattern, *arguments, wrapper=()):
    broken, text = doctor(lab, *arguments, wrapper=wrapper)
    assert broken == link and re.search(pattern, text), (broken, text)
    return text


def healthy(lab, *arguments, wrapper=()):
    broken, links = doctor(lab, *arguments, wrapper=wrapper)
    assert broken is None, links
    return links


def fix(lab, text):
    """Run the first command that the doctor advises."""
    lab.run("host1", "sh", "-c", re.search("=> .*?`(.*?)`", text)[1])


def hiding_pyverbs(folder):
    (folder / "pyverbs.py").write_text("raise ImportError('No module named pyverbs')\n")
    return "env", f"PYTHONPATH={folder}"


@contextmanager
def moved_away(path):
    away = path.rename(path.with_name("away"))
    try:
        yield
    finally:
        away.rename(path)


def test_a_healthy_node_is_healthy_whoever_asks(lab, tmp_path):
    lab.start_ours("host1")
    links = healthy(lab, "host2")
    assert list(links) == CHAIN
    assert links["SM"] == "ok: answers at LID 1"
    assert links["address"] == f"ok: 192.0.2.2 is at {gid_of('host2')} (peer)"
    assert links["cached path"] == "ok: agrees with the SA's"
    poor = *hiding_pyverbs(tmp_path), *locking_only(64), *without("net_raw", "ipc_lock")
    assert list(healthy(lab, "-f", "n", "Host2", wrapper=poor)) == CHAIN
    assert list(healthy(lab, gid_of("host3"), wrapper=NOBODY)) == CHAIN
    text = acme(lab, "doctor", "host1")
    assert (text.returncode, text.stdout.splitlines()[-1]) == (0, "All is well.")


def test_pyverbs(lab, tmp_path):
    expect(
        lab,
        "pyverbs",
        "=> install .*python3-pyverbs.*addr_prot none",
        wrapper=hiding_pyverbs(tmp_path),
    )
    lab.start_ours("host1", groups=0, wrapper=hiding_pyverbs(tmp_path))
    expect(lab, "pyverbs", "=> install .*python3-pyverbs", wrapper=hiding_pyverbs(tmp_path))
    expect(lab, "device", "cannot load pyverbs")


def test_device(lab):
    layer = lab.path("host1", "sys/infiniband/ibsim0/ports/1/link_layer")
    with moved_away(lab.path("host1", "sys/infiniband")):
        expect(lab, "device", "no RDMA device.*modprobe")
    with moved_away(layer):
        layer.write_text("Ethernet\n")
        expect(lab, "device", "no port of ibsim0 is InfiniBand")
    with moved_away(lab.path("host1", "run/softhca/port")):
        lab.start_ours("host1", groups=0)
        expect(lab, "device", "the daemon cannot use the adapter.*modprobe ib_uverbs")


def test_port_and_sm(make_lab):
    lab = make_lab("--hosts", "1", trace=False)
    lab.start_ours("host1", "timeout 60000\n")
    lab("sm", "stop")
    expect(lab, "SM", "the SA at LID 1 does not answer.*opensm", "--timeout", "2")
    lab.configure("host1", "timeout 100\n")
    assert acme(lab, "reload").returncode == 0
    expect(lab, "SM", "the SA at LID 1 does not answer.*opensm")
    lab("link", "host1", "down")
    lab.wait_for_log("host1", "not active")
    expect(lab, "port", "ibsim0 port 1 has no link.*cable")
    lab("link", "host1", "up")
    wait_for(lambda: lab.status()["host1"]["state"] == "INIT")
    expect(lab, "SM", "no subnet manager has activated it.*opensm")


def test_privileges(lab):
    expect(lab, "privileges", "this shell lacks CAP_NET_RAW", wrapper=without("net_raw"))
    lab.start_ours("host1", groups=0, wrapper=without("net_raw"))
    expect(lab, "privileges", "the daemon lacks CAP_NET_RAW")


def test_locked_memory_unless_cap_ipc_lock_lifts_the_limit(lab):
    lab.start_ours("host1", wrapper=(*locking_only(64), *without("ipc_lock")))
    expect(lab, "locked memory", "the daemon may lock only 64 KiB.*LimitMEMLOCK")
    # Root in a container may lack the capability, but has it in a user namespace of its own.
    lab.start_ours("host1", wrapper=(*locking_only(64), "unshare", "--map-root-user"))
    assert healthy(lab)["locked memory"] == "ok: CAP_IPC_LOCK lifts the limit of 64 KiB"
    lab.start_ours("host1", wrapper=(*locking_only(1024), *without("ipc_lock", "net_admin")))
    links = healthy(lab)
    assert links["locked memory"] == "ok: 1024 KiB is enough"
    assert links["privileges"].startswith("note: the daemon lacks CAP_NET_ADMIN")


def test_daemon(lab):
    expect(lab, "daemon", "no ibacm answers.*systemctl start ibacm", wrapper=NOBODY)
    pid = lab.start_ours("host1")
    with moved_away(lab.path("host1", "run/ibacm-unix.sock")):
        expect(lab, "clients", "cannot reach it.*acme restart")
    os.kill(pid, signal.SIGSTOP)
    try:
        expect(lab, "daemon", "does not answer.*kill -CONT", "--timeout", "0.3")
    finally:
        os.kill(pid, signal.SIGKILL)
    lab.start_c("host1")  # beside the control socket that ours has left behind
    expect(lab, "daemon", "needs the Python ibacm")


def test_a_user_at_their_share_of_connections(lab):
    lab.start_ours("host1", wrapper=("prlimit", "--nofile=1024"))
    command = *NOBODY, "/usr/bin/python3", "-c", HOLD, "AF_UNIX", "'/run/ibacm.sock'"
    with lab.popen("host1", *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.readline() == b"\n"
        for wrapper in (), NOBODY:
            pattern = r"\(65534\) holds 392 connections.*1,024 open files.*LimitNOFILE"
            expect(lab, "clients", pattern, wrapper=wrapper)


def test_addr_prot_none_needs_no_pyverbs_and_no_group(lab, tmp_path):
    poor = *hiding_pyverbs(tmp_path), *locking_only(64), *without("net_raw", "ipc_lock")
    lab.configure("host1", "addr_prot none\n")
    expect(lab, "daemon", "no ibacm answers", wrapper=poor)
    lab.path("host1", "etc/ibacm_hosts.data").write_text(f"host2 {gid_of('host2')}\n")
    options = "addr_prot none\naddr_preload acm_hosts\nroute_preload opensm_full_v1\n"
    lab.start_ours("host1", f"{options}route_data_file /absent\n", groups=0, wrapper=poor)
    checks = healthy(lab, "-f", "n", "host2")
    assert checks["group"].startswith("skipped") and checks["pyverbs"].startswith("skipped")
    assert re.match(r"note: hosts file: 1 row, \d+s old, trusted", checks["preload"])
    assert "route file: not in" in checks["preload"]
    expect(lab, "address", "is in neither its hosts file", "-f", "n", "host3")


def test_two_nodes_own_one_name(lab):
    line = "service ibsim0 1 default\n"
    lab.start_ours("host1", "announce yes\n", line)
    try:
        lab.start_ours("host3", "announce yes\n", line)
        lab.wait_for_log("host1", gid_of("host3"))
        expect(lab, "conflicts", f"service belongs to this node and to port {gid_of('host3')}")
    finally:
        lab("stop", "host3")


def test_port_file(lab):
    lab.start_ours("host1")
    lab.path("host1", "run/ibacm.port").write_text("6125\n")
    assert gid_of("host2") not in lab.run("host1", "getroute", "192.0.2.2", check=False).stdout
    fix(lab, expect(lab, "port file", "sends librdmacm to TCP port 6125"))
    lab.path("host1", "run/ibacm.sock").unlink()
    fix(lab, expect(lab, "port file", "/run/ibacm.sock does not lead to the daemon"))
    assert gid_of("host2") in lab.run("host1", "getroute", "192.0.2.2").stdout
    lab.start_ours("host1", "server_mode loop\n")
    assert healthy(lab)["port file"] == "ok: librdmacm finds the daemon at 127.0.0.1:6125"


def test_source(lab):
    lab.start_ours("host1")
    expect(lab, "source", "the IP route to 198.51.100.1 is missing", "198.51.100.1")
    expect(lab, "source", "leaves from 127.0.0.1", "127.0.0.2")
    expect(lab, "source", "but not elsewhere", "-s", "elsewhere")
    file = lab.path("host1", "etc/ibacm_addr.cfg")
    for lines, pattern in [
        ("host1 ibsim0 1 default\nother ibsim0 1 0x8005\n", "other is in partition 0x8005"),
        ("host1 mlx5_0 1 default\n", "host1 is on mlx5_0 port 1, but this node has only ibsim0"),
    ]:
        file.write_text(lines)
        assert acme(lab, "reload").returncode == 0
        expect(lab, "source", pattern)


def test_no_address_at_all(make_lab):
    lab = make_lab("--hosts", "1", trace=False)
    lab.run("host1", "ip", "address", "flush", "ib0")
    lab.path("host1", "etc/ibacm_addr.cfg").write_text("")
    lab.start_ours("host1", groups=0)
    expect(lab, "source", "no address on an active port.*acme -A")


def test_a_second_port_that_is_not_in_use_is_no_fault(lab):
    second = lab.path("host1", "sys/infiniband/ibsim0/ports/2")
    second.mkdir()
    try:
        lab.start_ours("host1", addresses="host1-2 ibsim0 2 default\n")
        assert re.match("note: .*host1-2 is on ibsim0 port 2", healthy(lab)["source"])
    finally:
        second.rmdir()


def test_group(lab):
    lab.start_ours("host1", "min_mtu 4096\n", groups=0)
    expect(lab, "group", r"did not let us join.*min_mtu \(now 4096\)")


def test_address_route_and_cached_path(lab):
    routes = lab.path("host1", "etc/ibacm_route.data")
    routes.write_text(route_file(lid=77))
    lab.path("host1", "etc/ibacm_hosts.data").write_text(
        "denied fe80::200:0:0:9801\ngone fe80::200:0:0:9901\n"
    )
    lab.start_ours("host1", "route_preload opensm_full_v1\naddr_preload acm_hosts\nretries 0\n")
    expect(lab, "address", "nobody answers for absent.*`acme doctor` on that node", "absent")
    expect(lab, "route", "the port of denied is not on the fabric", "denied")
    # The route file has a path to a port that the SA denies, which doctor's query drops.
    routes.write_text(route_file(lid=12).replace("0x0200000000000201", "0x0200000000009901"))
    assert acme(lab, "reload").returncode == 0
    with libacm.connect(lab.socket("host1")) as acm:
        assert acm.resolve("gone").dlid == 12
        expect(lab, "cached path", "is not on the fabric", "fe80::200:0:0:9901")
        with pytest.raises(libacm.NoPath):
            acm.resolve(libacm.Gid("fe80::200:0:0:9901"))
    routes.write_text(route_file(lid=77))
    assert acme(lab, "reload").returncode == 0
    expect(lab, "route", "the port of 99 is not on the fabric", "99")
    expect(lab, "cached path", "LID 77 where the SA says 12.*route_data_file", gid_of("host2"))
    routes.write_text(route_file(lid=12, sl=3))
    assert acme(lab, "reload").returncode == 0
    expect(lab, "cached path", "SL 3 where the SA says 0", gid_of("host2"))
    routes.write_text(route_file(lid=12))
    assert acme(lab, "reload").returncode == 0
    assert healthy(lab, gid_of("host2"))["route"].endswith("(preloaded)")
