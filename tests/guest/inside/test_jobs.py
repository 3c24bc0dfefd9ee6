"""Real jobs and IPoIB over our paths, on subnets that are set up in different ways."""

import subprocess
from pathlib import Path

import pytest

import libacm
from tests.guest.inside.scenarios import (
    connect_every_job,
    daemon_or_control,
    forget_ipoib_paths,
    headers_of_connection,
    needs_a_daemon,
    over_our_paths,
    start_sm,
    wait_for_ipoib,
)
from tests.guest_fabric import C_IBACM, JOBS, PATIENCE, fabric, kernel_path, node1, node2, node3
from tests.waiting import wait_for

QOS_POLICY = Path(__file__).with_name("qos-policy.conf")


@pytest.mark.parametrize("options", ["", "sa_transport umad\nroute_prefetch yes"])
def test_jobs_and_ipoib_reach_a_server_with_no_daemon(options):
    with daemon_or_control(options) as daemon:
        if daemon and options:
            assert [table["error"] for table in daemon.control("fetch")["tables"]] == [None]
        with over_our_paths(daemon):
            forget_ipoib_paths()
            assert node1.pings(node2.ip())
        connect_every_job(daemon, node2)
        if daemon:
            assert daemon.counters().route_query <= 1


@needs_a_daemon
def test_our_daemon_and_the_c_one_resolve_each_others_names_and_addresses():
    with (
        node2.daemon(addresses="node2 node2_0 1 default\n", program=C_IBACM) as c,
        node1.daemon("announce no") as ours,
    ):
        for daemon, peer in (ours, node2), (c, node1):
            with daemon.client() as client:
                for destination in peer.name, peer.ip():
                    path = client.resolve(destination)
                    assert (path.dgid, path.dlid) == (peer.gid(), peer.port().lid)
        connect_every_job(ours, node2)
        answered = c.counters().route_cache
        node2.connect("rdma_client", node1)
        assert c.counters().route_cache > answered


@needs_a_daemon
def test_a_job_reaches_an_address_beyond_a_gateway():
    """ARP cannot find it, so the kernel sends IP_RESOLVE."""
    far = "203.0.113.2"
    node2.shell(f"ip address add {far}/32 dev ib0")
    node1.shell(f"ip route add {far} via {node3.ip()}")
    try:
        with node2.serving("rping"):
            assert node1.run(*JOBS["rping"][1].split(), far, check=False).returncode
        with node2.daemon(wait=False) as theirs, node1.daemon() as daemon:
            theirs.wait_until_ready()
            with over_our_paths(daemon):
                node1.connect("rping", node2, far)
    finally:
        node2.shell(f"ip address del {far}/32 dev ib0")
        node1.shell(f"ip route del {far}")


def test_jobs_connect_where_nodes_are_only_limited_members_of_the_default_partition(
    changed_sm, tmp_path
):
    """The default partition then reaches only the SA, and `ib0` is in the one at index 0."""
    (tmp_path / "partitions").write_text("""
        Default=0x7fff : ALL=limited, SELF=full;
        Tenant=0x0004, ipoib, indx0 : ALL=full;
    """)
    with daemon_or_control() as daemon:
        node1.connect("rping", node2)
        start_sm("--Pconfig", tmp_path / "partitions")
        wait_for_ipoib(node2.ip())
        connect_every_job(daemon, node2)
        assert headers_of_connection("ucmatose", node2).pkey == 0x8004


def test_jobs_get_the_service_levels_of_the_qos_policy(changed_sm):
    def level(job, server):
        with over_our_paths(daemon):
            return headers_of_connection(job, server).sl

    start_sm("--qos", "--qos_policy_file", QOS_POLICY)
    for server in node2, node3:
        wait_for_ipoib(server.ip())
    with daemon_or_control() as daemon:
        assert (level("ucmatose", node2), level("ucmatose", node3)) == (0, 2)
        with over_our_paths(daemon):
            assert kernel_path(dgid=node2.gid(), sgid=node1.gid(), qos_class=0x123)[0].sl == 4
    # librdmacm gives no service ID, so it is declined. The kernel gives one.
    with daemon_or_control("route_key service_id") as daemon:
        assert (level("ucmatose", node2), level("rping", node2)) == (0, 3)


def test_jobs_connect_when_each_port_has_four_lids(changed_sm):
    with daemon_or_control() as daemon:
        node1.connect("rping", node2)
        start_sm("--lmc", 2, lids=())
        wait_for_ipoib(node2.ip())
        connect_every_job(daemon, node2)
        if daemon:
            slid, dlid = node1.port().lid + 1, node2.port().lid + 3
            with daemon.client() as client:
                path = client.resolve_path(libacm.PathRecord(slid=slid, dlid=dlid))
            assert (path.slid, path.dlid, path.dgid) == (slid, dlid, node2.gid())


def test_jobs_connect_after_a_standby_sm_has_taken_over(changed_sm, tmp_path):
    def sm_state():
        return node1.run("sminfo", node3.port().lid, check=False).stdout

    (tmp_path / "standby").write_text("sminfo_polling_timeout 500\npolling_retry_number 2\n")
    standby = "opensm", "-d2", "--config", tmp_path / "standby", "--timeout", 2000
    start_sm("--priority", 10)
    with node3.background(*standby, stdout=subprocess.DEVNULL), daemon_or_control() as daemon:
        wait_for(lambda: "SMINFO_STANDBY" in sm_state(), PATIENCE)
        wait_for_ipoib(node2.ip())
        node1.connect("rping", node2)
        fabric("sm-stop", 1)
        wait_for(lambda: "SUBNET UP" in node3.path("/var/log/opensm.log").read_text(), PATIENCE)
        for server in node2, node3:
            wait_for_ipoib(server.ip())
            connect_every_job(daemon, server)
        if daemon:
            assert daemon.control("status")["ports"][0]["sm_lid"] == node3.port().lid
