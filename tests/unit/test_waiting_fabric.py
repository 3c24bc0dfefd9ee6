"""The daemon's back end on a node without pyverbs."""

import pytest

from ibacm.fabric import verbs
from ibacm.fabric.interface import DeviceInfo, FabricError, FabricUnavailable
from ibacm.fabric.links import Link


@pytest.fixture
def node(monkeypatch):
    class BackEnd:
        is_installed, links = False, []

        def __init__(self):
            if not self.is_installed:
                raise FabricUnavailable("install pyverbs")

        def devices(self):
            return [DeviceInfo(1, "from verbs")]

    monkeypatch.setattr(verbs, "read_links", lambda: BackEnd.links)
    return BackEnd


def test_with_no_infiniband_port_there_is_nothing_to_open(node):
    assert verbs.WaitingFabric(node).devices() == []


def test_an_adapter_that_appears_is_refused_with_the_reason_until_pyverbs_comes(node):
    fabric = verbs.WaitingFabric(node)
    node.links = [Link("mlx4_0", 1, "ACTIVE"), Link("mlx4_0", 2, "DOWN")]
    (device,) = fabric.devices()
    with pytest.raises(FabricError, match="install pyverbs"):
        fabric.open(device)
    node.is_installed = True
    assert ([each.name for each in fabric.devices()], fabric.problem) == (["from verbs"], "")
