"""Jobs outlive the daemon, and no user or slip takes it from the others."""

import functools
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import libacm
from ibacm.topology.restart import LONGEST_GAP
from tests.job import Job
from tests.lab.manager import Manager
from tests.lab.operate.node import NOBODY, acme, acme_json
from tests.lab_driver import OUR_ACME, OUR_IBACM, Lab, gid_of, is_running, lid_of, show_logs
from tests.messages import connect, exchange, lookup, path, resolve
from tests.waiting import wait_for

HOST2, HOST3 = "192.0.2.2", "192.0.2.3"
# A lookup waits for as long as the test needs it to. Its tries are short, since a C peer that has
# only overheard us sends its first answer to the queue pair that we had before the restart.
PATIENT = "timeout 200\nretries 100\n"


@pytest.fixture(scope="module")
def subnet():
    with Lab("--hosts", "3") as lab:
        for peer in "host2", "host3":
            lab.start_c(peer)
        yield lab


@pytest.fixture
def lab(subnet):
    """host1 has no daemon yet."""
    subnet("stop", "host1")
    subnet("loss", 0)
    subnet.configure("host1")
    for pattern in "run/ibacm*", "log/*.log*":
        for file in subnet.path("host1", "").glob(pattern):
            file.unlink()
    yield subnet
    show_logs(subnet)


@pytest.fixture
def each_loop(subnet, hit_loop, monkeypatch):
    monkeypatch.setitem(subnet.environment, "IBACM_HIT_LOOP", hit_loop)


def job_on_host1(lab):
    return Job(functools.partial(lab.popen, "host1"))


def counters(lab):
    with libacm.connect(lab.socket("host1"), 60) as client:
        return client.perf()


def leave_waiting(lab, job, ip):
    """Have the daemon read a request that it cannot answer until the loss ends."""
    lab("loss", 1)
    before = counters(lab).resolve
    job.send(ip)
    wait_for(lambda: counters(lab).resolve > before)


def test_acme_restart_keeps_jobs_and_applies_every_option(lab, each_loop):
    options = f"{PATIENT}metrics_listen 127.0.0.1:9125\n"
    pid = lab.start_ours("host1", f"{options}server_mode loop\n")
    before = acme_json(lab, "status")
    with job_on_host1(lab) as job, connect(lab.socket("host1")) as split:
        assert job.ask(HOST2) == lid_of("host2")
        assert "ESTAB" in lab.run("host1", "ss", "-tn", "dport = :6125").stdout
        split.sendall(lookup("host2", tid=7)[:100])
        leave_waiting(lab, job, HOST3)
        lab("loss", 0)

        changes = "server_mode open\nserver_port 7125\nlock_file /run/ibacm-new.pid\nretrys 3\n"
        lab.configure("host1", options + changes)
        result = acme(lab, "restart")
        assert result.returncode == 0, result
        assert "unknown option" in result.stdout and f"PID {pid}" in result.stdout

        assert job.receive() == lid_of("host3")
        assert job.ask(HOST2) == lid_of("host2")
        (reply,) = exchange(split, lookup("host2", tid=7)[100:])
        assert (reply.tid, reply.path.dlid) == (7, lid_of("host2"))

        after = acme_json(lab, "status")
        assert (after["pid"], before["restarts"], after["restarts"]) == (pid, 0, 1)
        assert after["counters"]["resolve"] >= 4  # two of them before the restart
        assert after["start_time"] > before["start_time"]
        assert after["listeners"] == ["/run/ibacm-unix.sock", "0.0.0.0:7125", "[::]:7125"]
        assert after["metrics_listeners"] == ["127.0.0.1:9125"]
        files = "ibacm.port", "ibacm.pid", "ibacm-new.pid"
        texts = [lab.path("host1", f"run/{name}").read_text() for name in files]
        assert texts == ["7125\n", "", f"{pid}\n"]

        descriptors = len(os.listdir(f"/proc/{pid}/fd"))
        assert acme_json(lab, "restart")["restarts"] == 2
        assert job.ask(HOST3) == lid_of("host3")
        wait_for(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= descriptors)

        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not is_running(pid))
        assert not list(lab.path("host1", "run").glob("ibacm*.[sp]o[cr][kt]"))


