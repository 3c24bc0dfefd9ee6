"""The captured requests, put to our daemon and to C's: replies, datagrams and counters agree.

Each daemon gets a lab of its own, with C peers. Beyond the departures below, only what differs
from run to run is masked: transaction IDs, QP numbers and the LIDs of groups.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from libacm.wire import Opcode, Status
from tests.lab.rig import record
from tests.lab.rig.record import GID2, QUERY_SA, REQUESTS, message, path
from tests.lab_driver import PROJECT, Lab
from tests.lab_observe import SOURCE_TAG, Wire, ask, counters, raw_client, read_reply
from tests.waiting import wait_for

SCENARIOS = json.loads((PROJECT / "fixtures/captures.json").read_text())["scenarios"]
# For a busy machine: a longer time-out than in the captures, and C's depth, since with `auto` an SA
# that pauses is soon asked again.
OPTIONS = "timeout 1500\nretries 1\nsa_depth 1\n"
MULTICAST_QPN = 0xFFFFFF
PATH_RECORD = "0035"
CLASS_PORT_INFO = "0001"  # what we ask the SA for, to tell whether it or a peer is silent

# Ours takes these as C takes another request: names have no case, and no P_Key means the default.
SAID_TO_C = {
    "resolve by name, other case": REQUESTS["resolve by name"],
    "resolve by LID, no pkey": message(path(dlid=12, pkey=0xFFFF)),
    "resolve by GID, no pkey": message(path(dgid=GID2, pkey=0xFFFF)),
    "resolve by LID, no pkey, peer only in default partition": message(path(dlid=13, pkey=0xFFFF)),
    "SA query by LID": message(path(QUERY_SA, dlid=12, slid=11, pkey=0xFFFF)),
    "no SM: SA query": message(path(QUERY_SA, dlid=12, slid=11, pkey=0xFFFF)),
    "error: SA query for unknown LID": message(path(QUERY_SA, dlid=99, slid=11, pkey=0xFFFF)),
    "ib_acme -f l -d 12": message(path(dlid=12, pkey=0xFFFF)),
    f"ib_acme -f g -d {GID2}": message(path(dgid=GID2, pkey=0xFFFF)),
}

# C refuses these or hangs up. The statuses of our replies:
OURS_ALONE = {
    "error: name without source": [Status.SUCCESS],
    "error: no IP route to destination": [Status.ESRCADDR],
    "error: unknown version": [Status.EINVAL],
    "error: unknown opcode": [Status.EINVAL],
    "error: length longer than message": [],  # the rest may still come
    "error: two requests in one write": [Status.SUCCESS, Status.SUCCESS],
    "perf query, endpoint 2": [Status.SUCCESS],
}


def start(lab, daemon, scenario):
    acm_routes = scenario == "routes_without_the_sa"
    options = OPTIONS + "route_prot acm\nmin_mtu 1024\n" * acm_routes
    groups = 1 + acm_routes
    lab.start_c("host2", options, "host2-blue ibsim0 1 8002\n", 2 * groups)
    lab.start_c("host3", options, groups=groups)
    blue = "host1-blue ibsim0 1 8002\n"
    if daemon == "C":
        lab.start_c("host1", options, blue, 2 * groups)
    else:
        lab.start_ours("host1", f"{options}sa_transport {daemon}\n", blue, 2 * groups)


def datagrams(wire, daemon):
    packets, asked = wire.sent("host1"), set()
    for packet in packets:
        mad = bytearray(packet["payload"])
        if packet["dest_qp"] == MULTICAST_QPN and daemon != "C":
            if packet["payload"][8:16] in asked:  # our retries have our QP number and LID
                tag = slice(SOURCE_TAG.start - 3, SOURCE_TAG.stop)
                assert mad[tag] == packet["src_qp"].to_bytes(3, "big") + (11).to_bytes(2, "big")
                mad[tag] = bytes(5)
            asked.add(packet["payload"][8:16])
        packet["payload"] = (mad[:8] + mad[16:]).hex(" ", -8)
        del packet["time"], packet["src_qp"]
        if packet["dest_qp"] == MULTICAST_QPN:
            del packet["dlid"]  # `to` shows whom it reached
        elif packet["dest_qp"] != 1:
            del packet["dest_qp"]
    return packets


def comparable(request, reply):
    """Without the transaction ID and the reply bit, which C often forgets."""
    body = "the request's" if reply[16:] == request[16:] != b"" else reply[16:].hex(" ", -8)
    if reply[1] & 0x7F == Opcode.PERF_QUERY:  # `compare` sees to the two counters of routes
        body = len(reply), reply[16:56].hex(" ", -8)
    return (reply[:1] + bytes([reply[1] | 0x80]) + reply[2:8]).hex(" "), body


def finish_lookup(lab, wire, exchange):
    """Let the lookup behind a NODELAY request end: the SA's replies are handled in order."""
    queries = sum(line["host"] == "host1" for line in exchange["fabric"])
    wait_for(lambda: len(wire.sent("host1")) >= queries)
    with raw_client(lab, "host1") as client:
        ask(client, REQUESTS["SA query by GID"])


