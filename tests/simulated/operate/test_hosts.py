"""`acme hosts`, and `acme cache warm` on a cluster whose IPoIB names are not its host names."""

import pytest
import trio.testing

from ib_acme import cli
from ib_acme.commands import hosts, warm
from ib_acme.hosts.destinations import apply_template
from ibacm.config.hosts import read_hosts
from ibacm.config.lines import Report
from tests.cluster import packed_hosts


@pytest.fixture(autouse=True)
def same_name_service(monkeypatch, name_service):
    monkeypatch.setattr(hosts, "addresses_of", lambda names, timeout: name_service)


def describe(node, text):
    node.port.adapter.description = text
    return node


async def test_the_daemon_loads_what_it_prints(desk, mock_clock, name_service, tmp_path):
    await desk.open()
    nodes = [desk.cluster.nodes[0], *(desk.cluster.add() for _ in range(10))]
    name_service.update({f"host{number}-ib": f"192.0.2.{number}" for number in range(1, 8)})
    name_service.update({"host8-ib": "127.0.1.1", "host9-ib": "192.0.2.7"})
    ran = await desk.acme("hosts", "--name", "{}-ib")
    assert (ran.status, ran.err) == (0, "acme: no IP address of its own for host[7-11]-ib\n")
    lines = ran.out.splitlines()
    assert lines[:2] == ["host1 fe80::200:0:0:101", "192.0.2.1 fe80::200:0:0:101"]
    assert lines[-1] == "host11 fe80::200:0:0:b01"
    (tmp_path / "hosts").write_text(ran.out)
    report = Report(str(tmp_path / "hosts"))
    ips = {f"192.0.2.{number}": node.gid for number, node in enumerate(nodes[:6], 1)}
    assert read_hosts(report) == packed_hosts({**{n.name: n.gid for n in nodes}, **ips})
    assert not report.problems


@pytest.mark.parametrize(
    ("description", "host"),
    [
        ("node7 mlx5_0", "node7"),
        ("gpu-01.example.com ibp59s0", "gpu-01.example.com"),
        ("node7 HCA-1", "node7"),
        ("node7", "node7"),
        ("gb1 ibP2p3s0", "gb1"),
        ("gb1 ibP16p3s0f1v2", "gb1"),
        ("node7 ibs1f0", "node7"),
        ("node7 ibx0002c90300001234", "node7"),
        ("node7 mlx5_ib0", "node7"),
        ("node7 rail-3", "node7"),
        ("node7 hca1", "node7"),
        ("node7 HCA-1 (mlx5_0)", "node7"),
        ("node7:mlx5_0", "node7"),
        ("node7/mlx5_0 port 1", "node7"),
        ("db01 S 192.0.2.1,192.0.2.2 HCA-1", "db01"),
        ("ib1 mlx5_0", "ib1"),
        (" mlx5_0", None),
        (" HCA-1", None),
        ("mlx5_0 node7", None),
        ("rack1 node7 mlx5_0", None),
        ("MT25408 ConnectX Mellanox Technologies", None),
        ("Generic HCA", None),
        ("", None),
        ("MT4123 ConnectX6   Mellanox Technologies", None),
        ("Mellanox Technologies Aggregation Node", None),
        ("Mellanox ConnectX-6", None),
        ("unknown adapter", None),
        ("localhost mlx5_0", None),
        ("localhost.localdomain HCA-1", None),
        ("localhost6.localdomain6 mlx5_0", None),
        ("(none) mlx5_0", None),
        ("192.0.2.9 mlx5_0", None),
        ("192.0.2.999 mlx5_0", None),
        ("0x12 mlx5_0", None),
        ("#node7 mlx5_0", None),
    ],
)
def test_only_a_host_name_is_taken_from_a_description(description, host):
    assert hosts.host_of(description) == host


