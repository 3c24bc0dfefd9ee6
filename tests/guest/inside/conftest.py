import logging
import os

import pytest

from ibacm.kernel.host import open_linux_host
from tests.guest import dummy_ib
from tests.guest.inside.system import shell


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
def ib0(dummy_ib0):
    """A real IPoIB interface, with a gateway to a further network of each family."""
    shell("""
        modprobe ib_ipoib
        ip link set ib0 up
        ip address add 198.51.100.1/24 dev ib0
        ip address add 2001:db8:1::1/64 dev ib0 nodad
        ip route add 203.0.113.0/24 via 198.51.100.254
        ip route add 2001:db8:2::/64 via 2001:db8:1::fe
    """)
    yield
    shell("rmmod ib_ipoib")


@pytest.fixture
def carrier(ib0):
    dummy_ib.give_carrier("ib0")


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