def replay(daemon, scenario):
    """For each step: the replies, what host1 sent, and the counters afterwards."""
    steps = {}
    with Lab(*record.LAB_OPTIONS) as lab:
        wire = Wire(lab)
        start(lab, daemon, scenario)
        steps["joins"] = sorted(datagrams(wire, daemon), key=str)
        for exchange in SCENARIOS[scenario]["exchanges"]:
            name, wire, replies = exchange["name"], Wire(lab), []
            if name.startswith("SM returns"):
                lab("sm", "start")
                lab.wait_for_joins(host1=4, host2=4, host3=2)
            elif name == "no SM: resolve by name, cached":
                lab("sm", "stop")
            # C times out on that LID, whose route we have from the lookup by name.
            if name in (*OURS_ALONE, "no SM: resolve by LID") or "messages" not in exchange:
                continue
            for captured in exchange["messages"]:
                request = bytes.fromhex(captured["request"])
                if daemon == "C":
                    request = SAID_TO_C.get(name, request)
                with raw_client(lab, "host1") as client:
                    reply = ask(client, request)
                assert reply[8:16] == request[8:16]
                assert daemon == "C" or reply[1] & 0x80
                replies.append(comparable(request, reply))
            if name in ("no delay, not cached", "getroute -n 192.0.2.2"):
                finish_lookup(lab, wire, exchange)
            counts = [counters(lab, "host1", whose) for whose in (0, "host1", "host1-blue")]
            steps[name] = {"replies": replies, "sent": datagrams(wire, daemon), "counters": counts}
    return steps


def compare(name, ours, theirs):
    """Where we have the peer's route already, we count a hit in place of C's path query."""
    assert ours["replies"] == theirs["replies"], name
    sent = [each for each in ours["sent"] if attribute(each) != CLASS_PORT_INFO]
    if (
        "by LID" in name and sent and sent != theirs["sent"]
    ):  # we have heard its GID, and ask by that
        assert [attribute(each) for each in sent + theirs["sent"]] == [PATH_RECORD] * 2, name
        sent = theirs["sent"]
    spared = [each for each in theirs["sent"] if each not in sent]
    assert sent == [each for each in theirs["sent"] if each not in spared], name
    assert all(attribute(each) == PATH_RECORD for each in spared), name
    for mine, c in zip(ours["counters"], theirs["counters"]):
        fewer = c.route_query - mine.route_query
        assert fewer >= 0, name
        assert mine == c._replace(
            route_query=mine.route_query, route_cache=c.route_cache + fewer
        ), name


def attribute(packet):
    return packet["payload"].split()[1][:4] if packet.get("dest_qp") == 1 else None


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_same_requests_have_the_same_effects(scenario):
    with ThreadPoolExecutor(3) as pool:  # most of the time goes on waiting for time-outs
        theirs, *ours = pool.map(replay, ["C", "verbs", "umad"], [scenario] * 3)
    assert any(step["sent"] for name, step in theirs.items() if name != "joins")
    for steps in ours:
        assert list(steps) == list(theirs)
        for name, step in steps.items():
            if name == "joins":
                assert step == theirs[name]
            else:
                compare(name, step, theirs[name])


def test_requests_that_c_turns_away(make_lab):
    lab = make_lab(*record.LAB_OPTIONS)
    start(lab, "verbs", "hand_made_requests")
    for name, statuses in OURS_ALONE.items():
        with raw_client(lab, "host1") as client:
            client.sendall(REQUESTS[name])
            assert [read_reply(client)[2] for _ in statuses] == statuses, name
            if not statuses:
                assert ask(client, record.dst("host2"))[2] == Status.SUCCESS
