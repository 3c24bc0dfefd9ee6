"""The options that trade load on the SA against old answers, as they show on the wire."""

import os
import signal

import pytest

import libacm
from libacm import Gid, Lid, PathRecord
from tests.lab_driver import gid_of, is_running
from tests.lab_observe import (
    Wire,
    counters,
    name_asked_for,
    outcome,
    raise_events,
    resolve,
    wait_for_path,
    wait_for_refusal,
)
from tests.waiting import wait_for

GID_CAME, GID_WENT = 64, 65
SERVICE_ID_BITS, TRAFFIC_CLASS_BIT, QOS_CLASS_BIT = 0b11, 1 << 10, 1 << 14


def test_the_last_known_path_is_served_while_the_sa_is_silent(lab):
    lab.start_c("host2")
    lab.start_ours("host1", "timeout 600000\n")  # no answer can come from a time-out
    known = resolve(lab, "host1", "host2")
    lab("sm", "stop")
    raise_events(lab, "host1", "SM_CHANGE")
    hits = counters(lab, "host1").route_cache
    assert [resolve(lab, "host1", "host2") for _ in range(3)] == [known] * 3
    assert counters(lab, "host1").route_cache == hits + 3


def test_a_stale_path_gives_way_once_the_sa_is_back(lab):
    lab.start_ours("host1", "timeout 300\n")
    port = Gid(gid_of("host2"))
    wait_for_path(lab, "host1", port, dlid=12)
    lab("sm", "stop")
    raise_events(lab, "host1", "SM_CHANGE")
    assert resolve(lab, "host1", port).dlid == 12
    lab("lid", "host2", 40)
    wait_for_path(lab, "host1", port, dlid=40)


def test_with_serve_stale_off_a_silent_sa_is_an_error(lab):
    lab.start_ours("host1", "serve_stale no\ntimeout 300\nretries 1\n")
    wait_for_path(lab, "host1", Lid(12))
    lab("sm", "stop")
    raise_events(lab, "host1", "SM_CHANGE")
    assert outcome(lab, "host1", Lid(12)) is libacm.ResolveTimeout


def subscriptions(wire):
    """(Trap, whether wanted), for each that the SA has accepted from host1."""
    replies = [each["payload"] for each in wire.sent("sm", "subscription reply")]
    return {(int.from_bytes(mad[82:84], "big"), mad[79]) for mad in replies if mad[4:6] == b"\0\0"}


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_notices_tell_of_a_peer_that_goes_and_comes(lab, transport):
    subscribed = {(GID_CAME, 1), (GID_WENT, 1)}
    port, wire = Gid(gid_of("host2")), Wire(lab)
    options = f"sa_notices yes\nsa_transport {transport}\nnegative_timeout 3600\ntimeout 500\n"
    pid = lab.start_ours("host1", options)
    lab.wait_for_log("host1", "subscribed")
    assert subscriptions(wire) == subscribed

    wire = Wire(lab)
    lab("sm", "restart")
    wait_for(lambda: lab.log("host1").count("subscribed") > 1, what="a new subscription")
    assert subscriptions(wire) == subscribed
    wait_for_path(lab, "host1", port, dlid=12)

    wire = Wire(lab)
    lab("link", "host2", "down")
    wait_for_refusal(lab, "host1", port, None, libacm.NoPath)
    lab("link", "host2", "up")
    wait_for_path(lab, "host1", port, dlid=12)

    def ids(packets):
        return {packet["payload"][8:16] for packet in packets}

    wait_for(lambda: ids(wire.sent("host1", "report reply")) == ids(wire.wait("sm", "report", 2)))

    wire = Wire(lab)
    os.kill(pid, signal.SIGTERM)
    wait_for(lambda: not is_running(pid))
    wait_for(lambda: subscriptions(wire) == {(GID_CAME, 0), (GID_WENT, 0)}, what="its leave")


def test_without_the_options_nothing_is_subscribed_to_or_announced(lab):
    wire = Wire(lab)
    lab.start_ours("host1")
    resolve(lab, "host1", Lid(12))
    assert wire.sent("host1") == wire.sent("host1", "join") + wire.sent("host1", "path query")


def test_an_announcement_tells_peers_of_a_replaced_adapter(lab):
    floating = "floating ibsim0 1 default\n"
    lab.start_ours("host1")
    lab.start_c("host2", addresses=floating)
    assert resolve(lab, "host1", "floating").dlid == 12
    lab("stop", "host2")

    wire = Wire(lab)
    lab.start_ours("host3", "announce yes\ntimeout 500\n", floating)
    wait_for_path(lab, "host1", "floating", dlid=13)
    announced = wire.wait("host3", "address request", 4)
    assert len({packet["payload"][24:88] for packet in announced}) == len(announced) == 4
    assert wire.sent("host1", "address request") == []

    wire = Wire(lab)
    lab("lid", "host3", 40)
    again = wait_for(lambda: [each for each in wire.sent("host3") if each["dlid"] >= 0xC000][3:])
    assert (again[0]["slid"], name_asked_for(again[0])) == (40, "floating")


@pytest.mark.parametrize("route_key", ["none", "service_id"])
def test_classes_reach_the_sa_and_are_cached_apart(lab, route_key):
    lab.start_ours("host1", f"route_key {route_key}\nsa_depth 1\n")  # which never retries early
    wire = Wire(lab)
    for _ in range(2):
        for wish in (
            {},
            {"traffic_class": 32},
            {"qos_class": 5},
            {"qos_class": 6},
            {"service_id": 7},
        ):
            assert resolve(lab, "host1", PathRecord(dgid=gid_of("host2"), **wish)).dlid == 12

    def asked(query):
        mad = query["payload"]
        mask, path = int.from_bytes(mad[48:56], "big"), PathRecord.from_bytes(mad[56:120])
        mask &= SERVICE_ID_BITS | TRAFFIC_CLASS_BIT | QOS_CLASS_BIT
        return mask, path.traffic_class, path.qos_class, path.service_id

    assert list(map(asked, wire.sent("host1", "path query"))) == [
        (0, 0, 0, 0),
        (TRAFFIC_CLASS_BIT, 32, 0, 0),
        (QOS_CLASS_BIT, 0, 5, 0),
        (QOS_CLASS_BIT, 0, 6, 0),
        *[(SERVICE_ID_BITS, 0, 0, 7)] * (route_key == "service_id"),
    ]
