import logging
import os
from pathlib import Path

import pytest

from ibacm.kernel import ls_messages, netlink
from ibacm.kernel.host import open_linux_host
from tests.guest.inside.scenarios import start_sm, wait_for_ipoib
from tests.guest.inside.system import shell
from tests.guest_fabric import PATIENCE, fabric, node1, node2, node3
from tests.waiting import wait_for

KERNELS_TIMEOUT = 2  # seconds for which it waits for a daemon


@pytest.fixture(scope="session", autouse=True)
def in_the_guest():
    if not os.environ.get("IN_IBACM_GUEST"):
        pytest.fail("these tests change the kernel they run on: use tests/guest/test_guest.py")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "ibacm")
    return logging.getLogger("ibacm")


@pytest.fixture
def dummy_ib0():
    shell("modprobe dummy_ib")
    yield
    shell("rmmod dummy_ib")


@pytest.fixture
def ib0():
    """node1's IPoIB interface, with a gateway to a further network of each family.

    A test may give it addresses, neighbours and children: all go afterwards.
    """
    shell("""
        ip address add 2001:db8:1::1/64 dev ib0 nodad
        ip route add 203.0.113.0/24 via 10.0.0.254
        ip route add 2001:db8:2::/64 via 2001:db8:1::fe
    """)
    wait_for(lambda: not shell("ip -6 address show dev ib0 tentative"), PATIENCE)
    yield
    for child in Path("/sys/class/net").glob("ib0.*"):
        shell(f"ip link delete {child.name}")
    shell(f"""
        ip link set ib0 up
        ip -6 route flush dev ib0 proto boot
        ip address flush dev ib0 scope global
        ip address add {node1.ip()}/16 dev ib0
        ip neighbour flush dev ib0 nud all
        echo 1000 >/proc/sys/net/ipv4/neigh/ib0/retrans_time_ms
    """)
    fabric("wait")


@pytest.fixture
def changed_sm():
    """For a test that calls `start_sm`: brings back the first SM's options and LIDs."""
    yield
    start_sm()
    for node in node2, node3:
        wait_for_ipoib(node.ip())


@pytest.fixture
def patient_kernel():
    """It outwaits the test for a daemon's reply, so only a refusal sends it to the SA."""

    def set_timeout(seconds):
        with netlink.open_socket(netlink.RDMA) as sock:
            netlink.Requester(sock).ask(ls_messages.RESOLVE + 1, netlink.u32(2, 1000 * seconds))

    set_timeout(2 * PATIENCE)
    yield
    set_timeout(KERNELS_TIMEOUT)


@pytest.fixture
def dummy1():
    """An Ethernet interface to put Soft-RoCE on."""
    shell("ip link add dummy1 up type dummy")
    yield
    shell("ip link delete dummy1")


@pytest.fixture
async def host(log):
    async with open_linux_host(log) as linux:
        yield linux
