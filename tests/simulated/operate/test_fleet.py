"""`acme doctor -S` and `acme status -S` over TCP, against daemons on a simulated subnet."""

import contextlib
import functools
import json
import socket
import types

import attrs
import pytest
import trio

from ib_acme import cli
from ib_acme.doctor import endpoints
from ib_acme.doctor import main as doctor
from ib_acme.doctor.peer import Timeouts
from ibacm import __version__
from ibacm.admin.node_schema import Question
from ibacm.admin.remote import NodeQueries
from ibacm.daemon import Sockets
from ibacm.simulate.simulation import service_address
from libacm import wire
from libacm.addresses import Address
from libacm.wire import Status
from tests.cluster import named, open_cluster
from tests.simulated.operate.desk import Ran


class Fleet:
    def __init__(self, cluster, clock, cleanup, capsys):
        self.cluster = cluster
        self._clock = clock
        self._cleanup = cleanup
        self._capsys = capsys
        self._port = 0

    async def add(self, count=1, pkeys=(0xFFFF,), rails=(1,), lacking=None, **options):
        for _ in range(count):
            node = self.cluster.add(pkeys, rails)
            if lacking is not None:
                node.remove_rail(lacking)
            address = service_address(len(self.cluster.nodes)), self._port
            listener = self._cleanup.enter_context(socket.create_server(address))
            self._port = listener.getsockname()[1]
            await node.start(sockets=Sockets([listener]), **{"announce": False, **options})
        return self.cluster.nodes[-count:]

    async def acme(self, *argv):
        await trio.sleep(1)  # the status is reused for a moment
        self.cluster.packets.clear()
        hosts = f"127.61.25.[1-{len(self.cluster.nodes)}]:{self._port}"
        main = functools.partial(cli.main, ["-S", hosts, "--timeout", "600", *argv])
        return Ran(await trio.to_thread.run_sync(main), *self._capsys.readouterr())

    async def doctor(self, *argv):
        """The rows, as (the hosts' numbers, the title, the detail)."""
        ran = await self.acme("doctor", *argv, "--json")
        self.pairs = ran.json["pairs"]
        assert (ran.status, ran.err) == (0 if ran.json["ok"] else 1, "")
        return [
            ([_number(host) for host in row["hosts"]], row["title"] or "ok", row["detail"])
            for row in ran.json["findings"]
        ]


def _number(host):
    return int(host.split(":")[0].split(".")[-1]) if host.startswith("127.") else host


@pytest.fixture
async def fleet(mock_clock, capsys):
    """The daemons' time runs on whenever they are idle. acme's is real, and has ample limits."""
    mock_clock.autojump_threshold = 0.002
    with contextlib.ExitStack() as cleanup:
        async with open_cluster() as cluster:
            yield Fleet(cluster, mock_clock, cleanup, capsys)


def ask(node, question, *entries):
    body = b"".join(wire.ENTRY.encode(each) for each in entries)
    request = wire.message(wire.Opcode.NODE_QUERY, body, tid=b"", data=bytes([question]))
    return NodeQueries(node.daemon.resolver).answer(request)


async def test_pairs_and_multicasts_do_not_grow_with_the_square(fleet, mock_clock):
    await fleet.add(60)
    for destination, most_pairs in [(), 60], [("host7",), 60], [("host[1-60]",), 256]:
        assert await fleet.doctor(*destination) == [([*range(1, 61)], "ok", "")]
        assert 60 <= fleet.pairs <= most_pairs
        nodes = fleet.cluster.nodes
        assert 0 < sum(len(node.address_requests()) for node in nodes) <= 32
        assert all(node.path_queries() for node in nodes)


async def test_the_rows_are_folded_and_the_root_cause_comes_first(fleet, mock_clock):
    nodes = await fleet.add(5)
    await fleet.add(min_mtu=1024)
    nodes[2].change(active=False)
    ran = await fleet.acme("doctor")
    rows = [line.split(None, 1) for line in ran.out.splitlines()]
    assert [hosts.split(":")[0] for hosts, _ in rows] == [
        *["127.61.25.[1-2,4-5]", "127.61.25.3", "127.61.25.6"]
    ]
    assert [text for _, text in rows[:2]] == [
        *["ok", "port down: ibsim0 port 1 has no link. Check its cable"]
    ]
    assert (ran.status, rows[2][1][:22]) == (1, "group: it is in group ")


async def test_a_dead_sm_is_one_finding(fleet, mock_clock):
    await fleet.add(4)
    fleet.cluster.subnet.sa.is_running = False
    await fleet.add()  # it cannot join its group
    assert await fleet.doctor() == [
        ([1, 2, 3, 4, 5], "SM down", "the subnet manager at LID 1 answers no node")
    ]


