"""`acme monitor`, as a process whose output goes to a pipe."""

import contextlib
import json
import signal
import socket
import subprocess
import sys

from ibacm.kernel import netlink, nldev, uevents
from tests.guest import dummy_ib
from tests.guest.inside.system import PATIENCE, listeners, shell
from tests.waiting import wait_for

AS_ON_AN_OLD_KERNEL = """
import sys, ib_acme.cli, ibacm.kernel.nldev
ibacm.kernel.nldev.has_monitor = lambda kernel: False
sys.exit(ib_acme.cli.main())
"""


@contextlib.contextmanager
def monitor(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("", "")
        assert process.returncode == 128 + signal.SIGINT


def index_of(device):
    return json.loads(shell(f"rdma -j dev show {device}"))[0]["ifindex"]


def test_all_four_events_in_order(dummy1, dummy_ib0):
    acme = ["-m", "ib_acme", "monitor"]
    with monitor(*acme) as text, monitor(*acme, "--json") as objects:
        wait_for(lambda: listeners(netlink.RDMA, nldev.NOTIFY_GROUP) == 2, PATIENCE)
        shell("rdma link add rxe1 type rxe netdev dummy1")
        rxe, dummy = index_of("rxe1"), index_of("dummy_ib0")
        netdev = socket.if_nametoindex("dummy1")
        shell("rdma link delete rxe1")
        dummy_ib.set_netdev("dummy1")
        dummy_ib.set_netdev(None)
        assert [text.stdout.readline() for _ in range(5)] == [
            f"[REGISTER]\tdev {rxe} rxe1\n",
            f"[NETDEV_ATTACH]\tdev {rxe} rxe1 port 1 netdev {netdev} dummy1\n",
            f"[UNREGISTER]\tdev {rxe} rxe1\n",
            f"[NETDEV_ATTACH]\tdev {dummy} dummy_ib0 port 1 netdev {netdev} dummy1\n",
            f"[NETDEV_DETACH]\tdev {dummy} dummy_ib0 port 1\n",
        ]
        *earlier, last = [json.loads(objects.stdout.readline()) for _ in range(5)]
        assert [each["rdma_index"] for each in earlier] == [rxe, rxe, rxe, dummy]
        assert last == {
            "event_type": "[NETDEV_DETACH]",
            "rdma_index": dummy,
            "rdma_dev": "dummy_ib0",
            "port": 1,
        }


def test_a_kernel_without_a_monitor_is_followed_by_uevents(dummy1):
    with monitor("-c", AS_ON_AN_OLD_KERNEL, "monitor") as process:
        assert "no RDMA monitor" in process.stderr.readline()
        assert listeners(netlink.UEVENT, uevents.KERNEL_GROUP) == 1
        shell("rdma link add rxe1 type rxe netdev dummy1")
        index = index_of("rxe1")
        assert process.stdout.readline() == f"[REGISTER]\tdev {index} rxe1\n"
        shell("rdma dev set rxe1 name renamed; rdma link delete renamed")
        assert process.stdout.readline() == f"[RENAME]\tdev {index} renamed\n"
        assert process.stdout.readline() == f"[UNREGISTER]\tdev {index} renamed\n"
