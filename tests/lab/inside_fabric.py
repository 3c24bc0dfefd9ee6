"""The verbs and umad back ends. `test_fabric.py` runs these tests on host1 of a lab."""

import ctypes
import gc
import logging
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import attrs
import pytest
import trio
import trio.testing
from pyverbs.cq import CompChannel
from pyverbs.qp import QP, QPAttr

from ibacm.fabric import verbs_native
from ibacm.fabric.interface import MULTICAST_QPN, FabricError, FabricUnavailable, Target
from ibacm.fabric.verbs import VerbsFabric
from libacm.addresses import Gid
from tests import fabric_contract as contract
from tests.fabric_contract import GID, MGID, PATIENCE, mad, receive, to
from tests.lab_driver import RIG, read_trace

ERROR_STATE = 6
# Later versions of pyverbs give out the others themselves.
PROVED = (
    ["Context"]
    + ["CompChannel"] * (not hasattr(CompChannel, "fd"))
    + ["QP"] * (not hasattr(QP, "qp"))
)


async def lab(*arguments):
    await trio.run_process([RIG / "lab", *arguments])


def last_sent(payload):
    """The newest datagram with this payload, apart from the TID's half that the MAD layer sets."""
    trace = read_trace(Path(os.environ["LAB_DIR"]))
    return [line for line in trace if line.get("payload", "")[24:] == payload.hex()[24:]][-1]


class Host:
    def __init__(self):
        self.fabric = VerbsFabric()

    async def set_cable(self, plugged):
        await lab("link", "host1", "up" if plugged else "down")


@pytest.fixture
def host():
    return Host()


@pytest.fixture(params=["verbs", "umad"])
def transport(request):
    return request.param


class TestChannel(contract.ChannelContract):
    async def test_the_target_reaches_the_wire(self, pair):
        a, b = pair
        await a.send(to(b, sl=3, gid=GID, hop_limit=9, traffic_class=0x24, flow_label=5), mad(77))
        sent = last_sent(mad(77))
        assert (sent["sl"], sent["pkey"], sent["qkey"]) == (3, 0xFFFF, 0x80010000)
        assert (sent["grh"][:8], sent["grh"][14:16]) == ("62400005", "09")

    @pytest.mark.parametrize("first_to_notice", ["sender", "receiver"])
    async def test_a_stopped_queue_pair_keeps_its_number_and_groups(
        self, device, pair, first_to_notice
    ):
        a, b = pair
        mlid, qpn = await contract.join(device, a), b.qpn
        b.attach(MGID, mlid)
        for number in range(20):
            b._qp.modify(QPAttr(qp_state=ERROR_STATE), 1)
            if first_to_notice == "sender":
                await b.send(to(a), mad(number))
                assert (await receive(a)).qpn == qpn

            async def multicast(number=number):
                await trio.testing.wait_all_tasks_blocked()
                await a.send(Target(mlid, MULTICAST_QPN, gid=MGID), mad(number))

            async with trio.open_nursery() as nursery:
                nursery.start_soon(multicast)
                assert (await receive(b)).payload == mad(number)

    async def test_a_queue_pair_that_never_stays_up_is_given_up(self, pair, monkeypatch):
        channel = pair[0]
        start = channel._start

        def start_and_fail():
            start()
            channel._qp.modify(QPAttr(qp_state=ERROR_STATE), 1)

        monkeypatch.setattr(channel, "_start", start_and_fail)
        channel._qp.modify(QPAttr(qp_state=ERROR_STATE), 1)
        with pytest.raises(FabricError, match="after every restart"):
            await receive(channel)

    async def test_nothing_leaks_per_datagram_or_channel(self, device):
        async def churn():
            for _ in range(10):
                a, b = device.open_channel(1, 0, 1024), device.open_mad_channel(1, 0, 1)
                for number in range(200):
                    await a.send(to(a, gid=GID), mad(number))
                    await receive(a)
                a.close()
                b.close()
            gc.collect()
            return allocated_by_malloc(), len(os.listdir("/proc/self/fd"))

        await churn()
        (memory, descriptors), (later_memory, later_descriptors) = await churn(), await churn()
        assert later_descriptors == descriptors
        assert later_memory - memory < 2000 * 16  # malloc's smallest piece has 32 bytes