def test_acme_restart_runs_the_installed_program_only_if_it_starts(lab):
    program, good = lab.path("host1", "run/ibacm-bin"), Path(OUR_IBACM).read_text()

    def install(text):
        program.unlink(missing_ok=True)
        program.write_text(text)
        program.chmod(0o755)

    def check_refused(reason):
        result = acme(lab, "restart")
        assert (result.returncode, reason in result.stderr) == (1, True), result
        assert job.ask(HOST2) == lid_of("host2")

    install(good)
    lab.run("host1", "sh", "-c", "cd /run && exec ./ibacm-bin")
    lab.wait_for_joins(host1=1)
    lab.start("host1", "systemd-socket-activate", "-l", "127.0.0.1:7300", "true")
    with job_on_host1(lab) as job:
        assert job.ask(HOST2) == lid_of("host2")
        for text, reason in [
            (good.replace("ibacm.cli", "ibacm.absent"), "No module named 'ibacm.absent'"),
            (good.replace("import sys", "import sys; sys.modules['pyverbs'] = None"), "pyverbs"),
            ('#!/bin/sh\nexec /usr/sbin/ibacm "$@"\n', "cannot take over clients"),
            ("#!/bin/sh\n", "not an ibacm"),
            ("", "Exec format error"),
        ]:
            install(text)
            check_refused(reason)
        # This one passes, and then is gone.
        install(f'#!/bin/sh\nrm "$0"\nexec {OUR_IBACM} "$@"\n')
        check_refused("could not be run")

        new = "import ibacm; ibacm.__version__ = '9.9'\nfrom ibacm.cli"
        install(good.replace("from ibacm.cli", new))
        for options, reason in [
            ("addr_preload acm_hosts\naddr_data_file /run/absent\n", "/run/absent"),
            ("lock_file /run/absent/pid\n", "does not exist"),
            ("server_mode loop\nserver_port 7300\n", "TCP port 7300"),
        ]:
            lab.configure("host1", options)
            check_refused(reason)
        assert acme(lab, "restart", wrapper=NOBODY).returncode == 4

        lab.path("host1", "etc/hosts").write_text(f"192.0.2.77 {gid_of('host3')}\n")
        options = "addr_preload acm_hosts\naddr_data_file /etc/rdma/hosts\n"
        lab.configure("host1", f"{options}metrics_listen 127.0.0.1:7300\n")
        lab.path("host1", "etc/ibacm_addr.cfg").unlink()
        result = acme_json(lab, "restart")
        assert (result["version"], result["restarts"]) == ("9.9", 1)
        assert result["problems"] == [
            "/etc/rdma/ibacm_addr.cfg is gone, so the defaults apply",
            "metrics_listen: cannot listen on TCP port 7300 of 127.0.0.1: Address already in use",
        ]
        assert job.ask("192.0.2.77") == lid_of("host3")


def test_the_descriptor_store_keeps_a_waiting_job(lab, each_loop):
    lab.configure("host1", PATIENT)
    with Manager(lab, "host1") as manager, job_on_host1(lab) as job:
        manager.start()
        assert job.ask(HOST2) == lid_of("host2")
        assert acme(lab, "restart").returncode == 0
        for ending in signal.SIGTERM, signal.SIGKILL:
            assert acme(lab, "cache", "flush").returncode == 0
            wait_for(lambda: manager.named("_client"))
            leave_waiting(lab, job, HOST3)
            manager.end(ending)
            lab("loss", 0)
            manager.start()
            assert job.receive() == lid_of("host3")
            assert job.ask(HOST2) == lid_of("host2")
        assert acme_json(lab, "status")["restarts"] == 3


