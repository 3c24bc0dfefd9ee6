"""The real process, when clients take all its descriptors or flood it with absent names."""

import resource
import time
from contextlib import ExitStack

import pytest

from tests.lab_driver import Lab
from tests.messages import (
    NODELAY,
    PERF_QUERY,
    connect,
    exchange,
    lookup,
    message,
    path,
    resolve,
    take_replies,
)
from tests.processes import cpu_seconds, descriptors, megabytes
from tests.waiting import wait_for

FLOOD = 100_000
HOST2 = lookup("host2")


@pytest.fixture(scope="module")
def lab():
    with Lab("--hosts", "2", trace=False) as lab:
        lab.start_c("host2")
        yield lab


def resolve_count(sock):
    (reply,) = exchange(sock, message(PERF_QUERY))
    return int.from_bytes(reply.body[8:16], "big")


@pytest.mark.parametrize("limit", [200, 60], ids=["by its own count", "by EMFILE"])
def test_out_of_descriptors_it_serves_on_and_does_not_spin(lab, limit):
    pid = lab.start_ours("host1", wrapper=["prlimit", "--nofile=64:200"])
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, 200)) == (200, 200)
    with connect(lab.socket("host1")) as bystander, ExitStack() as hogs:
        exchange(bystander, HOST2)
        # Only now is it sure to have opened all that it needs to serve.
        at_rest = descriptors(pid) - 1  # the bystander's
        for _ in range(250):
            hogs.enter_context(connect(lab.socket("host1")))
        with connect(lab.socket("host1")) as late:
            late.sendall(HOST2)
            lab.wait_for_log("host1", "raise the limit on open files")
            before = cpu_seconds(pid)
            time.sleep(0.5)
            assert cpu_seconds(pid) - before < 0.1
            assert exchange(bystander, HOST2)[0].path.dlid == 12
            if limit == 200:  # then descriptors are left for the lab's adapter, which opens files
                assert exchange(bystander, resolve(path(dlid=1)))[0].path.dlid == 1
            hogs.close()
            assert take_replies(bytearray(late.recv(592)))[0].path.dlid == 12
    wait_for(lambda: descriptors(pid) <= at_rest)


def absent_names(flags=0):
    return [lookup(f"absent{number}", flags=flags) for number in range(FLOOD)]


def pipeline(address, clients, requests):
    """Each connection keeps all its requests in flight, and reads only what has come."""
    for start in range(0, FLOOD, 250):
        if start % (FLOOD // 4) == 0:
            sock, unread = clients.enter_context(connect(address)), bytearray()
        sock.sendall(b"".join(requests[start : start + 250]) + message(PERF_QUERY))
        # Up to the counters: a client that ran ahead without reading would no longer be read from.
        while PERF_QUERY not in [reply.opcode & 0x0F for reply in take_replies(unread)]:
            received = sock.recv(1 << 20)
            assert received
            unread += received


def pipelined(address, clients):
    pipeline(address, clients, absent_names())


def nodelay(address, clients):
    pipeline(address, clients, absent_names(NODELAY))


def vanishing(address, clients):
    for request in absent_names():
        with connect(address) as sock:
            sock.sendall(request)


@pytest.mark.parametrize("flood", [pipelined, nodelay, vanishing])
def test_a_flood_of_absent_names_leaves_it_under_120_mb(lab, flood):
    pid = lab.start_ours("host1")
    with connect(lab.socket("host1")) as bystander, ExitStack() as clients:
        flood(lab.socket("host1"), clients)
        wait_for(lambda: resolve_count(bystander) == FLOOD, timeout=120)
        wait_for(lambda: exchange(bystander, HOST2)[0].status == 0)
        peak = megabytes(pid, "VmHWM")
    print(f"peak: {peak:.0f} MB")
    assert peak < 120
