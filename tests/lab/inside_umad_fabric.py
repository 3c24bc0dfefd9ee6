"""The back end that needs no pyverbs. `test_fabric.py` runs these tests on host1 of a lab."""

import sys

import pytest
import trio

from ibacm.fabric.interface import FabricError
from ibacm.fabric.verbs import fabric_for
from tests import fabric_contract as contract
from tests.lab_driver import RIG


class Host:
    def __init__(self):
        self.fabric = fabric_for("none")

    async def set_cable(self, plugged):
        await trio.run_process([RIG / "lab", "link", "host1", "up" if plugged else "down"])


@pytest.fixture
def host(monkeypatch):
    assert "pyverbs" not in sys.modules
    monkeypatch.setitem(sys.modules, "pyverbs", None)
    return Host()


@pytest.fixture
def transport():
    return "umad"


class TestTables(contract.TableContract):
    pass


class TestSa(contract.SaContract):
    pass


class TestDevice(contract.DeviceContract):
    async def test_what_it_cannot_do_is_an_error(self, device):
        with pytest.raises(FabricError, match="cannot read ibsim0 port 2: Invalid argument"):
            device.read_port(2)
        with pytest.raises(FabricError, match="no queue pairs"):
            device.open_channel(1, 0, 1)
