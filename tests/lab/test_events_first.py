"""A daemon that was paused over an event and a request takes the event first."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

from libacm import Gid
from tests.lab_driver import gid_of
from tests.lab_observe import Wire, counters, raw_client, wait_for_path
from tests.messages import exchange, lookup, path, resolve, take_replies
from tests.waiting import wait_for


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), what="the pause")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def reply_on(client):
    (reply,) = take_replies(bytearray(client.recv(4096)))
    return reply


def test_a_port_event(lab):
    """Eight times, as either may be the first to wake its task."""
    pid = lab.start_ours("host1", "serve_stale no\n")
    port = Gid(gid_of("host2"))
    wait_for_path(lab, "host1", port)
    request = resolve(path(dgid=port))
    with raw_client(lab, "host1") as client:
        for _ in range(8):
            queries = counters(lab, "host1").route_query
            for _ in range(3):  # the daemon is now waiting for another hit
                exchange(client, request)
            with paused(pid):
                lab("event", "host1", "SM_CHANGE")
                client.sendall(request)
            assert reply_on(client).path.dlid == 12
            assert counters(lab, "host1").route_query == queries + 1


def test_a_peers_announcement(lab):
    pid = lab.start_ours("host1")
    lab.start_ours("host2", addresses="db ibsim0 1 default\n")
    wait_for_path(lab, "host1", "db", dlid=12)
    with raw_client(lab, "host1") as client:
        for _ in range(3):
            exchange(client, lookup("db"))
        with paused(pid):
            lab("stop", "host2")
            wire = Wire(lab)
            lab.start_ours("host3", addresses="db ibsim0 1 default\n", announce=True)
            wait_for(
                lambda: any(b"db\0" in each["payload"] for each in wire.sent("host3")),
                what="the announcement",
            )
            client.sendall(lookup("db"))
        assert reply_on(client).path.dlid == 13
