"""The fabric changes under a running daemon, and its answers become right again."""

import random

import pytest

import libacm
from libacm import Gid, Lid
from tests.lab.rig.record import REQUESTS
from tests.lab_driver import gid_of, is_running
from tests.lab_observe import (
    SOURCE_TAG,
    Wire,
    ask,
    outcome,
    raise_events,
    raw_client,
    resolve,
    wait_for_path,
    wait_for_refusal,
)
from tests.waiting import wait_for

# A new OpenSM ignores joins until its first sweep is over, and C tries only `retries` more times.
C_OPTIONS = "timeout 500\nretries 20\n"
IMPATIENT = "timeout 800\nretries 1\n"
PEERS = {"host2": 12, "host3": 13}
EVENTS = "PORT_ERR PORT_ACTIVE LID_CHANGE GID_CHANGE PKEY_CHANGE SM_CHANGE CLIENT_REREGISTER"


@pytest.fixture
def subnet(lab):
    """Ours on host1 and host3, C on host2. host1 must keep its process and its client."""
    lab.start_c("host2", C_OPTIONS, "host2-blue ibsim0 1 8002\n")
    lab.start_ours("host3")
    pid = lab.start_ours("host1", IMPATIENT, "host1-blue ibsim0 1 8002\n")
    for peer, lid in PEERS.items():
        wait_for_path(lab, "host1", peer, dlid=lid)
    with raw_client(lab, "host1") as client:
        yield lab
        assert ask(client, REQUESTS["perf query, total"])[2] == 0
    assert is_running(pid)
    assert "Traceback" not in lab.final_log("host1") + lab.final_log("host3")


def test_our_lid_changes(subnet):
    lab = subnet
    assert resolve(lab, "host3", "host1").dlid == resolve(lab, "host1", Lid(14)).slid == 11
    lab("lid", "host1", 40)
    lab.wait_for_log("host1", "LID 40")
    # The C peer has our old LID for good under each address that it has heard from us.
    for destination in "host2", "192.0.2.2", "host3", "host1", Lid(14):
        answer = outcome(lab, "host1", destination)
        assert getattr(answer, "slid", 40) == 40, "never our old LID"
        wait_for_path(lab, "host1", destination, slid=40)
    wait_for_path(lab, "host3", "host1", dlid=40)


def test_we_restart_on_a_new_lid(lab):
    lab.start_c("host2", C_OPTIONS)
    lab.start_ours("host1")
    assert resolve(lab, "host1", "host2").dlid == resolve(lab, "host1", "192.0.2.2").dlid == 12
    lab("stop", "host1")
    lab("lid", "host1", 40)
    lab.wait_for_joins(host2=2)
    lab.start_ours("host1")
    wire = Wire(lab)
    assert resolve(lab, "host1", "host2").slid == resolve(lab, "host1", "192.0.2.2").slid == 40
    tags = [each["payload"][SOURCE_TAG] for each in wire.sent("host1", "address request")]
    assert tags[0] == b"\0\0" and set(tags[1:]) == {(40).to_bytes(2, "big")}


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_lid_changes(subnet, peer):
    lab, old = subnet, Lid(PEERS[peer])
    others = f"192.0.2.{peer[-1]}", Gid(gid_of(peer))
    for destination in *others, old:
        wait_for_path(lab, "host1", destination, dlid=old)
    lab("lid", peer, 40)
    for destination in peer, *others, Lid(40):
        wait_for_path(lab, "host1", destination, dlid=40, dgid=gid_of(peer))
    wait_for_refusal(lab, "host1", old, None, libacm.NoPath)


def test_a_new_subnet_manager_is_asked_only_what_clients_ask(subnet):
    lab, wire = subnet, Wire(subnet)
    lab("sm", "restart")
    lab.wait_for_joins(host1=4, host2=4)
    assert wire.sent("host1", "path query") == []
    assert resolve(lab, "host1", "host2").dlid == 12
    asked = {query["payload"][64:80] for query in wire.wait("host1", "path query")}
    assert asked == {Gid(gid_of("host2")).packed}
    # Multicast works again, in both directions.
    wait_for_path(lab, "host1", "2001:db8::3", dlid=13)
    assert resolve(lab, "host2", "2001:db8::1", "2001:db8::2").dlid == 11


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_the_subnet_manager_moves(lab, transport):
    lab.start_ours("host1", f"{IMPATIENT}sa_transport {transport}\n")
    lab("lid", "sm", 50)
    lab.wait_for_log("host1", "SM at LID 50")
    wire = Wire(lab)
    wait_for_path(lab, "host1", Lid(12), dlid=12)
    assert {query["dlid"] for query in wire.sent("host1", "path query")} == {50}


def test_an_adapter_that_has_failed_is_opened_again(subnet):
    raise_events(subnet, "host1", "DEVICE_FATAL")
    wait_for_path(subnet, "host1", "2001:db8::2", dlid=12)
    assert "cannot use" in subnet.wait_for_log("host1", "ibsim0 has failed")