def test_a_restored_cache_costs_no_path_query_unless_the_sm_has_restarted(lab, each_loop):
    lab.configure("host1", "announce no\n")
    with Manager(lab, "host1") as manager, job_on_host1(lab) as job:

        def restart(meanwhile):
            before = counters(lab)
            manager.end(signal.SIGTERM)
            lab.path("host1", "log/ibacm.log").unlink()
            meanwhile()
            manager.start()
            assert counters(lab) == before
            return before

        manager.start()
        assert job.ask(HOST2) == lid_of("host2")
        began = time.monotonic()
        before = restart(lambda: None)
        verdict = lab.wait_for_log("host1", "the restored cache is")
        assert job.ask(HOST2) == lid_of("host2")
        if time.monotonic() - began < LONGEST_GAP:  # on a busy machine it is rightly suspect
            assert verdict.endswith("valid")
            after = counters(lab)
            assert (after.addr_query, after.route_query) == (before.addr_query, before.route_query)

        restart(lambda: lab("lid", "host2", 99))
        assert "suspect" in lab.wait_for_log("host1", "the restored cache is")
        lab.start_c("host2")
        wait_for(lambda: job.ask(HOST2) == 99)

        manager.end(signal.SIGTERM)
        (snapshot,) = manager.named("_snapshot")
        assert os.fstat(snapshot).st_mode & 0o777 == 0o600
        os.ftruncate(snapshot, 100)
        lab("lid", "host2", lid_of("host2"))
        lab.start_c("host2")
        manager.start()
        assert (counters(lab).resolve, job.ask(HOST2)) == (0, lid_of("host2"))
        assert "cut or damaged" in lab.wait_for_log("host1", "cold cache")
        assert not manager.named("_snapshot")


def test_a_flood_of_failed_lookups_does_not_hide_failed_reloads(lab):
    lab.start_ours("host1")
    lab.path("host1", "etc/ibacm_opts.cfg").unlink()
    with connect(lab.socket("host1")) as flooder:
        for turn in range(6):
            absent = range(1000 + 150 * turn, 1150 + 150 * turn)
            replies = exchange(flooder, *(resolve(path(dlid=lid)) for lid in absent))
            assert all(reply.status for reply in replies)
            if turn < 5:
                assert acme(lab, "reload").returncode == 1
    errors = [error["message"] for error in acme_json(lab, "status")["last_errors"]]
    assert any(error.startswith("not reloaded") for error in errors)
    assert lab.final_log("host1").count("not reloaded") == 5


def test_a_stop_signal_during_the_exec_is_a_clean_stop(lab):
    program = lab.path("host1", "run/ibacm-bin")
    signal_self = "import os; 'IBACM_DESCRIPTORS' in os.environ and os.kill(os.getpid(), 15)\n"
    program.write_text(
        Path(OUR_IBACM).read_text().replace("import sys", f"{signal_self}import sys")
    )
    program.chmod(0o755)
    with lab.popen("host1", "/run/ibacm-bin", "-P") as daemon:
        lab.wait_for_log("host1", "serving on")
        assert "did not come back" in acme(lab, "restart").stderr
        assert daemon.wait(60) == 0
    assert not lab.path("host1", "run/ibacm-unix.sock").exists()


