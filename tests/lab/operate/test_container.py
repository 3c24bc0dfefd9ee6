"""`acme doctor` in a container that has the client socket, and nothing else of the node."""

import contextlib
import os
import signal
import subprocess

from tests.lab.operate.node import NO_ADAPTER, acme, acme_json
from tests.lab.operate.test_doctor import expect, healthy, hiding_pyverbs
from tests.lab_driver import OUR_IBACM, gid_of, is_running
from tests.waiting import wait_for

SETUP = """
    for folder in /run /sys/class /etc/rdma; do mount -t tmpfs none $folder; done
    for name; do touch /run/${name#*:}; mount --bind $0/${name%:*} /run/${name#*:}; done
    echo; exec cat
"""


@contextlib.contextmanager
def container(lab, folder, *sockets):
    """The wrapper that runs a command in it. Each of `sockets` is NODE'S NAME:CONTAINER'S NAME."""
    command = "unshare", "--mount", "--net", "sh", "-ec", SETUP, lab.path("host1", "run"), *sockets
    with lab.popen("host1", *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        enter = "nsenter", f"--target={process.pid}", "--mount", "--net"
        yield *NO_ADAPTER, *enter, *hiding_pyverbs(folder)


def test_the_truth_across_a_restart_and_after_the_daemon_has_stopped(lab, tmp_path):
    pid = lab.start_ours("host1")
    with container(lab, tmp_path, "ibacm-unix.sock:ibacm.sock") as inside:
        for _ in range(2):
            checks = healthy(lab, "-f", "n", "host2", wrapper=inside)
            assert (
                "outside this container; its socket is bound at /run/ibacm.sock" in checks["daemon"]
            )
            assert checks["SM"] == "ok: answers at LID 1"
            assert checks["address"].startswith(f"ok: host2 is at {gid_of('host2')}")
            assert checks["locked memory"].startswith("skipped")
            assert acme_json(lab, "restart")["ok"]
        status = acme(lab, "status", wrapper=inside)
        assert (status.returncode, "run it on the node itself" in status.stderr) == (3, True)

        os.kill(pid, signal.SIGSTOP)
        try:
            expect(lab, "daemon", "does not answer", "--timeout", "0.3", wrapper=inside)
        finally:
            os.kill(pid, signal.SIGCONT)
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not is_running(pid))
        lab.start("host1", OUR_IBACM, "-P")
        wait_for(lab.path("host1", "run/ibacm-control.sock").exists)
        expect(lab, "daemon", "has a new socket since.*start this container again", wrapper=inside)


def test_a_socket_that_is_bound_where_librdmacm_does_not_look(lab, tmp_path):
    lab.start_ours("host1")
    with container(lab, tmp_path, "ibacm-unix.sock:ibacm-unix.sock") as inside:
        expect(lab, "port file", "=> bind it at /run/ibacm.sock", wrapper=inside)


def test_the_c_daemon_is_still_recognised(lab, tmp_path):
    lab.start_c("host1", "server_mode unix\n")
    with container(lab, tmp_path, "ibacm-unix.sock:ibacm.sock") as inside:
        expect(lab, "daemon", "rdma-core's C one", wrapper=inside)
