"""A librdmacm job and the kernel outlive the daemon, under a real systemd with our units."""

import concurrent.futures
import errno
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
from libacm.path import PathRecord
from tests.guest import dummy_ib
from tests.guest.inside.system import PATIENCE, listeners
from tests.guest.inside.test_systemd import PACKAGED, SITE, systemctl  # noqa: F401
from tests.job import Job, build_down_port
from tests.lab.driver import OUR_ACME, OUR_IBACM, PROJECT
from tests.messages import PERF_QUERY, connect, exchange, message
from tests.waiting import wait_for

UNITS = "ibacm.service", "ibacm.socket"
NO_ROUTE = 0  # the guest has no InfiniBand port; the counters show that the daemon answered
DGID = 1 << 2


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
    dummy_ib0,
):
    def stored():
        return int(systemctl("show", "-P", "NFileDescriptorStore", "ibacm.service").stdout)

    set_timeout, milliseconds = ls_messages.RESOLVE + 1, netlink.u32(2, 2000 * PATIENCE)
    with netlink.open_socket(netlink.RDMA) as sock:
        netlink.Requester(sock).ask(set_timeout, milliseconds)
    assert systemctl("start", "ibacm.service").returncode == 0
    assert listeners(netlink.RDMA, ls_messages.GROUP) == 1

    with Job() as job, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (job.ask("192.0.2.9"), resolves()) == (NO_ROUTE, 1)
        wait_for(lambda: stored() == 4, PATIENCE)  # the journal, metrics, the kernel's and the job

        with connect("/run/ibacm.sock", PATIENCE) as young:
            young.sendall(message(PERF_QUERY, tid=7)[:9])
            assert systemctl("restart", "ibacm.service").returncode == 0
            assert exchange(young, message(PERF_QUERY, tid=7)[9:])[0].tid == 7
        assert (job.ask("192.0.2.9"), resolves()) == (NO_ROUTE, 2)

        pid = daemons_pid()
        assert subprocess.run([OUR_ACME, "restart", "--timeout", "600"]).returncode == 0
        assert (job.ask("192.0.2.9"), resolves(), daemons_pid()) == (NO_ROUTE, 3, pid)

        for ending in "killed", "ended by the watchdog":
            wait_for(lambda: stored() == 4, PATIENCE)
            pid = daemons_pid()
            os.kill(pid, signal.SIGSTOP)
            job.send("192.0.2.9")
            wanted = bytes(PathRecord(dgid="fe80::99"))
            kernels = pool.submit(dummy_ib.query, DGID, wanted)
            with socket.create_connection(("127.0.0.1", 9125), PATIENCE) as scraper:
                scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
                if ending == "killed":
                    os.kill(pid, signal.SIGKILL)
                assert job.receive() == NO_ROUTE
                assert scraper.recv(12) == b"HTTP/1.1 200"
            assert kernels.result(PATIENCE)["status"] == -errno.EIO
            assert (daemons_pid() != pid, resolves()) == (True, 2)
        assert "most recent call first" in (root / "journal").read_text()
        assert listeners(netlink.RDMA, ls_messages.GROUP) == 1

        for name in UNITS:
            shutil.copy(f"/{PACKAGED}/{name}", root / PACKAGED)
        preload = f"[Service]\nEnvironment=LD_PRELOAD={build_down_port()}\n"
        (root / SITE / "ibacm.service.d/preload.conf").write_text(preload)
        assert systemctl("daemon-reload").returncode == 0
        assert systemctl("restart", "ibacm.service").returncode == 0
        assert job.ask("192.0.2.9") == -signal.SIGPIPE
    with Job() as job:
        assert (job.ask("192.0.2.9"), resolves()) == (NO_ROUTE, 1)
    assert not Path("/run/ibacm-control.sock").exists()
    assert systemctl("stop", *UNITS).returncode == 0
