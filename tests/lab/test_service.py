"""Our daemon in the place of the C one: the same files, lock, sockets and signals."""

import os
import re
import resource
import signal
import socket
import stat
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import libacm
from tests.lab_driver import (
    C_ACME,
    C_IBACM,
    OUR_ACME,
    OUR_IBACM,
    PROJECT,
    Lab,
    gid_of,
    is_running,
    show_logs,
)
from tests.waiting import wait_for

SOCKETS = {"ibacm-unix.sock", "ibacm.sock"}
PORT_FILES = {"ibacm-tcp.port", "ibacm.port"}
SA_CLASS, SA_DELETE = 0x03, 0x15


@pytest.fixture(scope="module")
def subnet():
    with Lab("--hosts", "3") as lab:
        lab.start_c("host2")
        yield lab


@pytest.fixture
def lab(subnet):
    """host1 is fresh and has no daemon. host2 runs the C one."""
    subnet("stop", "host1")
    subnet.configure("host1")
    for pattern in "run/ibacm*", "log/*.log*":
        for file in subnet.path("host1", "").glob(pattern):
            file.unlink()
    yield subnet
    show_logs(subnet)


def published(lab):
    """What clients look for under host1's /run."""
    return set(os.listdir(lab.path("host1", "run"))) & (SOCKETS | PORT_FILES)


def locked_pid(lab):
    return int(lab.path("host1", "run/ibacm.pid").read_text().split()[0])


def resolves(lab, host="host1", peer="host2", *flags):
    result = lab.run(host, C_ACME, "-f", "n", "-s", host, "-d", peer, *flags, check=False)
    return result.returncode == 0 and f"dgid: {gid_of(peer)}\n" in result.stdout


def librdmacm_resolves(lab):
    return gid_of("host2") in lab.run("host1", "getroute", "192.0.2.2", check=False).stdout


def complaints(lab):
    """Stop the daemon. Its warnings and errors, but that the lab has no RDMA netlink."""
    lines = re.findall(r"(?m)^\S+ (?:warning|error): (.*)", lab.final_log("host1"))
    return [line for line in lines if "netlink" not in line]


def sent_by_host1(lab, since):
    packets = (entry for entry in lab.trace()[since:] if entry.get("host") == "host1")
    return [bytes.fromhex(entry["payload"]) for entry in packets if entry.get("src_qp")]


def stop(pid, number=signal.SIGTERM):
    os.kill(pid, number)
    wait_for(lambda: not is_running(pid))


@contextmanager
def foreground(lab, *command):
    with lab.popen("host1", *command) as daemon:
        try:
            yield daemon
        finally:
            daemon.kill()


def test_a_host_switches_from_c_to_ours_and_back_while_peers_resolve_it(lab):
    lab.start_c("host3")
    pid = lab.start_c("host1")
    assert resolves(lab, "host2", "host1")
    outcomes, done = [], threading.Event()

    def keep_resolving():
        with libacm.connect(lab.socket("host2")) as peer:
            while not done.wait(0.02):
                try:
                    outcomes.append(peer.resolve("host1", source="host2").dlid)
                except libacm.AcmError as error:
                    outcomes.append(error)

    watcher = threading.Thread(target=keep_resolving)
    watcher.start()
    try:
        for program in OUR_IBACM, C_IBACM:
            stop(pid)
            lab.path("host1", "log/ibacm.log").unlink()
            lab.run("host1", program)
            wait_for(lambda: lab.joins("host1") and resolves(lab))
            pid = locked_pid(lab)
            assert program in Path(f"/proc/{pid}/cmdline").read_text()
            assert librdmacm_resolves(lab)
            lab.start_c("host3")  # a peer that has nothing cached
            assert resolves(lab, "host3", "host1", "-v")
    finally:
        done.set()
        watcher.join()
    assert set(outcomes) == {11}