def test_our_cable_is_pulled_and_returns(subnet):
    lab = subnet
    lab("link", "host1", "down")
    wait_for_refusal(lab, "host1", "host2", "host1", libacm.BadSource)
    lab("link", "host1", "up")
    for peer, lid in PEERS.items():
        wait_for_path(lab, "host1", peer, "host1", dlid=lid)
    wait_for_path(lab, "host3", "2001:db8::1", dlid=11)


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_cable_is_pulled_and_returns(subnet, peer):
    lab = subnet
    lab("link", peer, "down")
    with libacm.connect(lab.socket("host1")) as acm, pytest.raises(libacm.NoPath):
        wait_for(lambda: not acm.query_sa(libacm.PathRecord(dlid=PEERS[peer])))
    raise_events(lab, "host1", "CLIENT_REREGISTER")
    wait_for(lambda: not isinstance(outcome(lab, "host1", peer), libacm.PathRecord))
    lab("link", peer, "up")
    wait_for_path(lab, "host1", peer, dlid=PEERS[peer])


def test_a_partition_goes_and_comes(subnet):
    lab = subnet
    wait_for_path(lab, "host1", "host2-blue", "host1-blue", pkey=0x8002)
    lab("partition", "0x8002=host2")
    wait_for_refusal(lab, "host1", "host2-blue", "host1-blue", libacm.BadSource)
    assert outcome(lab, "host1", libacm.PathRecord(dlid=12, pkey=0x8002)) is libacm.BadSource
    assert resolve(lab, "host1", "host2").dlid == 12
    lab("partition", "0x8003=host1")  # so that it returns at another index
    lab("partition", "0x8002=host1,host2")
    wait_for_path(lab, "host1", "host2-blue", "host1-blue", pkey=0x8002, dlid=12)


def test_those_who_wait_on_a_withdrawn_partition_are_answered(lab):
    lab.start_ours("host1", "timeout 600000\n", "host1-blue ibsim0 1 8002\n")
    wire = Wire(lab)
    with raw_client(lab, "host1") as client:
        client.sendall(REQUESTS["resolve by name in second partition"])
        wire.wait("host1", "address request")
        lab("partition", "0x8002=host2")
        assert ask(client, b"")[2] != 0


@pytest.mark.parametrize("peer", PEERS)
def test_a_peers_daemon_restarts(subnet, peer):
    lab = subnet
    start = lab.start_c if peer == "host2" else lab.start_ours
    for _ in range(2):  # each time with another QP number, under an address that we know
        start(peer)
        assert resolve(lab, peer, "host1", peer).dlid == 11
    wait_for_path(lab, "host1", f"2001:db8::{peer[-1]}", dlid=PEERS[peer])


@pytest.mark.parametrize("news", ["hearing the new owner", "an event on our port"])
def test_a_name_moves(subnet, news):
    lab, floating = subnet, "floating ibsim0 1 default\n"
    lab.start_c("host2", addresses=floating)
    wait_for_path(lab, "host1", "floating", dlid=12)
    lab.start_c("host2")
    lab.start_c("host4", addresses=floating)
    if news == "hearing the new owner":
        resolve(lab, "host4", "host3", "floating")
    else:
        raise_events(lab, "host1", "CLIENT_REREGISTER")
    wait_for_path(lab, "host1", "floating", dlid=14, dgid=gid_of("host4"))


@pytest.mark.parametrize("port", ["still active", "never configured"])
def test_we_start_before_the_subnet_manager(lab, port):
    lab.start_c("host2", C_OPTIONS)
    lab("sm", "stop")
    if port == "never configured":
        lab("link", "host1", "down")
        lab("link", "host1", "up")
    lab.start_ours("host1", IMPATIENT, groups=0)
    assert not isinstance(outcome(lab, "host1", Lid(12)), libacm.PathRecord)
    lab("sm", "start")
    for destination in Lid(12), "host2":
        wait_for_path(lab, "host1", destination, dlid=12)


def test_bursts_of_events_in_any_order_end_the_same(subnet):
    lab, dice = subnet, random.Random(1)
    destinations = [("host2", "host1"), ("host3", "host1"), ("host2-blue", "host1-blue")]
    before = [wait_for_path(lab, "host1", *pair) for pair in destinations]
    for _ in range(10):
        lab("event", "host1", *dice.choices(EVENTS.split(), k=dice.randint(1, 100)))
        pair = dice.choice(destinations)
        assert resolve(lab, "host1", *pair) == before[destinations.index(pair)]
    for _ in range(3):
        lab("link", "host1", "down")
        lab("link", "host1", "up")
    assert [wait_for_path(lab, "host1", *pair) for pair in destinations] == before
    wait_for_path(lab, "host3", "2001:db8::1", dlid=11)