async def test_a_description_stays_text(desk, mock_clock):
    await desk.open()
    describe(desk.cluster.add(), "x fe80::9\nlogin\x1b[2J")
    ran = await desk.acme("hosts")
    assert (ran.status, ran.out) == (0, "host1 fe80::200:0:0:101\n")
    assert ran.err == (
        r'acme: left out fe80::200:0:0:201 (LID 12, port 1, "x fe80::9\nlogin\x1b[2J"):'
        " its description names no host; name it with --node-name-map\n"
    )


async def listed(desk, *flags):
    result = (await desk.acme("hosts", "--json", *flags)).json
    reasons = {each["reason"] for each in result["skipped"]}
    return {each["name"]: each["gid"] for each in result["hosts"]}, reasons


def own_names(*nodes):
    return {
        text: endpoint.info.state.gid
        for node in nodes
        for endpoint in node.endpoints
        for address, text in endpoint.addresses.items()
        if not address.is_ip
    }


def describe_rails(node, *devices):
    for port, device in zip(node.rails, devices):
        port.adapter.description = f"{node.name} {device}"


async def test_every_rail_has_the_name_that_its_daemon_uses(desk, mock_clock, name_service):
    nodes = [
        await desk.open(desk.cluster.add(rails=(3, 1))),
        *await desk.cluster.start_hosts(2, rails=(3, 1)),
    ]
    nodes[1].change_rail(1, active=False)
    await trio.testing.wait_all_tasks_blocked()
    assert len(own_names(*nodes)) == 14
    assert await listed(desk) == (own_names(*nodes), set())
    name_service["host2-ib"] = "192.0.2.2"
    ran = await desk.acme("hosts", "--name", "{}-ib")
    assert "192.0.2.2" not in ran.out
    assert "IP address of host[1-3]-ib; name its port with --adapter" in ran.err
    ran = await desk.acme("hosts", "--name", "{}-ib", "--adapter", "ibsim0")
    assert f"192.0.2.2 {nodes[1].gid}" in ran.out


async def test_ports_named_by_slot_are_numbered_as_on_this_node(desk, mock_clock):
    nodes = [
        await desk.open(desk.cluster.add(rails=(4,))),
        *await desk.cluster.start_hosts(1, rails=(4,)),
    ]
    for node in nodes:
        describe_rails(node, "ibp3s0", "ibP2p3s0", "ibP16p3s0", "ibP18p3s0")
        node.change_rail(1, active=False)  # as invisible to the SA as an Ethernet port
    describe_rails(desk.cluster.add(rails=(2,)), "ibp3s0", "ibp94s0")
    await trio.testing.wait_all_tasks_blocked()
    names, (reason,) = await listed(desk)
    assert names == own_names(*nodes)
    assert reason.startswith("host3 has 2 ports, and only a node like it knows their numbers")


@pytest.mark.parametrize(("silent", "numbers"), [(0, ["-3"]), (1, ["", "-1", "-2"])])
async def test_a_silent_subnet_does_not_stop_the_others(desk, mock_clock, silent, numbers):
    nodes = [
        await desk.open(desk.cluster.add(rails=(2, 1))),
        *await desk.cluster.start_hosts(1, rails=(2, 1)),
    ]
    names = own_names(*nodes)
    desk.cluster.subnets[silent].sa.is_running = False
    mock_clock.rate = 50
    ran = await desk.acme("hosts")
    wanted = [node.name + number for node in nodes for number in numbers]
    assert (ran.status, ran.out) == (0, "".join(f"{name} {names[name]}\n" for name in wanted))
    assert f"acme: a subnet is missing: ibsim{2 * silent} port 1: no reply in 16 s" in ran.err


