"""A daemon that was paused over an event and a request takes the event first."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from libacm import Gid
from tests.lab_driver import gid_of
from tests.lab_observe import Wire, counters, raw_client, wait_for_path
from tests.messages import exchange, lookup, path, resolve, take_replies
from tests.waiting import wait_for

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207


def ptrace(request, thread):
    assert ctypes.CDLL(None).ptrace(request, thread, None, None) == 0


def wait_until_no_thread_runs(pid):
    def states():
        stats = Path(f"/proc/{pid}/task").glob("*/stat")
        return {stat.read_text().rpartition(") ")[2][0] for stat in stats}

    wait_for(lambda: states() <= {"S", "t"}, what="the daemon's threads to sleep")


@contextmanager
def paused(pid):
    """Only the main thread. SIGSTOP would also stop the lab's adapter, which is another thread."""
    wait_until_no_thread_runs(pid)
    ptrace(PTRACE_SEIZE, pid)
    ptrace(PTRACE_INTERRUPT, pid)
    os.waitpid(pid, 0)
    try:
        yield
        wait_until_no_thread_runs(pid)
    finally:
        ptrace(PTRACE_DETACH, pid)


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