@pytest.mark.parametrize("cabled", [1, 2])
async def test_a_port_that_was_never_used_is_needed_if_most_nodes_use_theirs(
    fleet, mock_clock, cabled
):
    for index, node in enumerate(await fleet.add(3)):
        adapter = node.machine.add_adapter("ibsim1", node.lid << 32)
        port = node.machine.add_port(adapter, node.lid << 32 | 1, node.lid + 100)
        fleet.cluster.subnet.change(port, active=index < cabled)
    faults = [([3], "port down", "ibsim1 port 1 has no link")] if cabled == 2 else []
    assert (await fleet.doctor())[1:] == faults


GPU = 3, 1  # ibsim0 to ibsim2 on the compute subnet, and ibsim3 on the storage subnet


async def test_nodes_of_several_kinds_are_paired_by_subnet(fleet, mock_clock):
    await fleet.add(3, rails=GPU)
    await fleet.add(rails=(1,))
    await fleet.add(2, rails=(0, 1))
    assert await fleet.doctor() == [([*range(1, 7)], "ok", "")]
    assert fleet.pairs == 4 * 3 + 2 * 3 * 2 + 5 * 4  # rail 0, rails 1 and 2, and storage


@pytest.mark.parametrize("since_boot", [False, True])
async def test_a_lost_adapter_is_blamed_on_its_node(fleet, mock_clock, since_boot):
    await fleet.add(4, rails=GPU)
    if since_boot:
        await fleet.add(rails=GPU, lacking=1)
    else:
        (await fleet.add(rails=GPU))[0].remove_rail(1)
    why = "other nodes use" if since_boot else "was in use"
    assert await fleet.doctor() == [
        ([1, 2, 3, 4], "ok", ""),
        ([5], "adapter missing", f"it lacks the adapter ibsim1, which {why}"),
    ]


async def test_a_slow_link_a_cable_and_a_subnet_are_all_named(fleet, mock_clock):
    nodes = await fleet.add(4, rails=GPU, min_rate=2)
    nodes[0].change_rail(2, rate=2)
    slow = [1], "port", "ibsim2 port 1 runs at 2.5 Gb/s, but on other nodes at 10"
    healthy, (hosts, title, detail) = await fleet.doctor()
    assert (healthy, (hosts, title, detail.partition(";")[0])) == (([1, 2, 3, 4], "ok", ""), slow)

    nodes[1].change_rail(1, active=False)
    cable = [2], "port down", "ibsim1 port 1 has no link"
    fleet.cluster.subnets[1].sa.is_running = False
    no_sm = [1, 2, 3, 4], "SM down", "the subnet manager of ibsim3 port 1 answers no node"
    assert (await fleet.doctor())[:-1] == [no_sm, cable]
    for node in nodes:
        node.change_rail(3, active=False)
    no_link = [1, 2, 3, 4], "subnet down", "no node has a link on ibsim3 port 1"
    assert (await fleet.doctor())[:-1] == [no_link, cable]


async def test_an_observing_daemon_and_an_older_one_are_noted(fleet, mock_clock, monkeypatch):
    await fleet.add(observe=True)
    await fleet.add(2)
    collect = NodeQueries._collect

    def older_on_host3(self):
        status = collect(self)
        return attrs.evolve(status, version="0.1.9") if status.ports[0].lid == 13 else status

    monkeypatch.setattr(NodeQueries, "_collect", older_on_host3)
    healthy, observing, older = await fleet.doctor()
    assert (healthy, observing[:2], older[:2]) == (
        ([1, 2, 3], "ok", ""),
        ([1], "mode"),
        ([3], "version"),
    )
    assert older[2].startswith(f"it runs ibacm 0.1.9, and other nodes {__version__};")


async def test_after_a_mismatch_a_node_is_not_ok(fleet, mock_clock, monkeypatch):
    monkeypatch.setattr(endpoints, "time", types.SimpleNamespace(time=lambda: 1e9))
    await fleet.add(3)
    await fleet.doctor()
    fleet.cluster.subnet.sa.service_level = lambda query: 3
    assert [row[:2] for row in await fleet.doctor()] == [([1, 2, 3], "wrong path")]
    assert [row[:2] for row in await fleet.doctor()] == [([1, 2, 3], "audit")]


async def test_limited_members_are_no_fault_where_they_need_not_talk(fleet, mock_clock):
    await fleet.add(2, pkeys=(0x7FFF,))
    await fleet.add()
    assert [row[:2] for row in await fleet.doctor()] == [([3], "ok"), ([1, 2], "limited members")]
    assert await fleet.doctor("host3") == [([1, 2, 3], "ok", "")]
    hosts, title, detail = (await fleet.doctor("host2"))[1]
    assert (hosts, title) == ([1], "limited members") and "and host2 are both" in detail


