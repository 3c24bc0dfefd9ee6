"""The simulated subnet is held to the same contract as the real back end."""

import pytest
import trio

from ibacm.fabric.simulated.subnet import Subnet
from ibacm.simulate.machine import SimulatedMachine
from tests import fabric_contract as contract


class Host(SimulatedMachine):
    async def set_cable(self, plugged):
        self.subnet.change(self.port, active=plugged)
        await trio.lowlevel.checkpoint()


@pytest.fixture
async def host(nursery):
    subnet = Subnet()
    nursery.start_soon(subnet.run)
    SimulatedMachine(subnet, 2)
    return Host(subnet, 1, pkeys=(0xFFFF, 0x8002))


@pytest.fixture(params=["verbs", "umad"])
def transport(request):
    return request.param


class TestDevice(contract.DeviceContract):
    pass


class TestChannel(contract.ChannelContract):
    pass


class TestTables(contract.TableContract):
    pass


class TestSa(contract.SaContract):
    pass