@pytest.mark.parametrize(
    ("options", "files", "open_on"),
    [
        ("server_mode unix", SOCKETS, []),
        ("server_mode loop", SOCKETS | PORT_FILES, ["127.0.0.1", "::1"]),
        (
            "server_mode open",
            SOCKETS | PORT_FILES,
            ["127.0.0.1", "::1", "192.0.2.1", "2001:db8::1"],
        ),
        (
            "server_mode loop\nacme_plus_kernel_only yes",
            {"ibacm-unix.sock", "ibacm-tcp.port"},
            ["127.0.0.1", "::1"],
        ),
    ],
    ids=["unix", "loop", "open", "kernel only"],
)
def test_each_server_mode_over_what_a_killed_daemon_left(lab, options, files, open_on):
    stop(lab.start_c("host1", "server_mode loop\n", groups=0), signal.SIGKILL)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(lab.socket("host1"))
    lab.path("host1", "run/ibacm.sock").symlink_to("nowhere")
    lab.path("host1", "run/ibacm.pid").write_text("123456789012\n")

    lab.configure("host1", f"{options}\nserver_port 7125\n")
    lab.run("host1", "sh", "-c", f"umask 077; exec {OUR_IBACM}")
    run = lab.path("host1", "run")
    assert published(lab) == files
    assert (run / "ibacm.pid").read_text() == f"{locked_pid(lab)}\n"
    assert stat.S_IMODE((run / "ibacm.pid").stat().st_mode) == 0o640
    assert (run / "ibacm-unix.sock").stat().st_mode & 0o006 == 0o006
    for link in files & {"ibacm.sock", "ibacm.port"}:
        assert os.readlink(run / link) in files
    if open_on:
        assert (run / "ibacm-tcp.port").read_text() == "7125\n"
        assert stat.S_IMODE((run / "ibacm-tcp.port").stat().st_mode) == 0o644
        assert resolves(lab, "host1", "host2", "-S", "127.0.0.1")

    hosts = "127.0.0.1:7125,[::1]:7125,192.0.2.1:7125,[2001:db8::1]:7125"
    rows = lab.run("host1", OUR_ACME, "-P", hosts, check=False).stdout
    assert re.findall(r"(?m)^\[?([\w.:]+?)\]?:7125,\d", rows) == open_on
    assert resolves(lab)
    assert librdmacm_resolves(lab) == ("ibacm.sock" in files)

    stop(locked_pid(lab))
    assert published(lab) == set()


def test_socket_activation_with_the_units_capabilities(lab):
    unit = (PROJECT / "etc/systemd/ibacm.service").read_text()
    capabilities = "".join(f",+{name.lower()}" for name in re.findall(r"CAP_(\w+)", unit))
    lab.configure("host1", "server_mode open\nacme_plus_kernel_only yes\n")
    run = lab.path("host1", "run")
    (run / "ibacm.sock").symlink_to("ibacm-unix.sock")  # as Symlinks= makes it
    (run / "ibacm.port").write_text("6125\n")
    command = [
        *("systemd-socket-activate", "-l", "/run/ibacm-unix.sock", "-l", "127.0.0.1:7200"),
        *("-E", "LD_PRELOAD", "-E", "NOTIFY_SOCKET=/run/ibacm-notify"),
        *("setpriv", f"--bounding-set=-all{capabilities}", "--no-new-privs"),
        *(OUR_IBACM, "--systemd"),
    ]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(run / "ibacm-notify"))
        manager.settimeout(60)
        with foreground(lab, *command) as daemon:
            wait_for((run / "ibacm-unix.sock").exists)
            theirs = (run / "ibacm-unix.sock").stat()
            assert resolves(lab)  # the request that starts the daemon is served too
            while manager.recv(100) != b"READY=1":
                pass
            assert locked_pid(lab) == daemon.pid
            assert librdmacm_resolves(lab)
            assert (
                "\n127.0.0.1:7200,0," in lab.run("host1", OUR_ACME, "-P", "127.0.0.1:7200").stdout
            )
            assert lab.run("host1", OUR_ACME, "-P", "127.0.0.1:6125", check=False).returncode == 1
            daemon.terminate()
            assert daemon.wait(30) == 0
    assert published(lab) == SOCKETS
    assert os.path.samestat(theirs, (run / "ibacm-unix.sock").stat())
    assert [line.partition(" is ignored under systemd")[0] for line in complaints(lab)] == [
        "server_mode open",
        "acme_plus_kernel_only",
    ]


