"""acme's status, cache, reload, metrics and doctor, as a user types them."""

import math
import re
import socket
import sys

import attrs
import pytest

from ib_acme import cli
from ib_acme.commands import warm
from ib_acme.doctor.path import differences
from ibacm import __version__
from ibacm.base.limits import Limits
from libacm import connection
from libacm.addresses import Gid
from libacm.path import PathRecord
from tests.cluster import named
from tests.simulated.operate.desk import preloaded, samples

COMMANDS = [
    *["status", "cache list", "cache warm host1", "metrics"],
    *["cache flush", "cache recheck", "cache fetch", "reload", "hosts"],
]


@pytest.mark.parametrize("command", [*COMMANDS, "cache", "doctor"])
def test_help_has_an_example_and_the_exit_statuses(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    statuses, examples = capsys.readouterr().out.split("examples:")
    assert "exit status:" in statuses
    assert max(map(len, (statuses + examples).splitlines())) <= 80
    assert f"acme {' '.join(command.split()[:2])}" in examples


async def test_each_gives_json_and_colour_only_on_a_terminal(desk, mock_clock, monkeypatch):
    await desk.open()
    for command in COMMANDS:
        assert "\x1b" not in (await desk.acme(*command.split())).out
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[32mREADY" in (await desk.acme("cache", "list")).out
    for command in COMMANDS:
        for argv in [*command.split(), "--json"], ["-j", *command.split()]:
            ran = await desk.acme(*argv)
            assert (ran.status, bool(ran.json), ran.err) == (0, True, "")


@pytest.mark.parametrize("command", COMMANDS)
async def test_each_says_why_it_cannot_work(desk, mock_clock, command):
    absent = await desk.acme(*command.split())
    assert (absent.status, "is ibacm running?" in absent.err) == (3, True)
    assert absent.out.endswith("ibacm_up 0.0\n") == (command == "metrics")
    await desk.open(control=False)
    contained = await desk.acme(*command.split(), "--json")
    assert (contained.status, contained.json["ok"]) == (3, False)
    assert "answers, but this command needs its control socket" in contained.err
    with socket.create_server(desk.control, family=socket.AF_UNIX):
        stuck = await desk.acme(*command.split(), "--timeout", "0.02")
    assert (stuck.status, "has not answered" in stuck.err) == (3, True)


async def test_another_node_is_never_taken_for_this_one(desk, mock_clock):
    ran = await desk.acme("-S", "node7.invalid", "cache", "flush")
    assert (ran.status, "run it on node7.invalid itself" in ran.err) == (3, True)


async def test_a_local_tcp_port_must_be_the_daemons_own(desk, mock_clock, monkeypatch):
    await desk.open(hosts=preloaded(1))
    monkeypatch.setattr("ib_acme.control.LOCAL_SOCKETS", [desk.service])
    ran = await desk.acme("-S", "localhost:7000", "cache", "flush")
    assert (ran.status, set(await desk.rows())) == (3, {"node0"})
    assert (await desk.acme("-S", "localhost", "cache", "flush")).out.startswith("flushed 1 entry")


async def test_other_users_may_read_and_warm_but_nothing_else(desk, mock_clock, become):
    await desk.open()
    become(123_456)
    statuses = [(await desk.acme(*command.split())).status for command in COMMANDS]
    assert statuses == [0, 0, 0, 0, 4, 4, 4, 4, 4]


async def test_status_shows_it_all(desk, mock_clock):
    host = await desk.open(retries=1)
    await desk.cluster.add().start()
    for destination in "host2", "host2", "host2", 99:
        await host.ask(destination)
    mock_clock.jump(2 * 3600)
    text = (await desk.acme("status")).out
    for expected in [
        rf"ibacm {__version__}, PID \d+, up 2h0",
        rf"listeners +{desk.service}, http://127.0.0.1:{desk.metrics_port}/metrics",
        "options +retries 1\n",
        "clients +0\n",
        "hit rate +50.0%",
        r"lookups +1 found, in [\d.]+ m?s on average.*\n +1 failed",
        "ibsim0 port 1 P_Key 0xffff\n +port +LID 11, GID fe80::200:0:0:101, SM at LID 1\n",
        "addresses +host1, 192.0.2.1, 2001:db8::1\n",
        "group +ff15:4001:ffff:3:400::, MLID 0xc000\n",
        "entries +4 READY\n",
        "Last errors\n.*cannot resolve LID 99",
    ]:
        assert re.search(expected, text), text


async def test_status_of_a_node_whose_port_is_down(desk, mock_clock):
    (await desk.open()).change(active=False)
    text = (await desk.acme("status")).out
    assert "No endpoint" in text
    assert "ibsim0 port 1 is not active" in text


async def test_list_shows_state_path_age_hits_and_origin(desk, mock_clock):
    host = await desk.open(negative_timeout=600)
    await desk.cluster.add().start()
    for destination in "host2", "host2", PathRecord(dlid=12, qos_class=5), 99:
        await host.ask(destination)
    text = re.sub(r" \d+s ", " AGE ", re.sub(" +", " ", (await desk.acme("cache", "list")).out))
    assert text.splitlines() == [
        "DESTINATION STATE GID LID SL MTU GB/S AGE HITS ORIGIN",
        "host1 READY fe80::200:0:0:101 11 0 2048 10 AGE 0 local",
        "host2 READY fe80::200:0:0:201 12 0 2048 10 AGE 1 peer, SA",
        "192.0.2.1 READY fe80::200:0:0:101 11 0 2048 10 AGE 0 local",
        "2001:db8::1 READY fe80::200:0:0:101 11 0 2048 10 AGE 0 local",
        "12(qos_class=5) READY fe80::200:0:0:201 12 0 2048 10 AGE 0 SA",
        "99 FAILED - - - - - - 0 no path",
    ]


async def test_list_takes_a_pattern_a_node_set_or_a_name_with_an_ip(desk, mock_clock, name_service):
    await desk.open(hosts=preloaded(13))
    name_service["login"] = "192.0.2.1"
    for glob, expected in {
        "NODE1*": ["node1", "node10", "node11", "node12"],
        "node[23]": ["node2", "node3"],
        "node[9-11]": ["node9", "node10", "node11"],
        "host?,*db8*": ["host1", "2001:db8::1"],
        "login": ["192.0.2.1"],
        "11": ["host1", "192.0.2.1", "2001:db8::1"],
        "fe80::200:0:0:101": ["host1", "192.0.2.1", "2001:db8::1"],
        "99999,node2": ["node2"],
        "node[": [],
        "x" * 100: [],
    }.items():
        listed = (await desk.acme("cache", "list", glob, "--json")).json
        assert [entry["destination"] for entry in listed] == expected


async def test_a_peers_text_stays_text(desk, mock_clock):
    host = await desk.open()
    evil = 'a\x1b[2m\n"b'
    peer = await desk.cluster.add().start(addresses=named(evil))
    await peer.path("host1")
    host.daemon.context.report(evil)
    for argv in ["cache", "list"], ["status"]:
        text = (await desk.acme(*argv)).out
        assert r'a\x1b[2m\n"b' in text
        assert "\x1b" not in text


async def test_two_partitions_stay_apart(desk, mock_clock):
    node = desk.cluster.add(pkeys=(0xFFFF, 0x8002))
    await desk.open(node, addresses=named("main") + named("other", pkey=0x8002))
    rows = [line.split() for line in (await desk.acme("cache", "list", "[mo]*")).out.splitlines()]
    assert [(row[0], row[-1]) for row in rows[1:]] == [
        ("other", "ibsim0/1/0x8002"),
        ("main", "ibsim0/1/0xffff"),
    ]
    assert (await desk.acme("cache", "warm", "other", "-s", "other")).status == 0
    found = samples((await desk.acme("metrics")).out)
    counts = [found["ibacm_resolve_total", pkey, "1", "ibsim0"] for pkey in ("0x8002", "0xffff")]
    assert counts == [1, 0]


async def test_flush_takes_node_sets_ips_and_gids(desk, mock_clock, name_service):
    host = await desk.open(hosts=preloaded(1000))
    peers = await desk.cluster.start_hosts(2)
    name_service["host2"] = "192.0.2.2"
    for destination in "host2", "192.0.2.2", "host3":
        await host.path(destination)
    ran = await desk.acme("cache", "flush", "node[1-999]", "host2", peers[1].gid)
    assert (
        ran.out == "flushed 1,002 entries\n`acme reload` brings back the 999 that came from files\n"
    )
    assert set(await desk.rows()) == {"node0"}
    for mistake in "", "node[", "70000", "x" * 65:
        assert (await desk.acme("cache", "flush", mistake)).status == 2
    assert set(await desk.rows()) == {"node0"}


async def test_flush_takes_the_patterns_that_list_does(desk, mock_clock):
    await desk.open(hosts=preloaded(12))
    assert (await desk.acme("cache", "flush", "gpu*")).out == "flushed 0 entries\n"
    assert (await desk.acme("cache", "flush", "NODE1*", "node[2-8]")).out.startswith("flushed 10 ")
    assert set(await desk.rows()) == {"node0", "node9"}


async def test_a_pattern_that_matches_a_gid_flushes_no_name(desk, mock_clock, become):
    host = await desk.open()
    peer = await desk.cluster.add().start()
    for destination in "host2", peer.gid, 12:
        await host.path(destination)
    assert (await desk.acme("cache", "flush", "f*")).out == "flushed 1 entry\n"
    become(123_456)
    assert (await desk.acme("cache", "flush", "*")).status == 4
    assert set(await desk.rows()) == {"host2"}  # the route has gone, and so the row of its LID


async def test_a_recheck_keeps_the_hosts_file_and_has_each_route_asked_for_again(desk, mock_clock):
    host = await desk.open(
        hosts={"listed": Gid("fe80::200:0:0:201")}, route_prefetch="yes", prefetch_spread=10**6
    )
    desk.cluster.add()
    await host.path("listed")
    desk.cluster.subnet.sa.service_level = lambda query: 4
    assert re.search(
        "checked on its next use; next table in ", (await desk.acme("cache", "recheck")).out
    )
    (endpoint,) = (await desk.acme("cache", "recheck", "--json")).json["endpoints"]
    assert endpoint["next_fetch_seconds"] > 0 and len(host.path_queries()) == 1
    assert ((await host.path("listed")).sl, host.address_requests()) == (4, [])


async def test_status_and_metrics_count_a_mismatch_that_acme_v_finds(desk, mock_clock):
    host = await desk.open()
    await host.path(desk.cluster.add().lid)
    desk.cluster.subnet.sa.service_level = lambda query: 4
    await desk.acme("-f", "l", "-d", "12", "-v")
    assert re.search("audits +1, with 1 mismatch ", (await desk.acme("status")).out)
    metrics = samples((await desk.acme("metrics")).out)
    assert metrics["ibacm_audit_mismatches_total", "0xffff", "1", "ibsim0"] == 1


async def test_a_repeated_request_is_looked_up_again_after_a_flush(desk, mock_clock):
    host = await desk.open()
    await desk.cluster.add().start()
    for queries in 1, 2:
        assert (await desk.acme("-f", "n", "-d", "host2", "-C", "3")).status == 0
        assert len(host.path_queries()) == queries
        await desk.acme("cache", "flush")


async def test_warm_asks_as_jobs_will_and_folds_the_failures(desk, mock_clock, name_service):
    gone = [desk.cluster.add() for _ in range(7)][-3:]
    hosts = {node.name: node.gid for node in gone}
    await desk.open(desk.cluster.nodes[0], hosts=hosts)
    for node in desk.cluster.nodes[1:3]:
        await node.start()
    for node in gone:
        node.change(active=False)
    mock_clock.rate = 1
    name_service.update(host1="127.0.1.1", host2="192.0.2.2", host4="198.51.100.4")
    ran = await desk.acme("cache", "warm", "host[1-7]", "host2")
    assert ran.status == 1
    assert re.match(r"warmed 3 of 7 hosts in [\d.]+ s\nfailed: host\[4-7\]\n", ran.out)
    assert "  host4: no address here to reach it from\n  host[5-7]: no path\n" in ran.out
    ready = {name for name, state in (await desk.states()).items() if state == "READY"}
    assert ready == {"192.0.2.2", "host3"}
    assert (await desk.acme("cache", "warm", "host[2-5]", "-j")).json["failed"] == "host[4-5]"


async def test_warm_is_paced_and_shows_progress(desk, mock_clock, monkeypatch):
    first, *others = (desk.cluster.add() for _ in range(400))
    host = await desk.open(first, hosts={n.name: n.gid for n in others})
    desk.cluster.subnet.delay, mock_clock.rate = lambda: 0.001, 1
    under_way = []
    desk.cluster.lose = lambda packet: under_way.append(len(host.endpoints[0].lookups.active))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ran = await desk.acme("cache", "warm", "host[2-400]")
    assert (ran.status, "warming" in ran.err, "/399" in ran.err) == (0, True, True)
    assert 1 < max(under_way) <= 256


async def test_warm_does_not_wait_for_one_silent_host_before_asking_for_the_rest(
    desk, mock_clock, monkeypatch
):
    monkeypatch.setattr(connection, "_PROBE_TIMEOUT", 600)
    host = await desk.open(retries=0, resolve_depth=2)
    under_way = []

    def time_out_once_both_are_asked(packet):
        under_way.append(len(host.endpoints[0].lookups.active))
        if under_way[-1] == 2:
            mock_clock.autojump_threshold = 0

    desk.cluster.lose = time_out_once_both_are_asked
    assert (await desk.acme("cache", "warm", "silent[1-2]")).status == 1
    assert max(under_way) == 2


async def test_warm_comes_back_for_what_a_busy_daemon_refused(desk, mock_clock, monkeypatch):
    await desk.open(limits=Limits(lookups=1))
    await desk.cluster.start_hosts(3)
    monkeypatch.setattr(warm, "_PAUSES", (0, 0, 0))
    desk.cluster.subnet.delay, mock_clock.rate = lambda: 0.02, 1
    assert (await desk.acme("cache", "warm", "12,13,14")).status == 0


async def test_metrics_are_those_of_the_listener_and_count_right(desk, mock_clock):
    host = await desk.open(timeout=1, retries=1, negative_timeout=600)
    mock_clock.autojump_threshold = 0
    for destination in "host1", "host1", "nobody", "198.51.100.1":
        await host.ask(destination)
    mock_clock.autojump_threshold = math.inf
    host.daemon.context.drop("malformed", 5)
    host.statistics.stale_answers = 6
    text = (await desk.acme("metrics")).out
    assert text == (await desk.scrape())[1]
    found, here = samples(text), ("0xffff", "1", "ibsim0")
    expected = {
        ("ibacm_up",): 1,
        ("ibacm_clients",): 0,
        ("ibacm_resolve_total", *here): 3,
        ("ibacm_daemon_resolve_total",): 4,
        ("ibacm_error_total", *here): 1,
        ("ibacm_daemon_error_total",): 2,
        ("ibacm_route_cache_total", *here): 2,
        ("ibacm_addr_query_total", *here): 1,
        ("ibacm_cache_entries", "0xffff", "1", "ibsim0", "ready"): 3,
        ("ibacm_cache_entries", "0xffff", "1", "failed", "ibsim0"): 1,
        ("ibacm_group_joined", *here): 1,
        ("ibacm_retries_total", "address"): 1,
        ("ibacm_timeouts_total", "address"): 1,
        ("ibacm_drops_total", "malformed"): 1,
        ("ibacm_stale_answers_total",): 6,
        ("ibacm_lookup_duration_seconds_count", "failed"): 1,
        ("ibacm_lookup_duration_seconds_bucket", "0.001", "failed"): 0,
        ("ibacm_lookup_duration_seconds_bucket", "+Inf", "failed"): 1,
    }
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("change", "lmc", "from_group", "expected"),
    [
        ({"mtu": 3, "rate": 5}, 0, False, []),
        ({"dlid": 13}, 0, False, ["LID 13 where the SA says 12"]),
        ({"dlid": 13, "sl": 1}, 2, False, []),
        ({"sl": 1}, 0, False, ["SL 1 where the SA says 0"]),
        ({"sl": 1}, 0, True, []),
        ({"mtu": 5}, 0, True, ["MTU 4096 where the SA says 2048"]),
        ({"rate": 7}, 0, False, ["40 Gb/s where the SA says 10"]),
    ],
)
def test_doctor_minds_only_differences_that_hurt(change, lmc, from_group, expected):
    current = PathRecord(dlid=12, mtu=4, rate=3)
    assert differences(attrs.evolve(current, **change), current, lmc, from_group) == expected
