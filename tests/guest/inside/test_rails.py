"""A node with two rails on the first subnet and one on the second."""

import pytest

import libacm
from tests.guest.inside.scenarios import connect_every_job, daemon_or_control, needs_a_daemon
from tests.guest_fabric import PATIENCE, fabric, node1, node2, node3
from tests.waiting import wait_for

ADDED = (node1, 1), (node1, 2), (node2, 2), (node3, 1)


@pytest.fixture(scope="module", autouse=True)
def rails():
    for node, rail in ADDED:
        fabric("add", node, rail)
    fabric("wait")
    yield
    for node, rail in ADDED:
        fabric("remove", node, rail)


def test_jobs_connect_on_every_rail():
    with daemon_or_control() as daemon:
        for server, rail in (node2, 0), (node3, 1), (node2, 2):
            connect_every_job(daemon, server, server.ip(rail))


@needs_a_daemon
def test_names_resolve_on_both_subnets_and_the_doctor_finds_a_pulled_cable():
    def ends(destination):
        with daemon.client() as client:
            path = client.resolve(destination)
        return path.slid, path.dlid

    with (
        node2.daemon("announce no", wait=False) as compute,
        node3.daemon("announce no", "storage node3_1 1 default\n", wait=False) as storage,
        node1.daemon() as daemon,
    ):
        compute.wait_until_ready()
        storage.wait_until_ready()
        assert ends("node2") == (101, 102)
        assert ends("storage") == (201, 203)
        assert ends(libacm.Gid(node3.gid(1))) == (201, 203)
        assert "node1_1" in node1.acme("doctor", "storage").stdout

        fabric("pull", node1, 2)
        wait_for(
            lambda: not all(port["active"] for port in daemon.control("status")["ports"]), PATIENCE
        )
        doctor = node1.acme("doctor", check=False)
        fabric("plug", node1, 2)
        fabric("wait")
        assert doctor.returncode == 1 and "node1_2" in doctor.stdout, doctor.stdout