@pytest.mark.parametrize(
    ("winner", "loser"),
    [("c", [OUR_IBACM]), ("ours", [OUR_IBACM, "-P"]), ("ours", [C_IBACM, "-P"])],
)
def test_the_loser_of_the_lock_disturbs_nothing(lab, winner, loser):
    def files():
        found = lab.path("host1", "run").glob("ibacm*")
        return {file.name: (file.lstat().st_ino, file.lstat().st_ctime_ns) for file in found}

    pid = getattr(lab, f"start_{winner}")("host1", "server_mode loop\n")
    before, log = files(), lab.log("host1")
    lab.configure("host1", "server_mode unix\n")
    result = lab.run("host1", *loser, check=False)
    assert result.returncode != 0
    if OUR_IBACM in loser:
        assert result.stdout == (
            f"ibacm: another ibacm (PID {pid}) is running and holds /run/ibacm.pid; stop it first\n"
        )
    assert files() == before
    assert lab.log("host1").startswith(log) and "starting, PID" not in lab.log("host1")[len(log) :]
    assert librdmacm_resolves(lab)


def test_it_detaches_only_once_it_serves(lab):
    lab.path("host1", "run/ibacm-mine.cfg").write_text("lock_file /run/ibacm-mine.pid\n")
    script = f"ulimit -Sn 256; cd /run; exec {OUR_IBACM} -D -O ibacm-mine.cfg <&-"
    assert lab.run("host1", "sh", "-c", script).stdout == ""
    assert libacm.connect(lab.socket("host1")).resolve("host1", nodelay=True).dlid == 11
    pid = int(lab.path("host1", "run/ibacm-mine.pid").read_text())
    assert os.getsid(pid) == pid
    links = [os.readlink(f"/proc/{pid}/{name}") for name in ("cwd", "fd/0", "fd/1", "fd/2")]
    assert links == ["/", *[os.devnull] * 3]
    soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    assert soft == hard > 256


def test_the_parent_says_why_the_daemon_could_not_serve(lab):
    lab.start("host1", "systemd-socket-activate", "-l", "127.0.0.1:6125", "true")
    wait_for(lambda: ":6125" in lab.run("host1", "ss", "-ltn").stdout)
    lab.configure("host1", "server_mode loop\n")
    result = lab.run("host1", OUR_IBACM, check=False)
    reason = "cannot listen on TCP port 6125 of 127.0.0.1: Address already in use"
    assert (result.returncode, result.stdout) == (1, f"ibacm: {reason}\n")
    assert complaints(lab) == [reason]
    assert published(lab) == set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly_and_it_never_leaves_its_group(lab, number):
    lab.configure("host1", "server_mode loop\n")
    since = len(lab.trace())
    with foreground(lab, OUR_IBACM, "-P") as daemon:
        wait_for(lambda: lab.joins("host1"))
        with lab.popen("host1", C_ACME, "-f", "n", "-s", "host1", "-d", "absent"):
            wait_for(lambda: any(b"absent" in mad for mad in sent_by_host1(lab, since)))
            daemon.send_signal(number)
            assert daemon.wait(30) == 0
    assert published(lab) == set()
    methods = {mad[3] for mad in sent_by_host1(lab, since) if mad[1] == SA_CLASS}
    assert methods and SA_DELETE not in methods


def test_a_signal_just_after_the_lock_still_cleans_up(lab):
    with foreground(lab, OUR_IBACM, "-P") as daemon:
        while not lab.path("host1", "run/ibacm.pid").exists():
            assert daemon.poll() is None
        daemon.terminate()
        assert daemon.wait(30) == 0
    assert published(lab) == set()


def test_sighup_reopens_the_log_and_mistakes_are_warnings(lab):
    pid = lab.start_ours("host1", "timeout 2s\n")
    warning = lab.wait_for_log("host1", "ibacm_opts.cfg")
    assert re.search(
        r"warning: /etc/rdma/ibacm_opts.cfg:3: timeout .*; using timeout 2000$", warning
    )
    log = lab.path("host1", "log/ibacm.log")
    log.rename(log.with_suffix(".log.1"))
    os.kill(pid, signal.SIGHUP)
    wait_for(log.exists)
    assert resolves(lab)
    stop(pid)
    assert "stopping on SIGTERM" in log.read_text()