@pytest.mark.parametrize("down_on", [0, 1], ids=["this node", "another"])
async def test_a_host_name_does_not_move_to_the_other_subnet(desk, mock_clock, down_on):
    nodes = [
        await desk.open(desk.cluster.add(rails=(1, 1))),
        *await desk.cluster.start_hosts(2, rails=(1, 1)),
    ]
    await trio.testing.wait_all_tasks_blocked()
    nodes[down_on].change_rail(0, active=False)
    await trio.testing.wait_all_tasks_blocked()
    names, _ = await listed(desk)
    assert names.items() <= own_names(*nodes).items()
    assert names.keys() >= {"host1-2", "host2-2", "host3-2"}
    assert ("host3" in names) == bool(down_on)
    ran = await desk.acme("hosts")
    assert ("the name host2 probably" if down_on else "ibsim0 port 1 is down") in ran.err
    server = await desk.cluster.add(rails=(0, 1)).start()
    assert (await listed(desk))[0]["host4"] == server.gid


async def test_unclear_ports_are_reported_until_one_is_chosen(desk, mock_clock):
    await desk.open()
    rails = [describe(desk.cluster.add(), text) for text in ("gpu HCA-1", "GPU HCA-2", "gpu-1")]
    dual = describe(desk.cluster.add(), "dual.example mlx4_1")
    second = dual.machine.add_port(dual.port.adapter, 0x999, 99)
    for _ in range(2):
        describe(desk.cluster.add(), "clone mlx4_1")
    assert await listed(desk) == (
        {
            **{"dual.example": dual.gid, "dual-3": dual.gid, "dual-4": second.state.gid},
            **{"gpu": rails[0].gid, "gpu-2": rails[1].gid, "gpu-1": rails[2].gid},
            "host1": "fe80::200:0:0:101",
        },
        {"gpu-1 is another host's name too", "clone has 2 ports"},
    )
    assert (await listed(desk, "--adapter", "HCA-2"))[0] == {"gpu": rails[1].gid}
    assert (await listed(desk, "--adapter", "mlx4_1"))[1] >= {
        "host1 has no active mlx4_1",
        "dual.example has 2 ports; choose one with --adapter",
        "clone has 2 ports",
    }
    assert (await listed(desk, "--adapter", "mlx4_1/2"))[0] == {"dual.example": second.state.gid}
    assert (await desk.acme("hosts", "--adapter", "mlx5_9")).status == 1


async def test_a_node_name_map_replaces_descriptions(desk, mock_clock, tmp_path):
    await desk.open()
    nodes = [describe(desk.cluster.add(), "localhost mlx5_0") for _ in range(4)]
    (tmp_path / "map").write_text(
        '# GUID   Node Name\n0x0008f10400411a08 "SW1 (Rack #3) Voltaire 9024D"\n\n'
        '0x0200000000000200 "oss1"  # by node GUID\n0x0200000000000200 "later"\n'
        '0x0200000000000301\t"gpu mlx5_0"\n144115188075856896 gpu mlx5_1\n'
    )
    assert await listed(desk, "--node-name-map", str(tmp_path / "map")) == (
        {
            **{"gpu": nodes[1].gid, "gpu-1": nodes[1].gid, "gpu-2": nodes[2].gid},
            **{"host1": "fe80::200:0:0:101", "oss1": nodes[0].gid},
        },
        {"its description names no host; name it with --node-name-map"},
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('0x1 "a"\n0002c90300001234 "b"', "map:2: expected a line such as 0x"),
        ('"node1" 0x0002c90300001234', "map:1: expected a line such as 0x"),
        ("0x0002c90300001234,node1", "map:1: expected a line such as 0x"),
        ("# nothing", "map names no node"),
        (None, "map cannot be read: No such file"),
    ],
)
async def test_a_bad_node_name_map_is_refused(desk, mock_clock, tmp_path, text, message):
    await desk.open()
    if text:
        (tmp_path / "map").write_text(text)
    ran = await desk.acme("hosts", "--node-name-map", str(tmp_path / "map"))
    assert (ran.status, ran.out, message in ran.err) == (2, "", True)


