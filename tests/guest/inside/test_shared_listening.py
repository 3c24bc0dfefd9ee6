"""Two ports receive the multicasts for the node's other ports on its subnet."""

import libacm
from tests.guest.inside.scenarios import needs_a_daemon
from tests.guest_fabric import PATIENCE, fabric, node1, node2
from tests.waiting import wait_for


@needs_a_daemon
def test_a_rail_that_does_not_listen_answers_and_takes_over():
    def subnets():
        return {port["device"]: port["subnet"] for port in daemon.control("status")["ports"]}

    def gid_of(name):
        with peer.client() as client:
            return client.resolve(name).dgid

    for rail in 1, 2, 4:
        fabric("add", node1, rail)
    fabric("wait")
    try:
        with (
            node2.daemon("announce no", wait=False) as peer,
            node1.daemon("announce no") as daemon,
        ):
            peer.wait_until_ready()
            wait_for(lambda: all(subnets().values()), PATIENCE)
            found = subnets()
            assert found["node1_0"] == found["node1_2"] == found["node1_4"] != found["node1_1"]
            assert (gid_of("node1-3"), gid_of("node1-4")) == (node1.gid(2), node1.gid(4))
            with daemon.client() as client:
                assert client.resolve(libacm.Lid(102)).dgid == node2.gid()
            fabric("pull", node1, 0)
            wait_for(lambda: len(daemon.control("status")["endpoints"]) == 3, PATIENCE)
            assert gid_of("node1") == node1.gid(2)
    finally:
        fabric("plug", node1, 0)
        for rail in 1, 2, 4:
            fabric("remove", node1, rail)
        fabric("wait")