def test_the_daemon_does_not_load_openssl(lab):
    pid = lab.start_ours("host1")
    assert resolves(lab)
    libraries = set(re.findall(r"/(lib\w+)\.so", Path(f"/proc/{pid}/maps").read_text()))
    assert "libibverbs" in libraries
    assert not libraries & {"libssl", "libcrypto"}


def test_a_fault_in_the_daemon_is_reported_and_cleaned_up_after(lab):
    script = "from ibacm import cli, daemon; daemon.Daemon.run = lambda *_, **__: 1 / 0; cli.main()"
    result = lab.run("host1", sys.executable, "-c", script)
    assert result.stdout.startswith("ibacm: stopped by ZeroDivisionError(")
    assert "Traceback" in lab.log("host1")
    assert published(lab) == set()


def test_a_full_disk_stops_nothing(lab):
    lab.configure("host1", "log_file /dev/full\nlog_level 2\n")
    lab.run("host1", OUR_IBACM)
    assert resolves(lab)


def test_each_daemon_loads_what_the_others_acme_writes(lab):
    outputs, lines = {}, {}
    for acme, daemon in (C_ACME, OUR_IBACM), (OUR_ACME, C_IBACM):
        lab("stop", "host1")
        outputs[acme] = lab.run("host1", acme, "-A", "-O", "-D", "/etc/rdma", "-V").stdout
        text = "".join(file.read_text() for file in sorted(lab.path("host1", "etc").iterdir()))
        lines[acme] = re.findall(r"(?m)^[^#\n].*", text)
        lab.run("host1", daemon)
        wait_for(lambda: resolves(lab))
        assert "host1-1" in lab.run("host1", C_ACME, "-e").stdout
        if daemon == OUR_IBACM:
            assert complaints(lab) == []
    assert outputs[OUR_ACME] == outputs[C_ACME]
    lines[C_ACME].remove("sa_depth 1")
    assert lines[OUR_ACME] == lines[C_ACME]


def test_with_no_files_it_uses_the_defaults(lab):
    for file in lab.path("host1", "etc").iterdir():
        file.unlink()
    lab.run("host1", OUR_IBACM)
    assert resolves(lab)
    assert "host1-1" in lab.run("host1", C_ACME, "-e").stdout
    assert complaints(lab) == []


PRELOADS = """\
route_preload opensm_full_v1
route_data_file /run/ibacm-routes
addr_preload acm_hosts
addr_data_file /run/ibacm-hosts
"""


def write_preloads(lab, length=None):
    routes = (PROJECT / "fixtures/config/dump_pr.data").read_bytes()
    lab.path("host1", "run/ibacm-routes").write_bytes(routes[:length])
    hosts = f"far {gid_of('host3').upper()}\r\n192.0.2.33 {gid_of('host3')}\r\n"
    lab.path("host1", "run/ibacm-hosts").write_bytes(hosts.encode("utf-16" if length else "ascii"))


def test_preloaded_answers_equal_cs_and_send_no_mad(lab):
    write_preloads(lab)
    requests = ("n", "host1", "far"), ("i", "192.0.2.1", "192.0.2.33")
    requests += ("l", "11", "13"), ("g", gid_of("host1"), gid_of("host3"))
    answers = []
    for start in lab.start_c, lab.start_ours:
        start("host1", PRELOADS)
        since = len(lab.trace())
        commands = ([C_ACME, "-f", kind, "-s", ours, "-d", peer] for kind, ours, peer in requests)
        answers.append([lab.run("host1", *command).stdout for command in commands])
    assert sent_by_host1(lab, since) == []
    assert all("dlid: 13\n" in answer for answer in answers[1])
    assert answers[1] == answers[0]
    assert complaints(lab) == []


def test_a_half_written_route_file_sends_lookups_to_the_sa(lab):
    write_preloads(lab, length=500)
    lab.start_ours("host1", PRELOADS)
    since = len(lab.trace())
    assert libacm.connect(lab.socket("host1")).resolve("far").dlid == 13
    assert {mad[1] for mad in sent_by_host1(lab, since)} == {SA_CLASS}
    assert any("half-written" in line for line in complaints(lab))
