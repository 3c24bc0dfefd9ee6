"""The files under /run, in a folder that stands in for it. TCP is tested in the lab."""

import logging
import os
import select
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from ibacm.config.options import Options
from ibacm.service import descriptors, systemd
from ibacm.service.errors import ServiceError
from ibacm.service.lock import refuse_if_served
from ibacm.service.sockets import Listeners

LOG = logging.getLogger("test")


@pytest.fixture
def run():
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        yield Path(folder)


def test_a_socket_that_replaced_ours_outlives_us(run):
    with ExitStack() as cleanup, socket.socket(socket.AF_UNIX) as other:
        Listeners(cleanup, LOG, run).open(Options())
        (run / "ibacm-unix.sock").unlink()
        other.bind(str(run / "ibacm-unix.sock"))
    assert os.listdir(run) == ["ibacm-unix.sock"]


def test_a_left_over_that_cannot_be_removed_is_named(run):
    (run / "ibacm.sock").mkdir()
    with ExitStack() as cleanup, pytest.raises(ServiceError, match=r"left-over .*/ibacm\.sock"):
        Listeners(cleanup, LOG, run).open(Options())


def test_with_only_tcp_from_systemd_the_unix_socket_is_ours(run):
    tcp = socket.create_server(("127.0.0.1", 0))
    with ExitStack() as cleanup:
        sockets = Listeners(cleanup, LOG, run).adopt([tcp], Options())
        assert [sock.family for sock in sockets] == [socket.AF_UNIX, socket.AF_INET]
        assert sorted(os.listdir(run)) == ["ibacm-unix.sock", "ibacm.sock"]
    assert os.listdir(run) == []


@pytest.mark.parametrize("ending", ["never ran", "stopped", "killed"])
def test_clients_get_through_after_a_daemon_that_ran_beside_systemds_socket(run, caplog, ending):
    path = str(run / "ibacm-unix.sock")
    systemds = socket.create_server(path, family=socket.AF_UNIX)
    (run / "ibacm.sock").symlink_to("ibacm-unix.sock")
    if ending != "never ran":
        os.unlink(path)
    if ending == "killed":
        socket.create_server(path, family=socket.AF_UNIX).close()
    with ExitStack() as cleanup, socket.socket(socket.AF_UNIX) as client:
        sockets = Listeners(cleanup, LOG, run).adopt([systemds], Options())
        client.connect(str(run / "ibacm.sock"))
        assert (sockets == [systemds]) == (ending == "never ran")
        assert ("has lost its file" in caplog.text) == (ending != "never ran")


def test_looking_for_another_daemon_does_not_have_systemd_start_one(run):
    with socket.create_server(str(run / "ibacm-unix.sock"), family=socket.AF_UNIX) as systemds:
        refuse_if_served(run)
        assert not select.select([systemds], [], [], 0)[0]


def test_sockets_meant_for_another_process_are_left_alone(monkeypatch):
    monkeypatch.setenv("LISTEN_PID", str(os.getppid()))
    monkeypatch.setenv("LISTEN_FDS", "1")
    assert not descriptors.inherit(under_systemd=True)


def test_readiness_reaches_an_abstract_socket(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + manager.getsockname()[1:].decode())
        systemd.Systemd(LOG).notify("READY=1")
        assert manager.recv(100, socket.MSG_DONTWAIT) == b"READY=1"
