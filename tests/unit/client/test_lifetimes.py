"""Time-outs, restarts, threads, tasks and fork()."""

import errno
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import libacm
from libacm.pool import MAX_CONNECTIONS
from tests.fake_daemons import HELD_LID, CDaemon, Daemon, Scripted, hang
from tests.waiting import wait_for


def python(script, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_hanging_daemon_times_out(start, client, run_folder):
    with pytest.raises(libacm.ServiceTimeout, match=r"in 0\.05 s") as caught:
        client(start(Scripted(hang, run_folder / "s")), 0.05).resolve("host2")
    assert caught.value.errno == errno.ETIMEDOUT
    assert isinstance(caught.value, TimeoutError)


async def test_the_default_time_out_is_30_seconds(start, autojump_clock, run_folder):
    async with libacm.aio.connect(start(Scripted(hang, run_folder / "s")).service) as acm:
        with pytest.raises(libacm.ServiceTimeout):
            await acm.perf()
    assert trio.current_time() == 30


@pytest.mark.parametrize("kind", [Daemon, CDaemon])
def test_a_late_reply_reaches_no_later_call(start, client, run_folder, kind):
    daemon = start(kind(run_folder / "s"))
    acm = client(daemon, 0.1)
    with pytest.raises(libacm.ServiceTimeout):
        acm.resolve("held", source="host1")
    wait_for(lambda: daemon.held)
    daemon.release()
    acm._pool.timeout = 30  # the short one may run out on a busy machine
    assert acm.resolve("host2", source="host1").dlid == 12


async def test_a_cancelled_call_leaves_the_client_usable(start):
    daemon = start(Daemon())
    async with libacm.aio.connect(daemon.service) as acm:
        for _ in range(MAX_CONNECTIONS + 1):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(acm.resolve, "held")
                await trio.to_thread.run_sync(wait_for, lambda: daemon.held)
                nursery.cancel_scope.cancel()
            daemon.release()
        assert (await acm.resolve("host2")).dlid == 12


@pytest.mark.parametrize("tcp", [False, True])
def test_the_first_call_after_a_restart_succeeds(start, client, run_folder, tcp):
    path = None if tcp else run_folder / "s"
    daemon = start(Daemon(path))
    acm = client(daemon)
    for successor in Daemon, CDaemon, Daemon:
        assert acm.resolve("host2").dlid == 12
        daemon.stop()
        daemon = start(successor(path, port=daemon.port))
        assert [path.dlid for path in acm.resolve_many(["host3", "host4"])] == [13, 14]
    daemon.stop()
    with pytest.raises(libacm.ServiceUnavailable):
        acm.perf()


def test_threads_get_their_own_answers_over_few_connections(start):
    daemon = start(CDaemon())
    with libacm.connect(daemon.service) as acm, ThreadPoolExecutor(32) as threads:
        lids = threads.map(lambda number: acm.resolve(f"host{number}").dlid, range(500))
        assert list(lids) == list(range(10, 510))
    assert len(daemon.connections) <= MAX_CONNECTIONS
    assert daemon.hang_ups == 0
    wait_for(lambda: daemon.open_connections() == 0)


def test_a_slow_lookup_holds_up_no_other_thread_and_outlives_close(start):
    daemon = start(CDaemon())
    with ThreadPoolExecutor() as threads, libacm.connect(daemon.service) as acm:
        slow = threads.submit(acm.resolve, "held", "host1")
        wait_for(lambda: daemon.held)
        assert acm.resolve("host2").dlid == 12
        acm.close()
        daemon.release()
        assert slow.result().dlid == HELD_LID
    wait_for(lambda: daemon.open_connections() == 0)
    with pytest.raises(libacm.AcmError, match="closed"):
        acm.resolve("host2")


def test_waiting_for_a_free_connection_counts_against_the_time_out(start):
    inside, leave = threading.Semaphore(0), threading.Event()

    def dawdle():
        inside.release()
        leave.wait()

    acm = start(libacm.Client(start(Daemon()).service, timeout=0.05))
    with ThreadPoolExecutor(MAX_CONNECTIONS) as threads:
        try:
            for _ in range(MAX_CONNECTIONS):
                threads.submit(acm.resolve_many, [None], progress=dawdle)
                inside.acquire()
            with pytest.raises(libacm.ServiceTimeout, match="busy"):
                acm.perf()
        finally:
            leave.set()


def test_a_full_backlog_is_waited_for(client, run_folder):
    path = str(run_folder / "s")
    with socket.create_server(path, family=socket.AF_UNIX, backlog=0) as listener:
        with libacm.connect(path), pytest.raises(libacm.ServiceTimeout, match="cannot connect"):
            client(path, 0.05).perf()
        listener.accept()[0].close()
        libacm.connect(path).close()


def test_fork_while_every_connection_is_busy_or_idle(start):
    daemon = start(Daemon())
    script = """
import os, sys, threading, warnings, libacm
from libacm.pool import MAX_CONNECTIONS

warnings.simplefilter("ignore", DeprecationWarning)
acm = libacm.connect(sys.argv[1])

def work(base):
    return all(acm.resolve(f"host{base + n}").dlid == base + n + 10 for n in range(100))

def fork_and_work(base):
    if child := os.fork():
        return child
    right = work(base)
    acm.close()
    os._exit(0 if right else 1)

children = [fork_and_work(1000), fork_and_work(2000)]
assert work(0)
inside, leave = threading.Semaphore(0), threading.Event()
for _ in range(MAX_CONNECTIONS):
    dawdle = lambda: (inside.release(), leave.wait())
    threading.Thread(target=lambda: acm.resolve_many([None], progress=dawdle)).start()
    inside.acquire()
children.append(fork_and_work(3000))
leave.set()
print([os.waitpid(child, 0)[1] for child in children], work(0))
"""
    assert python(script, daemon.service) == "[0, 0, 0] True\n"


def test_no_sigpipe_and_no_trouble_with_high_descriptors(run_folder):
    script = """
import os, resource, signal, socket, sys, libacm

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
for _ in range(min(1100, hard - 20)):
    os.dup(1)
with socket.create_server(sys.argv[1], family=socket.AF_UNIX) as listener:
    acm = libacm.connect(sys.argv[1], timeout=0.05)
    listener.accept()[0].close()
    try:
        acm.perf()
    except libacm.AcmError as error:
        print(type(error).__name__)
"""
    assert python(script, str(run_folder / "s")) == "ServiceTimeout\n"


def test_imports_are_lazy(start):
    script = """
import sys, libacm, ib_acme.cli

assert ib_acme.cli.main(["-S", sys.argv[1], "-f", "n", "-d", "host[2-3]"]) == 0
slow = {"trio", "asyncio", "anyio", "pyverbs", "tqdm", "prometheus_client", "ClusterShell"}
print(slow & set(sys.modules))
print(libacm.aio.connect.__module__)
"""
    assert python(script, start(Daemon()).service).endswith("set()\nlibacm.aio\n")


def test_a_stuck_name_lookup_does_not_keep_an_asyncio_program_alive():
    script = """
import asyncio, socket, threading, libacm

socket.getaddrinfo = lambda *arguments, **keywords: threading.Event().wait()
try:
    asyncio.run(libacm.aio.Client("stuck", 0.05).perf())
except libacm.ServiceTimeout:
    print("timed out")
"""
    assert python(script) == "timed out\n"
