"""`acme hosts`, and `acme cache warm` on a cluster whose IPoIB names are not its host names."""

import pytest

from ib_acme import cli
from ib_acme.commands import hosts, warm
from ib_acme.hosts.destinations import apply_template
from ibacm.config.hosts import read_hosts
from ibacm.config.lines import Report
from tests.simulated.cluster import packed_hosts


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
        ("", None),
        ("MT4123 ConnectX6   Mellanox Technologies", None),
        ("Mellanox Technologies Aggregation Node", None),
        ("Mellanox ConnectX-6", None),
        ("unknown adapter", None),
        ("localhost mlx5_0", None),
        ("localhost.localdomain HCA-1", None),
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
        " its description names no host\n"
    )


async def test_a_host_with_several_ports_is_reported_until_one_is_chosen(desk, mock_clock):
    await desk.open()
    rails = [describe(desk.cluster.add(), text) for text in ("gpu mlx5_0", "GPU mlx5_1")]
    dual = describe(desk.cluster.add(), "dual mlx5_1")
    second = dual.machine.add_port(dual.port.adapter, 0x999, 99)
    for _ in range(2):
        describe(desk.cluster.add(), "clone mlx5_1")

    async def listed(*flags):
        result = (await desk.acme("hosts", "--json", *flags)).json
        reasons = {each["reason"] for each in result["skipped"]}
        return {each["name"]: each["gid"] for each in result["hosts"]}, reasons

    choose = " has 2 ports; choose one with --adapter"
    assert await listed() == (
        {"host1": "fe80::200:0:0:101"},
        {"gpu" + choose, "dual" + choose, "clone has 2 ports"},
    )
    assert await listed("--adapter", "mlx5_1") == (
        {"gpu": rails[1].gid},
        {"host1 has no active mlx5_1", "dual" + choose, "clone has 2 ports"},
    )
    assert (await listed("--adapter", "mlx5_1/2"))[0] == {"dual": second.state.gid}
    assert (await desk.acme("hosts", "--adapter", "mlx5_9")).status == 1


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
