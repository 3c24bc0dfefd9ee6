"""libacm and acme against `ibacm --simulate`."""

import json
import subprocess
import sys

import pytest

import libacm
from libacm import Gid, Lid, PathRecord
from tests.fake_daemons import reserved_port

HOST1 = "127.61.25.1"
HOSTS = 20


def acme(*argv):
    command = [sys.executable, "-m", "ib_acme", *argv]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def port():
    command = [sys.executable, "-m", "ibacm", "--simulate", str(HOSTS), "--port"]
    with (
        reserved_port(HOST1) as number,
        subprocess.Popen([*command, str(number)], stdout=subprocess.PIPE) as subnet,
    ):
        try:
            assert subnet.stdout.readline()
            yield number
        finally:
            subnet.terminate()


def test_every_call(port):
    with libacm.connect(f"{HOST1}:{port}", timeout=60) as acm:
        path = acm.resolve("host2")
        assert (path.slid, path.dlid, path.dgid) == (11, 12, "fe80::200:0:0:201")
        same = [
            acm.resolve("host2", source="host1", nodelay=True),
            acm.resolve("192.0.2.2"),
            acm.resolve("2001:db8::2"),
            acm.resolve(Lid(12)),
            acm.resolve(Lid(12), source="host1"),
            acm.resolve(Gid("fe80::200:0:0:201"), source=Lid(11)),
            acm.resolve_path(PathRecord(dlid=12, pkey=0xFFFF)),
            acm.query_sa(path),
        ]
        assert same == [path] * len(same)
        assert acm.endpoints()[0].addresses == ("host1", "192.0.2.1", "2001:db8::1")
        before = acm.perf(), acm.perf(1)
        acm.resolve("host2")
        for old, new in zip(before, (acm.perf(), acm.perf("host1"))):
            assert (new.resolve, new.route_cache) == (old.resolve + 1, old.route_cache + 1)


async def test_many_at_once_with_failures_among_them(port):
    destinations = [*(f"host{number}" for number in range(1, HOSTS + 1)), Lid(999)] * 50
    async with libacm.aio.connect(f"127.61.25.2:{port}") as acm:
        outcomes = await acm.resolve_many(destinations)
    summary = [each.dlid if isinstance(each, PathRecord) else type(each) for each in outcomes]
    assert summary == [*range(11, 11 + HOSTS), libacm.NoPath] * 50


def test_acme_resolves_and_then_sees_it_in_the_fleet(port):
    records = json.loads(
        acme("-S", f"127.61.25.3:{port}", "-fn", "-d", "host[9,4]", "-v", "--json")
    )
    seen = [(each["source"], each["path"]["dlid"], each["verified"]) for each in records]
    assert seen == [("host3", 19, True), ("host3", 14, True)]
    rows = [row.split(",") for row in acme("-P", f"127.61.25.[{HOSTS},3]:{port}").splitlines()[1:]]
    assert [row[:3] for row in rows] == [
        [f"127.61.25.{HOSTS}:{port}", "0", "0"],
        [f"127.61.25.3:{port}", "0", "4"],
    ]
