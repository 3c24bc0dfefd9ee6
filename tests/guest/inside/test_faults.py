"""Faults through which jobs and IPoIB connect with no daemon, and so must with ours."""

import contextlib
import functools

import pytest

import libacm
from tests.guest.inside.scenarios import (
    PARTITIONS,
    connect_every_job,
    daemon_or_control,
    forget_ipoib_paths,
    headers_of_connection,
    ipoib_in_partition,
    over_our_paths,
    silent_sa,
    start_sm,
    wait_for_carrier,
    wait_for_ipoib,
)
from tests.guest_fabric import PATIENCE, fabric, node1, node2, node3
from tests.job import Job
from tests.waiting import wait_for


def test_jobs_connect_in_every_partition(changed_sm):
    start_sm("--Pconfig", PARTITIONS)
    with (
        ipoib_in_partition(0x8002, "10.20.0", [node1, node2]),
        ipoib_in_partition(0x8003, "10.30.0", [node1, node2, node3]),
        daemon_or_control() as daemon,
    ):
        wait_for_ipoib(node2.ip())
        for address, pkey in (node2.ip(), 0xFFFF), ("10.20.0.2", 0x8002), ("10.30.0.2", 0x0003):
            assert node1.pings(address)
            connect_every_job(daemon, node2, address)
            assert headers_of_connection("ucmatose", node2, address).pkey == pkey
        # Two limited members cannot talk.
        assert not node1.pings("10.30.0.3")
        if daemon:
            with daemon.client() as client, pytest.raises(libacm.AcmError):
                client.resolve_path(libacm.PathRecord(dgid=node3.gid(), pkey=0x8003))


@pytest.mark.parametrize("options", ["", "route_prefetch yes"])
def test_a_peer_gets_a_new_lid_while_the_sa_is_slow(changed_sm, options):
    """IPoIB keeps the first path that it is given after an event, even a wrong one."""
    with daemon_or_control(options) as daemon:
        if daemon and options:
            daemon.control("fetch")
        forget_ipoib_paths()
        assert node1.pings(node2.ip())
        with silent_sa():
            start_sm(lids=(101, 152, 103))
            assert not node1.pings(node2.ip(), seconds=3)
        wait_for_ipoib(node2.ip())
        if daemon:
            # `serve_stale` gives clients the old path until the daemon's next try is answered.
            with daemon.client() as client:
                wait_for(lambda: client.resolve(libacm.Gid(node2.gid())).dlid == 152, 10)
        connect_every_job(daemon, node2)


def test_a_peer_gets_a_new_lid_while_the_daemon_is_paused(changed_sm, patient_kernel):
    """It wakes to an event and later requests, in any order. Hence several rounds."""
    with daemon_or_control("serve_stale no") as daemon, Job() as job:
        for lid in 152, 153, 154:
            with over_our_paths(daemon):
                forget_ipoib_paths()
                assert node1.pings(node2.ip())
            assert job.ask(node2.ip()) == (node2.port().lid if daemon else 0)
            with daemon.paused() if daemon else contextlib.nullcontext():
                start_sm(lids=(101, lid, 103))
                job.send(node2.ip())
                node1.pings(node2.ip(), seconds=1)
            assert job.receive() == (lid if daemon else 0)
            wait_for_ipoib(node2.ip())
        connect_every_job(daemon, node2)


def test_an_address_moves_between_servers_with_no_daemon():
    address = "10.0.0.50"

    def announce(server):
        server.shell(f"ip neighbour flush dev ib0; ping -c 1 -I {address} {node1.ip()}")

    def expire(_server):
        node1.shell(f"ip neighbour del {address} dev ib0")

    # By default, an entry that has just changed ignores news for a second.
    node1.shell("echo 0 >/proc/sys/net/ipv4/neigh/ib0/locktime")
    with daemon_or_control() as daemon:
        for server, tell_node1 in (node2, announce), (node3, announce), (node2, expire):
            server.shell(f"ip address add {address}/16 dev ib0")
            try:
                tell_node1(server)
                assert node1.pings(address)
                connect_every_job(daemon, server, address)
            finally:
                server.shell(f"ip address del {address}/16 dev ib0")


@contextlib.contextmanager
def bond(node):
    """Of its rails 2 and 4, which are on the first subnet too. Node N has 10.40.0.N there."""
    for rail in 2, 4:
        fabric("add", node, rail)
    try:
        node.shell(f"""
            ip link add bond0 type bond mode active-backup miimon 100 num_grat_arp 3
            for member in ib2 ib4; do
                ip address flush dev $member
                ip link set $member down
                ip link set $member master bond0
            done
            ip link set bond0 up type bond primary ib2
            ip address add 10.40.0.{node.number}/24 dev bond0
        """)
        wait_for_carrier(node, "ib4")
        active = node.path("/sys/class/net/bond0/bonding/active_slave")
        wait_for(lambda: active.read_text() == "ib2\n", PATIENCE)
        yield
    finally:
        node.shell("ip link delete bond0")
        for rail in 2, 4:
            fabric("remove", node, rail)


def test_a_bond_fails_over_on_a_server_with_no_daemon_and_then_on_the_client():
    def has_heard(listener, mover):
        entry = listener.shell(f"ip neighbour show 10.40.0.{mover.number}")
        return libacm.Gid(mover.gid(4)).packed.hex(":") in entry

    with bond(node1), bond(node3), daemon_or_control() as daemon:
        wait_for_ipoib("10.40.0.3")
        connect_every_job(daemon, node3, "10.40.0.3")
        for mover, listener in (node3, node1), (node1, node3):
            fabric("pull", mover, 2)
            wait_for(functools.partial(has_heard, listener, mover), PATIENCE)
            wait_for_ipoib("10.40.0.3")
            connect_every_job(daemon, node3, "10.40.0.3")