async def test_hosts_says_why_it_cannot_ask(desk, mock_clock, become):
    node = await desk.open()
    become(123_456)
    assert (await desk.acme("hosts")).status == 4
    become(0)
    node.change(active=False)
    ran = await desk.acme("hosts")
    assert (ran.status, ran.out, "no active InfiniBand port" in ran.err) == (1, "", True)


@pytest.mark.parametrize(
    ("template", "host", "name"),
    [
        ("{}-ib", "node7", "node7-ib"),
        ("{}-ib", "node7.example.com", "node7-ib.example.com"),
        ("{}.ib.example.com", "node7.example.com", "node7.ib.example.com"),
        ("{0}{}", "node7", "{0}node7"),
        ("{}-ib", "192.0.2.7", "192.0.2.7"),
        ("{}-ib", "12", "12"),
    ],
)
def test_a_template_applies_to_the_short_name(template, host, name):
    assert apply_template(template, host) == name


@pytest.mark.parametrize("command", ["hosts", "cache warm node7"])
def test_a_template_needs_a_place_for_the_host(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*command.split(), "--name=-ib"])
    assert "has no {}" in capsys.readouterr().err


async def test_warm_takes_a_template_or_a_format(desk, mock_clock, name_service):
    await desk.open()
    await desk.cluster.start_hosts(2)
    mock_clock.rate = 1
    for number in 2, 3:
        name_service[f"host{number}"] = f"198.51.100.{number}"
        name_service[f"host{number}-ib"] = f"192.0.2.{number}"

    async def warmed(*flags):
        await desk.flush()
        ran = await desk.acme("cache", "warm", *flags)
        return ran, {name for name, state in (await desk.states()).items() if state == "READY"}

    ran, ready = await warmed("host[2-3]")
    assert (ran.status, ready, "--name '{}-ib'" in ran.out) == (1, set(), True)
    ran, ready = await warmed("--name", "{}-ib", "host[2-3]")
    assert (ran.status, ready >= {"192.0.2.2", "192.0.2.3"}) == (0, True)
    ran, ready = await warmed("-f", "n", "host[2-3]")
    assert (ran.status, ready >= {"host2", "host3"}) == (0, True)
    ran, ready = await warmed("-f", "g", "fe80::200:0:0:201")
    assert (ran.status, "fe80::200:0:0:201" in ready) == (0, True)
    ran, _ = await warmed("-f", "i", "--name", "{}-ib", "host[2-4]")
    assert "failed: host4\n  not a valid address\n  `acme doctor host4-ib`" in ran.out


async def test_a_large_warm_up_is_warned_of_until_a_table_is_in(desk, mock_clock, monkeypatch):
    await desk.open()
    for _ in range(3):
        desk.cluster.add()
    monkeypatch.setattr(warm, "LARGE_JOB", 3)
    assert (await desk.acme("cache", "warm", "12,13")).err == ""
    ran = await desk.acme("cache", "warm", "12,13,14", "--json")
    assert (ran.status, ran.json["warmed"]) == (0, 3)
    assert "9 queries at once. Set `route_prefetch yes`" in ran.err
    assert (await desk.acme("cache", "fetch")).status == 0
    assert (await desk.acme("cache", "warm", "12,13,14")).err == ""


@pytest.mark.parametrize("serve_stale", [False, True])
async def test_and_after_an_event_if_every_route_is_checked(
    desk, mock_clock, monkeypatch, serve_stale
):
    node = await desk.open(route_prefetch="yes", prefetch_spread=1000, serve_stale=serve_stale)
    monkeypatch.setattr(warm, "LARGE_JOB", 1)
    assert "table: not in, to be fetched in" in (await desk.acme("cache", "warm", "11")).err
    await desk.acme("cache", "fetch")
    node.change()
    ran = await desk.acme("cache", "warm", "11")
    assert (ran.status, "not trusted until checked" in ran.err) == (0, not serve_stale)
