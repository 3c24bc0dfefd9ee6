"""`acme doctor` and `acme cache warm` on one node, which may have several rails."""

import itertools
import math
import types
from pathlib import Path

import pytest
import trio
import trio.testing

import ibacm
from ib_acme.doctor import endpoints
from ibacm import privileges
from ibacm.fabric.interface import FabricError, LockedMemoryRefused
from ibacm.fabric.simulated.adapter import SimulatedDevice
from tests.cluster import is_address_request, named, wall_time

GPU = 3, 1  # ibsim0 to ibsim2 on the compute subnet, and ibsim3 on the storage subnet
STORAGE = 0, 1


async def doctor(desk, *argv):
    """The exit status, and each check's verdict and text."""
    await trio.testing.wait_all_tasks_blocked()
    trio.lowlevel.current_clock().jump(0.2)  # the status is reused for a moment
    ran = await desk.acme("doctor", *argv, "--json", "--timeout", "600")
    assert ran.err == ""
    return ran.status, {e["link"]: f"{e['verdict']}: {e['detail']}" for e in ran.json["links"]}


async def open_for_jobs(desk, node=None, **options):
    Path(desk.service).with_name("ibacm.sock").symlink_to(desk.service)
    return await desk.open(node, **options)


@pytest.fixture
async def gpu(desk, mock_clock):
    """host1. The second port of its last adapter has never had a cable."""
    mock_clock.autojump_threshold = 0.002
    desk.cluster.options.update(announce=False)
    node = desk.cluster.add(rails=GPU)
    unused = node.machine.add_port(node.rails[3].adapter, 0x99, 99)
    node.cluster.subnet.change(unused, active=False)
    return await open_for_jobs(desk, node)


async def test_a_rail_that_has_been_in_use_must_work(desk, mock_clock, gpu):
    status, checks = await doctor(desk)
    assert (status, "ibsim3 port 2 has no link" in checks["port"]) == (0, True)
    gpu.change_rail(1, active=False)
    status, checks = await doctor(desk)
    assert (status, checks["port"]) == (1, "broken: ibsim1 port 1 has no link")
    gpu.change_rail(1, active=True)
    assert (await doctor(desk))[0] == 0

    desk.cluster.subnets[1].sa.is_running = False
    status, checks = await doctor(desk)
    assert (status, checks["SM"]) == (1, "broken: the SA at LID 1 does not answer ibsim3 port 1")

    gpu.remove_rail(2)
    status, checks = await doctor(desk)
    assert (status, checks["device"]) == (
        1,
        "broken: it lacks the adapter ibsim2, which was in use",
    )


async def test_a_peer_on_the_other_subnet(desk, mock_clock, gpu):
    peer = await desk.cluster.add(rails=STORAGE).start(addresses=named("store"))
    for destination in "store", peer.gid:
        status, checks = await doctor(desk, destination)
        assert (status, checks["cached path"]) == (0, "ok: agrees with the SA's")
        assert checks["route"].startswith(f"ok: from ibsim3 port 1 to LID {peer.lid},")

    status, checks = await doctor(desk, peer.gid, "-s", "host1")
    assert status == 1
    assert "on the subnet of ibsim3 port 1, but" in checks["route"]
    assert checks["route"].endswith("asks through ibsim0 port 1")

    await peer.stop()
    assert "is on the fabric, but nobody answers" in (await doctor(desk, "store"))[1]["address"]
    peer.change_rail(0, active=False)
    assert "is not on the fabric" in (await doctor(desk, "store"))[1]["address"]


