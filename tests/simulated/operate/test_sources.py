"""Tables, preload files, conflicts and port events, as status, list and the metrics show them."""

import re

import trio.testing

from tests.cluster import named
from tests.route_files import route_file
from tests.simulated.operate.desk import preloaded, samples

ENDPOINT = "0xffff", "1", "ibsim0"
NOT_IN = "not in", [0, 0, 0, None]
CONFLICTS = "ibacm_address_conflicts", *ENDPOINT


async def shown(desk, kind):
    """A source's line of the status, and its metrics. The three commands must agree."""
    (text,) = re.findall(rf"  {kind} +(.*)", (await desk.acme("status")).out)
    assert f"ibsim0 port 1 P_Key 0xffff: {kind}: {text}\n" in (await desk.acme("cache", "list")).err
    metrics = samples((await desk.acme("metrics")).out)
    fields = "loaded", "trusted", "rows", "age_seconds"
    values = [metrics.get((f"ibacm_source_{each}", *sorted([*ENDPOINT, kind]))) for each in fields]
    listed = (await desk.acme("cache", "list", "--sources", "--json")).json
    assert [[each[field] for field in fields] for each in listed if each["kind"] == kind] == [
        values
    ]
    return text, values


async def test_nothing_is_said_of_what_is_not_configured(desk, mock_clock):
    await desk.open()
    assert (await desk.acme("cache", "list")).err == ""
    assert (await desk.acme("cache", "list", "--sources")).out == "no table and no preload file\n"


async def test_the_preload_files(desk, mock_clock, tmp_path):
    routes = tmp_path / "routes"
    routes.write_text(route_file(12))
    node = await desk.open(
        hosts=preloaded(1200),
        addr_preload="acm_hosts",
        route_preload="opensm_full_v1",
        route_data_file=str(routes),
    )
    mock_clock.jump(90)
    assert await shown(desk, "hosts file") == ("1,200 rows, 1m30s old, trusted", [1, 1, 1200, 90])
    text, (loaded, trusted, rows, age) = await shown(desk, "route file")
    assert (text.endswith(" 1m30s old, trusted"), loaded, trusted, rows > 0, age) == (
        1,
        1,
        1,
        1,
        90,
    )
    node.change()
    await trio.testing.wait_all_tasks_blocked()
    assert (await shown(desk, "route file"))[0].endswith(", not trusted until checked")


async def test_files_that_are_configured_but_did_not_load(desk, mock_clock, tmp_path):
    await desk.open(
        addr_preload="acm_hosts", route_preload="opensm_full_v1", route_data_file=f"{tmp_path}/no"
    )
    assert await shown(desk, "hosts file") == await shown(desk, "route file") == NOT_IN


async def test_fetch_takes_a_table_though_prefetch_is_off(desk, mock_clock):
    node = await desk.open()
    peers = [desk.cluster.add() for _ in range(4)]
    ran = await desk.acme("cache", "fetch")
    assert ran == (0, "ibsim0 port 1 P_Key 0xffff: fetched 5 routes\n", "")
    mock_clock.jump(7)
    assert await shown(desk, "table") == ("5 rows, 7s old, trusted", [1, 1, 5, 7])
    queries = node.counters.route_query
    assert [(await node.path(peer.gid)).dlid for peer in peers] == [12, 13, 14, 15]
    assert node.counters.route_query == queries


async def test_a_fetch_that_fails_says_why_and_keeps_the_table(desk, mock_clock):
    await desk.open()
    assert (await desk.acme("cache", "fetch")).status == 0
    desk.cluster.subnet.sa.answers_tables = False
    mock_clock.rate = 100
    ran = await desk.acme("cache", "fetch")
    assert (ran.status, ran.out, "no table was fetched: no reply" in ran.err) == (1, "", True)
    result = (await desk.acme("cache", "fetch", "--json")).json
    assert (result["ok"], result["tables"][0]["error"][:8]) == (False, "no reply")
    mock_clock.rate = 0
    assert re.match("1 row, .* trusted; the last fetch failed: no", (await shown(desk, "table"))[0])


async def test_a_fetch_with_no_port_is_an_error(desk, mock_clock):
    (await desk.open()).change(active=False)
    ran = await desk.acme("cache", "fetch")
    assert (ran.status, "no active port" in ran.err) == (1, True)


async def test_a_flushed_table_is_not_in_until_it_is_fetched_again(desk, mock_clock):
    await desk.open(route_prefetch="yes", prefetch_spread=1000)
    for _ in range(2):
        text, values = await shown(desk, "table")
        (source,) = (await desk.acme("cache", "list", "--sources", "--json")).json
        assert (text.startswith("not in, to be fetched in "), values) == (True, NOT_IN[1])
        mock_clock.jump(source["next_fetch_seconds"] - 0.1)
        assert (await shown(desk, "table"))[0] == "not in, to be fetched in 1s"
        mock_clock.jump(0.2)
        assert (await shown(desk, "table"))[1][:3] == [1, 1, 1]
        await desk.flush()


async def test_a_table_that_is_on_its_way(desk, mock_clock):
    desk.cluster.subnet.sa.answers_tables = False
    await desk.open(route_prefetch="yes", prefetch_spread=0)
    assert (await shown(desk, "table"))[0] == "not in, being fetched"


async def test_what_has_expired_is_not_said_to_be_trusted(desk, mock_clock, tmp_path):
    routes = tmp_path / "routes"
    routes.write_text(route_file(12))
    files = {"route_preload": "opensm_full_v1", "route_data_file": str(routes)}
    await desk.open(hosts=preloaded(2), addr_timeout=1, route_timeout=1, **files)
    await desk.acme("cache", "fetch")
    mock_clock.jump(60)
    for kind in "hosts file", "route file", "table":
        text, (loaded, trusted, *_) = await shown(desk, kind)
        assert (text.endswith(" 1m00s old, expired"), loaded, trusted) == (True, 1, 0)


async def test_a_name_that_another_port_claims(desk, mock_clock):
    await desk.open()
    assert samples((await desk.acme("metrics")).out)[CONFLICTS] == 0
    twin = await desk.cluster.add().start(addresses=named("host1"))
    twin.ask("nobody")
    await trio.testing.wait_all_tasks_blocked()
    assert f"conflict   host1 is also claimed by {twin.gid}\n" in (await desk.acme("status")).out
    assert samples((await desk.acme("metrics")).out)[CONFLICTS] == 1


async def test_the_metrics_follow_the_port(desk, mock_clock):
    node = await desk.open()

    async def port():
        metrics = samples((await desk.acme("metrics")).out)
        names = "active", "lid", "sm_lid", "events_total"
        return [metrics[f"ibacm_port_{name}", "1", "ibsim0"] for name in names]

    *state, events = await port()
    assert state == [1, 11, 1]
    desk.cluster.subnet.sm_lid = 2
    node.change(lid=40)
    assert await port() == [1, 40, 2, events + 1]


async def test_a_daemon_that_joins_no_group_is_not_said_to_be_outside_one(desk, mock_clock):
    await desk.open(addr_prot="none")
    assert not re.search("(?m)^ibacm_group_joined", (await desk.acme("metrics")).out)