HOLD = """
import resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
held = [socket.socket(getattr(socket, sys.argv[1])) for _ in range(1100)]
for sock in held:
    sock.connect(eval(sys.argv[2]))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("mode", "family", "address"),
    [("unix", "AF_UNIX", "'/run/ibacm.sock'"), ("loop", "AF_INET", "'127.0.0.1', 6125")],
)
def test_a_user_with_1100_connections_leaves_root_served(lab, mode, family, address):
    lab.start_ours("host1", f"server_mode {mode}\n", wrapper=("prlimit", "--nofile=1024"))
    command = *NOBODY, "/usr/bin/python3", "-c", HOLD, family, address
    with lab.popen("host1", *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.readline() == b"\n"
        with job_on_host1(lab) as job:
            assert job.ask(HOST2) == lid_of("host2")
        assert acme_json(lab, "status")["client_limits"] == {
            "open_files": 1024,
            "clients": 896,
            "turned_away": 708,
            "users_at_limit": [{"uid": 65534, "connections": 392}],
        }
        assert acme(lab, "restart").returncode == 0
        (held,) = acme_json(lab, "status")["client_limits"]["users_at_limit"]
        assert held == {"uid": 65534, "connections": 392}


@pytest.mark.parametrize("control_socket", ["passed on", "closed, as by 0.2.0"])
def test_acme_restart_succeeds_while_clients_hold_every_descriptor(lab, each_loop, control_socket):
    program = lab.path("host1", "run/ibacm-bin")
    hide = "import os; os.environ['N'] = os.getenv('N', '').replace('_control', '_later')\n"
    hide = hide.replace("'N'", "'IBACM_DESCRIPTORS'") * (control_socket != "passed on")
    program.write_text(Path(OUR_IBACM).read_text().replace("import sys", f"{hide}import sys"))
    program.chmod(0o755)
    lab.run("host1", "prlimit", "--nofile=64", "/run/ibacm-bin")
    lab.wait_for_joins(host1=1)
    command = "/usr/bin/python3", "-c", HOLD, "AF_UNIX", "'/run/ibacm.sock'"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with job_on_host1(lab) as job:
        assert job.ask(HOST2) == lid_of("host2")
        with lab.popen("host1", *command, **pipes):
            lab.wait_for_log("host1", "out of descriptors")
            assert acme_json(lab, "restart")["restarts"] == 1
            assert job.ask(HOST2) == lid_of("host2")


FULL_RUN = """
    mount -t tmpfs -o nr_inodes=20 full /run
    "$1"
    trap 'kill $(cat /run/ibacm.pid)' EXIT
    n=0; while touch /run/filler$n 2>/dev/null; do n=$((n + 1)); done
    ls -i /run/ibacm* | xargs
    echo 'server_mode loop' >/etc/rdma/ibacm_opts.cfg
    "$2" restart >/dev/null
    ls -i /run/ibacm* | xargs
    "$2" status --json
"""


def test_a_restart_keeps_its_files_and_serves_when_run_has_no_inode_left(lab):
    lab.configure("host1", "server_mode loop\nacme_plus_kernel_only yes\n")
    script = "unshare", "--mount", "sh", "-ec", FULL_RUN, "sh", OUR_IBACM, OUR_ACME
    before, after, status = lab.run("host1", *script).stdout.split("\n", 2)
    assert before == after and "ibacm-control.sock" in after and "ibacm-tcp.port" in after
    assert json.loads(status)["restarts"] == 1
    assert "No space left on device; serving without it" in lab.wait_for_log("host1", "ibacm.sock")


@pytest.mark.parametrize("first", ["ours", "c"])
def test_a_second_daemon_refuses_although_the_pid_file_is_gone(lab, first):
    pid = getattr(lab, f"start_{first}")("host1")
    lab.path("host1", "run/ibacm.pid").unlink()
    result = lab.run("host1", OUR_IBACM, check=False)
    assert result.returncode == 1
    assert result.stdout == f"ibacm: another ibacm (PID {pid}) is serving; stop it first\n"
    with job_on_host1(lab) as job:
        assert job.ask(HOST2) == lid_of("host2")
    if first == "ours":
        lab.run("host1", OUR_ACME, "restart")
        assert lab.path("host1", "run/ibacm.pid").read_text() == f"{pid}\n"


def test_pidof_finds_the_daemon(lab):
    lab.run("host1", OUR_IBACM)
    pid = lab.path("host1", "run/ibacm.pid").read_text().strip()
    for arguments in ["ibacm"], ["-x", OUR_IBACM]:  # the second is LSB's pidofproc
        assert pid in lab.run("host1", "pidof", *arguments).stdout.split()