async def test_warm_takes_every_name_and_a_silent_subnet_stops_no_other(desk, mock_clock, gpu):
    peers = await desk.cluster.start_hosts(2, rails=GPU)
    await trio.testing.wait_all_tasks_blocked()
    mock_clock.autojump_threshold = math.inf

    def silence_storage(packet):
        """The first name cannot time out until the last has been asked for."""
        if packet.source is gpu.rails[2] and is_address_request(packet):
            mock_clock.autojump_threshold = 0.002
        return packet.source is gpu.rails[3]

    desk.cluster.lose = silence_storage
    names = "--name", "{}-4", "--name", "{}-2", "--name", "{}-3", "--timeout", "600"
    ran = await desk.acme("cache", "warm", *names, "host[2-3]")
    assert (ran.status, ran.out.splitlines()) == (
        1,
        [
            "warmed 0 of 2 hosts as {}-4",
            "failed: host[2-3]",
            "  no answer from the host, or from the SA",
            "warmed 2 of 2 hosts as {}-2",
            "warmed 2 of 2 hosts as {}-3",
            "  `acme doctor host2-4` looks into one of them",
        ],
    )
    for peer, rail in itertools.product(peers, (1, 2)):
        for source, start in (None, 0), (f"host1-{rail + 1}", rail):
            path = await gpu.path(f"{peer.name}-{rail + 1}", source, nodelay=True)
            assert (path.sgid, path.dgid) == (
                gpu.rails[start].state.gid,
                peer.rails[rail].state.gid,
            )

    desk.cluster.lose = None
    await desk.flush()
    record = (await desk.acme("cache", "warm", *names, "host[2-4]", "--json")).json
    assert (record["warmed"], record["failed"]) == (2, "host4")
    assert [(each["name"], each["warmed"]) for each in record["names"]] == [
        *[("{}-4", 2), ("{}-2", 2), ("{}-3", 2)]
    ]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"observe": True}, "note: it is only observing"),
        ({"kernel_requests": False}, "note: it has `kernel_requests no`"),
    ],
)
async def test_a_daemon_that_leaves_requests_to_the_sa(desk, mock_clock, options, text):
    await open_for_jobs(desk, **options)
    status, checks = await doctor(desk, "host1")
    assert (status, checks["mode"][: len(text)]) == (0, text)


async def test_after_a_mismatch_all_is_not_well(desk, mock_clock, monkeypatch):
    monkeypatch.setattr(endpoints, "time", types.SimpleNamespace(time=lambda: now))
    now = wall_time()
    node = await open_for_jobs(desk)
    for peer in await desk.cluster.start_hosts(2):
        await node.path(peer.name)
    desk.cluster.subnet.sa.service_level = lambda query: 3
    ran = await desk.acme("doctor", "host2")
    assert (ran.status, "SL 0 where the SA says 3" in ran.out) == (1, True)
    assert "others may be wrong too" in ran.out and "`acme cache recheck`" in ran.out
    for destination in ["host2"], []:
        ran = await desk.acme("doctor", *destination)
        assert (ran.status, ran.out.splitlines()[-1]) == (0, "Routes are being checked again.")
    assert (await node.path("host3")).sl == 3
    assert "1 mismatch" in (await desk.acme("status")).out
    now += 2 * 3600
    assert (await desk.acme("doctor")).out.endswith("All is well.\n")


async def test_an_older_program_than_is_installed(desk, mock_clock, monkeypatch):
    await open_for_jobs(desk)
    running = ibacm.__version__
    assert "version" not in (await doctor(desk))[1]
    monkeypatch.setattr(ibacm, "__version__", "0.10.0")
    status, checks = await doctor(desk, "host1")
    assert (status, checks["route"][:3]) == (1, "ok:")
    assert checks["version"] == (
        f"broken: an older program is running than is installed: ibacm {running}, not 0.10.0"
    )
    monkeypatch.setattr(ibacm, "__version__", "0.1.9")
    status, checks = await doctor(desk)
    assert (status, checks["version"][:5]) == (0, "note:")


@pytest.mark.parametrize(
    ("error", "check"), [(LockedMemoryRefused, "locked memory"), (FabricError, "privileges")]
)
async def test_the_kind_of_error_counts_and_not_its_words(
    desk, mock_clock, monkeypatch, error, check
):
    def refuse(*_):
        raise error("no locked memory" if error is FabricError else "no room")

    monkeypatch.setattr(SimulatedDevice, "open_channel", refuse)
    monkeypatch.setattr(privileges, "capabilities", lambda: ["CAP_NET_RAW", "CAP_NET_ADMIN"])
    monkeypatch.setattr(privileges, "locked_memory_limit", lambda: 1 << 30)
    await open_for_jobs(desk)
    status, checks = await doctor(desk)
    assert (status, list(checks)[-1]) == (1, check)