def allocated_by_malloc():
    class Statistics(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_uint * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo  # Debian 11 has no mallinfo2
    mallinfo.restype = Statistics
    return mallinfo().fields[7]


class TestTables(contract.TableContract):
    pass


class TestSa(contract.SaContract):
    async def test_a_target_with_a_gid_gets_a_grh(self, open_sa):
        sa, query = open_sa(), contract.path_query(0x5151)
        sm = Gid("fe80::200:0:0:fe01")
        await sa.send(Target(1, 1, sl=2, gid=sm, hop_limit=4), query)
        assert contract.low_tid((await receive(sa)).payload) == 0x5151
        sent = last_sent(query)
        assert (sent["sl"], sent["grh"][14:16], sent["grh"][48:]) == (2, "04", sm.packed.hex())

    async def test_reports_arrive_and_can_be_acknowledged(self, device, open_sa):
        sa = open_sa()
        gid_gone = struct.pack(">16xH4xBBHHII", 0xFFFF, 1, 1, 0xFFFF, 65, 0x12, 0xFFFFFF)
        request = contract.sa_mad(contract.SET, contract.INFORM_INFO, 1, 0, gid_gone)
        await contract.ask_sa(device, sa, request)
        await lab("link", "host2", "down")
        report = await receive(sa)
        assert (report.payload[3], report.payload[72:88]) == (6, Gid("fe80::200:0:0:201").packed)
        answer = report.payload[:3] + b"\x86" + report.payload[4:]
        await sa.send(Target(report.lid, report.qpn), answer)
        sent = last_sent(answer)
        assert (sent["payload"], sent["to"]) == (answer.hex(), ["sm"])
        await lab("link", "host2", "up")


class TestDevice(contract.DeviceContract):
    async def test_pending_events_are_taken_together(self, device, pair):
        await lab("event", "host1", "LID_CHANGE", "PKEY_CHANGE", "SM_CHANGE")
        await pair[0].send(to(pair[1]), mad(1))
        await receive(pair[1])  # it came down the same socket, after the events
        assert await device.wait_event() == {1}
        with trio.move_on_after(0.1) as silence:
            await device.wait_event()
        assert silence.cancelled_caught

    async def test_other_events_are_not_reported(self, device):
        await lab("event", "host1", "DEVICE_SPEED_CHANGE")
        with trio.move_on_after(0.3) as silence:
            await device.wait_event()
        assert silence.cancelled_caught

    async def test_a_fatal_event_ends_the_device(self, device):
        await lab("event", "host1", "PORT_ERR", "DEVICE_FATAL")
        with trio.fail_after(PATIENCE), pytest.raises(FabricError, match="ibsim0 has failed"):
            while True:
                await device.wait_event()
        for use in lambda: device.read_port(1), lambda: device.open_channel(1, 0, 1):
            with pytest.raises(FabricError):
                use()

    @pytest.mark.parametrize(
        ("reported", "expected"),
        [
            ({"flags": 1}, {"grh_required": True}),
            ({"state": 2}, {"active": False}),
            ({"active_speed": 128, "active_speed_ex": 256}, {"rate": 23}),
            ({"active_speed": 128, "active_speed_ex": 0}, {"rate": 21}),
        ],
    )
    async def test_ports_that_the_lab_does_not_have(self, device, monkeypatch, reported, expected):
        real, usual = device._context, device.read_port(1)
        port = real.query_port(1)
        fields = {name: getattr(port, name) for name in dir(port) if not name.startswith("_")}
        other = SimpleNamespace(
            query_port=lambda _: SimpleNamespace(**{**fields, **reported}),
            query_gid_table=real.query_gid_table,
        )
        with monkeypatch.context() as patch:
            patch.setattr(device, "_context", other)
            assert device.read_port(1) == attrs.evolve(usual, **expected)

    async def test_a_port_that_does_not_exist_is_an_error(self, device):
        for use in device.read_port, lambda port: device.open_channel(port, 0, 1):
            with pytest.raises(FabricError, match="Invalid argument"):
                use(2)
        with pytest.raises(FabricError, match="no umad device"):
            device.open_mad_channel(2, 0, 1)

    @pytest.mark.parametrize("wrong", [0, 8, "another object"])
    @pytest.mark.parametrize("wrapper", PROVED)
    async def test_another_layout_of_pyverbs_is_a_clear_error(
        self, host, monkeypatch, wrapper, wrong
    ):
        right, filler = verbs_native._first_field, b"\x55" * 1000
        address = wrong if isinstance(wrong, int) else id(filler)
        monkeypatch.setattr(
            verbs_native,
            "_first_field",
            lambda found: address if type(found).__name__ == wrapper else right(found),
        )
        with pytest.raises(FabricUnavailable, match="this version of pyverbs"):
            device = host.fabric.open(*host.fabric.devices())
            try:
                device.open_channel(1, 0, 1)
            finally:
                device.close()


def test_loading_pyverbs_leaves_logging_alone():
    program = (
        "import logging; from ibacm.fabric.verbs import VerbsFabric; VerbsFabric();"
        "print(logging.root.handlers, logging.root.level)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == f"[] {logging.WARNING}\n"
