"""A librdmacm job and the kernel outlive the daemon, under a real systemd with our units."""

import concurrent.futures
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import libacm
from ibacm.kernel import ls_messages, netlink
from ibacm.serve.shares import credentials
from tests.guest.inside.scenarios import connect_every_job
from tests.guest.inside.system import PATIENCE, listeners
from tests.guest.inside.test_systemd import PACKAGED, SITE, systemctl  # noqa: F401
from tests.guest_fabric import OUR_ACME, OUR_IBACM, Daemon, kernel_path, node1, node2
from tests.job import Job
from tests.messages import PERF_QUERY, connect, exchange, message
from tests.waiting import wait_for

UNITS = "ibacm.service", "ibacm.socket"
PROJECT = Path(__file__).parents[3]


@pytest.fixture
def root(tmp_path):
    (tmp_path / PACKAGED).mkdir(parents=True)
    for name in UNITS:
        text = (PROJECT / "etc/systemd" / name).read_text()
        text = text.replace("/usr/local/bin/ibacm", f"{OUR_IBACM} -O {tmp_path}/opts")
        (tmp_path / PACKAGED / name).write_text(text.replace("/usr/local/bin/acme", OUR_ACME))
    for name in "default", "sysinit", "basic":
        (tmp_path / PACKAGED / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (tmp_path / SITE / "ibacm.service.d").mkdir(parents=True)
    (tmp_path / SITE / "ibacm.service.d/override.conf").write_text(f"""\
[Service]
StandardOutput=append:{tmp_path}/journal
TimeoutSec={2 * PATIENCE}
ProtectHome=read-only
LimitCORE=0
WatchdogSec=8
""")
    (tmp_path / "opts").write_text(f"log_file {tmp_path}/log\nmetrics_listen 127.0.0.1:9125\n")
    return tmp_path


def daemons_pid():
    """As this namespace numbers it."""
    with connect("/run/ibacm-unix.sock", PATIENCE) as sock:
        exchange(sock, message(PERF_QUERY))
    with connect("/run/ibacm-control.sock") as sock:
        return credentials(sock)[0]


def resolves():
    with libacm.connect("/run/ibacm.sock", PATIENCE) as client:
        return client.perf().resolve


@pytest.mark.timeout(10 * PATIENCE)  # it starts the daemon six times
def test_a_job_outlives_restarts_and_crashes_until_the_node_goes_back_to_c(
    root,
    systemctl,  # noqa: F811
):
    def stored():
        return int(systemctl("show", "-P", "NFileDescriptorStore", "ibacm.service").stdout)

    peer, lid = node2.ip(), node2.port().lid
    assert node1.pings(peer)  # so that IPoIB asks for no path among those counted below
    assert systemctl("start", "ibacm.service").returncode == 0
    assert listeners(netlink.RDMA, ls_messages.GROUP) == 1

    with Job() as job, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (job.ask(peer), resolves()) == (lid, 1)
        wait_for(lambda: stored() == 3, PATIENCE)  # the journal, metrics and the job

        with connect("/run/ibacm.sock", PATIENCE) as young:
            young.sendall(message(PERF_QUERY, tid=7)[:9])
            assert systemctl("restart", "ibacm.service").returncode == 0
            assert exchange(young, message(PERF_QUERY, tid=7)[9:])[0].tid == 7
        assert (job.ask(peer), resolves()) == (lid, 2)

        pid = daemons_pid()
        assert subprocess.run([OUR_ACME, "restart", "--timeout", "600"]).returncode == 0
        assert (job.ask(peer), resolves(), daemons_pid()) == (lid, 3, pid)

        for ending in "killed", "ended by the watchdog":
            wait_for(lambda: stored() == 3, PATIENCE)
            pid = daemons_pid()
            os.kill(pid, signal.SIGSTOP)
            job.send(peer)
            kernels = pool.submit(kernel_path, dgid=node2.gid())
            with socket.create_connection(("127.0.0.1", 9125), PATIENCE) as scraper:
                scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                if ending == "killed":
                    os.kill(pid, signal.SIGKILL)
                assert job.receive() == lid
                assert scraper.recv(12) == b"HTTP/1.1 200"
            assert kernels.result(PATIENCE)[0].dlid == lid
            assert daemons_pid() != pid
            connect_every_job(Daemon(node1, daemons_pid(), root / "log"), node2)
        assert "most recent call first" in (root / "journal").read_text()
        assert listeners(netlink.RDMA, ls_messages.GROUP) == 1

        for name in UNITS:
            shutil.copy(f"/{PACKAGED}/{name}", root / PACKAGED)
        (root / SITE / "ibacm.service.d/watchdog.conf").write_text("[Service]\nWatchdogSec=0\n")
        Path("/etc/rdma/ibacm_opts.cfg").write_text("log_level 1\n")
        assert systemctl("daemon-reload").returncode == 0
        assert systemctl("restart", "ibacm.service").returncode == 0
        assert job.ask(peer) == -signal.SIGPIPE
    wait_for(lambda: "join successful" in Path("/var/log/ibacm.log").read_text(), PATIENCE)
    with Job() as job:
        assert job.ask(node1.ip()) == node1.port().lid  # C finds no peer that lacks a daemon
    assert not Path("/run/ibacm-control.sock").exists()
    assert systemctl("stop", *UNITS).returncode == 0
