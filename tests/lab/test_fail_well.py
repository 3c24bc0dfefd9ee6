"""Silent peers, lost packets and bad datagrams cost only those who asked for them."""

import sys

import pytest

import libacm
from libacm import Lid, PathRecord
from tests.lab.rig.record import QUERY_SA, REQUESTS, dst, message, path, src
from tests.lab_driver import gid_of
from tests.lab_observe import (
    Wire,
    ask,
    counters,
    name_asked_for,
    outcome,
    raw_client,
    read_reply,
    resolve,
    wait_for_path,
)

IMPATIENT = "timeout 2000\nretries 0\n"  # a busy machine must not use up the only try


def numbered(request, number):
    return request[:8] + number.to_bytes(8, "big") + request[16:]


def number_of(reply):
    return int.from_bytes(reply[8:16], "big")


def test_a_live_name_overtakes_three_dead_ones(lab):
    lab.start_c("host2")
    lab.start_ours("host1")
    names, wire = ["dead1", "dead2", "dead3", "host2"], Wire(lab)
    with raw_client(lab, "host1") as client:
        for number, name in enumerate(names):
            client.sendall(numbered(message(src("host1"), dst(name)), number))
        first = read_reply(client)
    assert (number_of(first), first[2]) == (3, 0)
    # It was asked for before any of the others had used up its first try.
    asked = list(map(name_asked_for, wire.sent("host1", "address request")))
    earlier = asked[: asked.index("host2")]
    assert len(earlier) == len(set(earlier))


@pytest.mark.parametrize(("negative_timeout", "requests"), [(3600, 1), (0, 2)])
def test_a_failure_is_remembered_until_the_peer_is_heard(lab, negative_timeout, requests):
    lab.start_ours("host1", f"{IMPATIENT}negative_timeout {negative_timeout}\n")
    wire = Wire(lab)
    assert [outcome(lab, "host1", "host2") for _ in range(2)] == [libacm.ResolveTimeout] * 2
    assert len(wire.sent("host1", "address request")) == requests
    line = lab.wait_for_log("host1", "host2")
    for part in "address stage", "ff15:4001:ffff:3:400::", "1 try", "probably down":
        assert part in line

    lab.start_c("host2")
    resolve(lab, "host2", "host1", "host2")
    assert resolve(lab, "host1", "host2").dlid == 12


def test_a_remembered_failure_runs_out(lab):
    lab.start_ours("host1", f"{IMPATIENT}negative_timeout 1\n")
    assert outcome(lab, "host1", "host2") is libacm.ResolveTimeout
    lab.start_c("host2")
    wait_for_path(lab, "host1", "host2", dlid=12)


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_with_a_fifth_of_packets_lost_each_request_gets_one_right_answer(lab, transport):
    owners = {"host2": lab.start_c, "host3": lab.start_ours}
    requests = [(message(path(dlid=lid)), lid) for lid in (12, 13, 14)]
    for host, start in owners.items():
        names = [f"{host}-{number}" for number in range(3)]
        start(host, "timeout 200\n", "".join(f"{name} ibsim0 1 default\n" for name in names))
        requests += [(message(src("host1"), dst(name)), 10 + int(host[-1])) for name in names]
    lab.start_ours("host1", f"timeout 200\nretries 20\nsa_transport {transport}\n")
    requests += [
        (message(path(QUERY_SA, dlid=12 + number % 3)), 12 + number % 3) for number in range(15)
    ]
    requests *= 2

    lab("loss", 0.2)
    wire = Wire(lab)
    with raw_client(lab, "host1") as client:
        client.sendall(b"".join(numbered(each, n) for n, (each, _) in enumerate(requests)))
        replies = sorted((read_reply(client) for _ in requests), key=number_of)
        # Nothing more is on its way: the next reply is to the next request.
        assert ask(client, REQUESTS["perf query, total"])[1] == 0x82
    assert list(map(number_of, replies)) == list(range(len(requests)))
    assert any(not packet["to"] for packet in wire.sent("host1"))
    for reply, (_, lid) in zip(replies, requests):
        assert reply[2] == 0
        record = PathRecord.from_bytes(reply[24:88])
        assert (record.slid, record.dlid, record.dgid) == (11, lid, gid_of(f"host{lid - 10}"))


def test_bad_datagrams_stop_no_queue_and_enter_no_cache(lab):
    wire = Wire(lab)
    lab.start_c("host2")
    lab.start_ours("host1", IMPATIENT)
    wait_for_path(lab, "host1", "host2", dlid=12)
    request, query = wire.sent("host1", "address request")[0], wire.sent("host1", "path query")[0]
    queue_pairs = request["src_qp"], query["src_qp"]

    wire = Wire(lab)
    lab.run("host4", sys.executable, "-m", "tests.lab.bad_peer", 11, *queue_pairs)
    assert sum(packet["to"] == ["host1"] for packet in wire.sent("host4")) > 400
    wait_for_path(lab, "host1", Lid(13), dgid=gid_of("host3"))
    wait_for_path(lab, "host1", "2001:db8::2", dlid=12)
    assert {packet["src_qp"] for packet in wire.sent("host1")} == set(queue_pairs)
    assert wire.sent("host1", "address response") == []

    assert resolve(lab, "host1", "host2").dlid == 12
    found = counters(lab, "host1").addr_cache
    assert outcome(lab, "host1", "intruder") is libacm.ResolveTimeout
    assert counters(lab, "host1").addr_cache == found
    assert "Traceback" not in lab.final_log("host1")