async def test_a_moved_name_is_found_without_dest_and_corrected(fleet, mock_clock):
    first, second, third = await fleet.add(3)
    await second.reload(addresses=named("host2", "service"))
    assert (await first.path("service")).dlid == second.lid
    await second.reload(addresses=named("host2"))
    await third.reload(addresses=named("host3", "service"))
    assert (await first.path("service")).dlid == second.lid
    assert (await fleet.doctor())[1][:2] == ([1], "address moved")
    assert (await first.path("service")).dlid == third.lid
    assert await fleet.doctor() == [([1, 2, 3], "ok", "")]


async def test_a_destination_that_nobody_has_is_reported_once(fleet, mock_clock):
    await fleet.add(40)
    assert await fleet.doctor("host2,absent") == [
        ([*range(1, 41)], "ok", ""),
        (["absent"], "no answer", "nobody answers for absent"),
    ]


async def test_paths_are_not_checked_past_the_time_out(fleet, mock_clock, monkeypatch):
    await fleet.add(2)
    monkeypatch.setattr(doctor, "timeouts_within", lambda _: Timeouts(600, 600, 600, total=0))
    assert await fleet.doctor("absent[1-3]") == [
        ([1, 2], "not checked", "the time ran out before the path to absent[1-3] was checked")
    ]
    assert fleet.pairs == 0


async def test_without_multicast_no_group_is_demanded(fleet, mock_clock):
    await fleet.add(3, addr_prot="none")
    assert await fleet.doctor() == [([1, 2, 3], "ok", "")]
    assert fleet.pairs == 6
    assert "addr_prot none, and host2 is in neither" in (await fleet.doctor("host2"))[1][2]


async def test_the_first_release_refuses_node_queries(fleet, mock_clock, monkeypatch):
    await fleet.add(2)
    monkeypatch.setattr(NodeQueries, "answer", lambda *_: (Status.EINVAL, b""))
    await fleet.add()
    ours, (hosts, title, detail) = await fleet.doctor()
    assert (ours, hosts, title, fleet.pairs) == (([1, 2], "ok", ""), [3], "ok", 6)
    assert "0.1.0" in detail
    versions = [each["version"] for each in (await fleet.acme("status", "--json")).json]
    assert versions == [__version__, __version__, "0.1.0"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('"ibsim0"', r'"\u001b[2J\n\u0001"').replace("true", "false"),
        lambda text: text.replace('"host2"', r'"\u001b]0;x\u0007","","\ud800"'),
        lambda text: text.replace('"version":"', r'"version":"\u001b[31m\n'),
        lambda text: text.replace('"fe80::', r'"\u001b'),
        lambda text: text.replace('"pkey":65535', '"pkey":-1'),
        lambda text: text.replace('"pkey":65535', '"pkey":"full"'),
        lambda text: text.replace('"addresses":[', '"addresses":[],"x":['),
        lambda text: text[:-9],
        lambda text: "[" * 60_000,
    ],
)
async def test_what_a_daemon_sends_stays_text(fleet, mock_clock, monkeypatch, edit):
    await fleet.add()
    answer = NodeQueries.answer

    def edited(self, request):
        status, body = answer(self, request)
        return status, edit(body.decode()).encode()

    monkeypatch.setattr(NodeQueries, "answer", edited)
    await fleet.add()
    for command in "doctor", "status":
        ran = await fleet.acme(command)
        lines = ran.out.split("\n")[:-1]
        assert all(line.isprintable() and line.startswith(("127.61.", "HOST")) for line in lines)
        assert (ran.status in (0, 1), ran.err) == (True, "")


async def test_a_node_query_sends_nothing_and_changes_nothing(fleet, mock_clock):
    node, peer = await fleet.add(2)
    await node.path("host2")
    fleet.cluster.packets.clear()
    before = node.counters
    entries = [wire.Entry.of(wire.DESTINATION, Address.of(name)) for name in ("host2", "absent")]
    known, unknown = json.loads(ask(node, Question.CACHE, *entries)[1])["addresses"]
    assert (known["gid"], known["route_origin"], unknown["gid"]) == (peer.gid, "SA", None)
    assert set(json.loads(ask(node, Question.STATUS)[1])) == {
        *["version", "uptime_seconds", "counters", "options", "ports", "links", "endpoints"],
        *["unserved_addresses", "truncated", "missing_ports", "observing", "usage"],
    }
    for bad in [9], [Question.CACHE], [Question.CACHE, wire.Entry(wire.DESTINATION, 99, b"")]:
        assert ask(node, *bad) == (Status.EINVAL, b"")
    await trio.sleep(10)
    assert (node.sent(), node.counters) == ([], before)


async def test_a_status_too_long_for_one_reply_is_cut(fleet, mock_clock):
    await fleet.add(addresses=named(*(f"{number:064}" for number in range(2000))))
    ((status,),) = [(await fleet.acme("status", "--json")).json]
    assert status["truncated"] and 100 < len(status["endpoints"][0]["addresses"]) < 1024
