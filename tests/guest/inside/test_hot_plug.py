"""Daemons on the real verbs back end, while Soft-RoCE devices come and go."""

import json
import subprocess
import sys

import pytest
import trio

from ibacm.config.load import Config
from ibacm.daemon import Daemon, Sockets
from ibacm.fabric.interface import PortState
from ibacm.fabric.verbs import UmadFabric, VerbsFabric
from ibacm.kernel import ls_messages, netlink
from tests.guest.inside.system import PATIENCE, eventually, listeners, shell
from tests.waiting import wait_for


def test_the_program_notices_a_device_come_go_and_change_its_name(dummy1, tmp_path):
    log, options = tmp_path / "log", tmp_path / "options"
    log.touch()
    options.write_text(f"log_level 1\nlog_file {log}\n")

    def wait_for_line(text):
        wait_for(lambda: text in log.read_text(), PATIENCE, text)

    with subprocess.Popen([sys.executable, "-m", "ibacm", "-P", "-O", options]) as daemon:
        try:
            wait_for_line("device rxe0 appeared")
            assert listeners(netlink.RDMA, ls_messages.GROUP) == 1
            shell("rdma link add rxe1 type rxe netdev dummy1")
            wait_for_line("device rxe1 appeared")
            shell("rdma dev set rxe1 name renamed")
            wait_for_line("device rxe1 is now renamed")
            shell(f"timeout {PATIENCE} rdma link delete renamed")
            wait_for_line("device renamed is gone")
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    assert log.read_text().count("device rxe0") == 1


class EthernetAsInfiniBand:
    """Soft-RoCE with ports that look unplugged, so that the daemon keeps its devices open."""

    def __init__(self, fabric):
        self._fabric = fabric
        self.devices = fabric.devices

    def open(self, info):
        device = self._fabric.open(info)
        device.read_port = lambda number: PortState(active=False)
        return device


@pytest.mark.parametrize("kind", [VerbsFabric, UmadFabric])
async def test_a_device_that_the_daemon_holds_open_can_be_removed(kind, dummy1, host, log, caplog):
    def contexts(device):
        return json.loads(shell(f"rdma -j resource show {device}"))[0]["ctx"]

    others = contexts("rxe0")
    async with trio.open_nursery() as nursery:
        daemon = Daemon(Config(), EthernetAsInfiniBand(kind()), host, log, "guest")
        await nursery.start(daemon.run, Sockets([]))
        shell("rdma link add rxe1 type rxe netdev dummy1")
        await eventually(lambda: contexts("rxe1"))
        deleting = subprocess.Popen(["rdma", "link", "delete", "rxe1"])
        await eventually(lambda: deleting.poll() is not None)
        assert deleting.returncode == 0
        assert "device rxe1 is gone" in caplog.messages
        assert contexts("rxe0") == others + 1
        nursery.cancel_scope.cancel()
