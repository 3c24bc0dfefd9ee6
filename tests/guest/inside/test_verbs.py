"""The verbs and umad back ends on a real kernel: Soft-RoCE, and node1's MAD layer.

Soft-RoCE is Ethernet, so the daemon ignores it. Its queue pairs, descriptors and errors are the
kernel's own all the same.
"""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio
from pyverbs.qp import QPAttr

from ibacm.fabric.interface import FabricError, Target
from ibacm.fabric.sysfs import Sysfs
from ibacm.fabric.umad import MadChannel
from ibacm.fabric.verbs import UmadFabric, VerbsFabric
from libacm.addresses import Gid
from tests.fabric_contract import INFORM_INFO, SET, mad, path_query, receive, sa_mad
from tests.guest.inside.system import PATIENCE, shell
from tests.guest_fabric import fabric as change_fabric
from tests.guest_fabric import node1, sm1
from tests.waiting import wait_for

OPEN_A_CHANNEL = """
from ibacm.fabric.verbs import VerbsFabric
fabric = VerbsFabric()
(info,) = [info for info in fabric.devices() if info.name == "verbs0"]
fabric.open(info).open_channel(1, 0, 1024)
"""


def listed(fabric):
    return {info.name: info for info in fabric.devices()}


@pytest.fixture
def fabric():
    """With a Soft-RoCE device `verbs0` of its own, and a spare interface."""
    shell("""
        ip link add verbs-net up type dummy
        ip link add verbs-spare up type dummy
        rdma link add verbs0 type rxe netdev verbs-net
    """)
    fabric = VerbsFabric()
    yield fabric
    for name in listed(fabric):
        if name.startswith("verbs"):
            shell(f"rdma link delete {name}")
    shell("ip link delete verbs-net; ip link delete verbs-spare")


@pytest.fixture
def device(fabric):
    with closing(fabric.open(listed(fabric)["verbs0"])) as device:
        yield device


def to(channel):
    gid = Gid(Path("/sys/class/infiniband/verbs0/ports/1/gids/0").read_text().strip())
    return Target(0, channel.qpn, gid=gid, hop_limit=1)


def test_an_ethernet_port_reads_as_none(device):
    guid = Path("/sys/class/infiniband/verbs0/node_guid").read_text().replace(":", "")
    assert (device.guid, device.port_count, device.read_port(1)) == (int(guid, 16), 1, None)
    assert device._read_gids(1)[0] == to(device.open_channel(1, 0, 1)).gid


async def test_datagrams_of_any_size_cross_a_real_queue_pair(device):
    a, b = device.open_channel(1, 0, 4), device.open_channel(1, 0, 10**9)
    for size in 256, 1, 1024, 256:
        await a.send(to(b), b"x" * size)
        datagram = await receive(b)
        assert (len(datagram.payload), datagram.qpn, datagram.gid) == (size, a.qpn, to(a).gid)
    async with trio.open_nursery() as nursery:
        for number in range(100):
            nursery.start_soon(a.send, to(b), mad(number))
    assert {(await receive(b)).payload for _ in range(100)} == set(map(mad, range(100)))


async def test_a_stopped_queue_pair_starts_again(device):
    a, b = device.open_channel(1, 0, 64), device.open_channel(1, 0, 64)
    for number in range(12):
        a._qp.modify(QPAttr(qp_state=6), 1)
        with trio.fail_after(PATIENCE):
            await a.send(to(b), mad(number))
        assert (await receive(b)).payload == mad(number)
        await b.send(to(a), mad(number))
        assert (await receive(a)).payload == mad(number)


async def test_an_attached_queue_pair_closes(device):
    channel = device.open_channel(1, 0, 4)
    channel.attach(Gid("ff12:4001:ffff::1"), 0xC001)
    with pytest.raises(FabricError, match="cannot attach"):
        channel.attach(Gid("fe80::1"), 0xC001)
    channel.close()
    assert " UD " not in shell("rdma resource show qp link verbs0/1")


async def test_events_name_their_port(device):
    shell("ip link set verbs-net down")
    with trio.fail_after(PATIENCE):
        assert await device.wait_event() == {1}


async def test_without_pyverbs_a_device_reads_the_same_and_has_events(device):
    fabric = UmadFabric()
    with closing(fabric.open(listed(fabric)["verbs0"])) as plain:
        assert (plain.guid, plain.port_count, plain.read_port(1)) == (device.guid, 1, None)
        assert plain._read_gids(1) == device._read_gids(1) != ()
        ours, theirs = plain._query_port(1), device._query_port(1)
        for name, _ in ours._fields_:
            if name not in ("capabilities_and_counters", "spare"):
                assert getattr(ours, name) == getattr(theirs, name), name
        shell("ip link set verbs-net down")
        with trio.fail_after(PATIENCE):
            assert await plain.wait_event() == {1}
    assert " ctx 1 " in shell("rdma resource show verbs0")


def test_a_key_survives_a_rename_but_not_a_reload(fabric, device):
    first = listed(fabric)["verbs0"]
    shell("rdma dev set verbs0 name verbs1; rdma link add verbs0 type rxe netdev verbs-spare")
    now = listed(fabric)
    assert now["verbs1"].key == first.key != now["verbs0"].key
    with closing(fabric.open(now["verbs0"])) as second, closing(fabric.open(first)) as renamed:
        assert second.guid != device.guid == renamed.guid
    shell("rdma link delete verbs0; rdma link add verbs0 type rxe netdev verbs-spare")
    assert listed(fabric)["verbs0"].key != now["verbs0"].key
    with pytest.raises(FabricError, match="verbs0 has gone"):
        fabric.open(now["verbs0"])


def test_closing_lets_a_removal_finish(fabric, device):
    device.open_channel(1, 0, 4).attach(Gid("ff12:4001:ffff::1"), 0xC001)
    removal = subprocess.Popen(["rdma", "link", "delete", "verbs0"])
    wait_for(lambda: "verbs0" not in listed(fabric), PATIENCE)
    assert removal.poll() is None
    device.close()
    assert removal.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ("setpriv --bounding-set=-net_raw", "NotPermitted: the Q_Key 0x80010000 needs CAP_NET_RAW"),
        ("prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock", "locked memory, now 64 KiB"),
    ],
)
def test_a_missing_privilege_is_named(fabric, limits, message):
    command = [*limits.split(), sys.executable, "-c", OPEN_A_CHANNEL]
    assert message in subprocess.run(command, capture_output=True, text=True).stderr


async def test_only_one_program_on_a_port_gets_the_reports():
    node, subscription = Sysfs().umad_node("node1_0", 1), sa_mad(SET, INFORM_INFO, 1, 0, b"")
    sa = Target(sm1.port().lid, 1)
    with closing(MadChannel(node, 0, 1)) as first, closing(MadChannel(node, 0, 1)) as second:
        await first.send(sa, subscription)
        await second.send(sa, path_query(1))
        assert (await receive(second)).lid == sa.lid
        with pytest.raises(FabricError, match="another program"):
            await second.send(sa, subscription)


async def test_removing_the_device_ends_a_mad_channel():
    change_fabric("add", node1, 1)
    node = Sysfs().umad_node("node1_1", 1)
    with closing(MadChannel(node, 0, 1)) as channel, trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.run_process, ["fabric", "remove", "node1", "1"])
            with pytest.raises(FabricError, match="cannot receive"):
                await channel.receive()
        with pytest.raises(FabricError, match="cannot send"):
            await channel.send(Target(1, 1), path_query(1))
