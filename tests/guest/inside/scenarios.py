"""What the tests of whole jobs share: changes to the subnet, and proof of whose path was used."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.guest.inside.system import shell
from tests.guest_fabric import JOBS, PATIENCE, fabric, node1, node2, node3, sm1
from tests.waiting import wait_for

# The control: the same jobs and faults with no daemon, which shows that the scenario is fair.
IS_CONTROL = bool(os.environ.get("GUEST_CONTROL"))
NODES = node1, node2, node3
FIRST_LIDS = 101, 102, 103
PARTITIONS = Path(__file__).parents[1] / "partitions.conf"
TRACE = Path("/sys/module/ibwire/parameters/trace")

needs_a_daemon = pytest.mark.skipif(IS_CONTROL, reason="the kernel alone cannot do this")


def daemon_or_control(options=""):
    """A context manager of node1's daemon, or of None in the control."""
    return contextlib.nullcontext() if IS_CONTROL else node1.daemon(options)


@contextlib.contextmanager
def over_our_paths(daemon):
    """The daemon must give node1 a path meanwhile, and node1's kernel must ask the SA for none."""

    def paths_given():
        counters = daemon.counters()
        return counters.resolve - counters.error - counters.no_data

    asked = node1.kernel_queries()
    if daemon is None:
        yield
        assert node1.kernel_queries() > asked, "no path was needed, so this shows nothing"
    else:
        given = paths_given()
        yield
        assert node1.kernel_queries() == asked, "the kernel asked the SA itself"
        assert paths_given() > given, "the daemon gave no path"


def forget_ipoib_paths(interface="ib0"):
    """IPoIB keeps a path until its next event, or until the interface goes down."""
    shell(f"ip link set {interface} down; ip link set {interface} up")
    wait_for_carrier(node1, interface)


def wait_for_carrier(node, interface):
    carrier = node.path(f"/sys/class/net/{interface}/carrier")
    wait_for(lambda: carrier.read_text() == "1\n", PATIENCE, f"carrier on {node}'s {interface}")


def wait_for_ipoib(address):
    """After an event IPoIB joins its groups again, and loses packets meanwhile."""
    wait_for(lambda: node1.pings(address, seconds=1), 30, f"IPoIB to reach {address}")


def connect_every_job(daemon, server, address=None):
    for job in JOBS:
        with over_our_paths(daemon):
            node1.connect(job, server, address)


def start_sm(*options, lids=FIRST_LIDS):
    """Replace the first subnet's SM, and return when the new one has swept the subnet."""
    fabric("sm-stop", 1)
    for node, lid in zip(NODES, lids):
        fabric("lid", node, 0, lid)
    log = sm1.path("/var/log/opensm.log")
    log.write_text("")
    fabric("sm-start", 1, *options)
    wait_for(lambda: "SUBNET UP" in log.read_text(), PATIENCE)
    assert all(node.port().lid == lid for node, lid in zip(NODES, lids))


@contextlib.contextmanager
def silent_sa():
    """node1 hears the SM's own packets, and so its events, but no answers."""
    fabric("lose", node1, 0, 1)
    try:
        yield
    finally:
        fabric("lose", node1, 0, 0)


@contextlib.contextmanager
def ipoib_in_partition(pkey, network, nodes):
    """Node N has the address NETWORK.N there."""
    name = f"ib0.{pkey:x}"
    for node in nodes:
        node.shell(f"""
            ip link add link ib0 name {name} up type ipoib pkey {pkey:#x}
            ip address add {network}.{node.number}/24 dev {name}
        """)
    try:
        for node in nodes:
            wait_for_carrier(node, name)
        yield
    finally:
        for node in nodes:
            node.shell(f"ip link delete {name}")


class Headers(NamedTuple):
    slid: int
    dlid: int
    pkey: int
    sl: int


def headers_of_connection(job, server, address=None):
    """Connect a job from node1. The CM sends its request along the job's path."""
    shell("dmesg --clear")
    TRACE.write_text("2")
    try:
        node1.connect(job, server, address)
    finally:
        TRACE.write_text("0")
    request = r"node1_0/1 sent: lid (\d+)>(\d+) .* pkey (\w+) sl (\d+),.* class 0x7 .* attr 0x10 "
    return Headers(*(int(each, 0) for each in re.search(request, shell("dmesg")).groups()))
