"""A daemon in the test's own process, between the kernel's path requests and OpenSM."""

import concurrent.futures
import contextlib
import errno
import json
import socket
from pathlib import Path

import attrs
import pytest
import trio

from ibacm.config.load import Config
from ibacm.config.options import Options
from ibacm.daemon import Daemon, Sockets
from ibacm.fabric.verbs import VerbsFabric
from ibacm.kernel import ls_messages, netlink
from ibacm.serve import local_service
from ibacm.serve.handover import Handover
from ibacm.serve.journal import Journal
from tests.guest.inside.scenarios import PARTITIONS, silent_sa, start_sm
from tests.guest.inside.system import eventually, listeners, shell, without_net_admin
from tests.guest_fabric import PATIENCE, kernel_path, node1, node2
from tests.waiting import wait_for

CAPTURES = Path(__file__).parents[3] / "fixtures/kernel-ls.json"
TO_NODE2 = {"dgid": node2.gid(), "sgid": node1.gid(), "reversible": True, "pkey": 0xFFFF}

pytestmark = pytest.mark.usefixtures("patient_kernel")


@contextlib.asynccontextmanager
async def running(host, log, sock, clients=(), handover=None, **options):
    daemon = Daemon(Config(Options(**options)), VerbsFabric(), host, log, "node1")
    async with trio.open_nursery() as nursery:
        await nursery.start(daemon.run, Sockets(clients, sock, handover))
        yield daemon
        nursery.cancel_scope.cancel()


@pytest.fixture
def kernel_socket(log):
    with local_service.open_socket(log) as sock:
        yield sock


@pytest.fixture
async def daemon(host, log, kernel_socket):
    async with running(host, log, kernel_socket) as daemon:
        yield daemon


@pytest.fixture
def kernel_queries():
    """How often the kernel has asked the SA itself during this test."""
    before = node1.kernel_queries()
    return lambda: node1.kernel_queries() - before


def counters(daemon):
    return daemon.context.totals.read()


async def ask(**wanted):
    with trio.fail_after(PATIENCE):
        return await trio.to_thread.run_sync(lambda: kernel_path(**wanted), abandon_on_cancel=True)


async def test_the_kernel_gets_from_us_the_path_that_the_sa_gives_it(host, log, kernel_queries):
    expected, _ = await ask(**TO_NODE2)
    assert (expected.dlid, expected.slid, kernel_queries()) == (102, 101, 1)
    one_way = {"dgid": node2.gid(), "sgid": node1.gid()}
    with local_service.open_socket(log) as sock:
        async with running(host, log, sock) as daemon:
            for wanted, flags in (TO_NODE2, 0x2B), (one_way, 0x0A), ({"dgid": node2.gid()}, 0x0A):
                path, given = await ask(**wanted)
                assert (attrs.evolve(path, num_paths=expected.num_paths), given) == (
                    expected,
                    flags,
                )
            counted = counters(daemon)
    assert (counted.resolve, counted.route_query, counted.route_cache) == (3, 1, 2)
    assert kernel_queries() == 1


async def test_with_no_path_the_kernel_turns_to_the_sa_at_once(daemon, kernel_queries):
    for count, unknown in enumerate([{"dgid": "fe80::99"}, {"pkey": 0x8005}], 1):
        assert await ask(**TO_NODE2 | unknown) == errno.EINVAL  # the SA has none either
        assert kernel_queries() == count
    counted = counters(daemon)
    assert counted.resolve == counted.error + counted.no_data == 2


async def test_a_request_from_a_process_is_ignored(daemon, kernel_socket):
    request = json.loads(CAPTURES.read_text())["cases"][1]["request"]
    with netlink.open_socket(netlink.RDMA) as process:
        process.sendto(bytes.fromhex(request), kernel_socket.getsockname())
    await ask(**TO_NODE2)
    assert counters(daemon).resolve == 1


async def test_requests_are_answered_after_an_overrun(
    daemon, kernel_socket, kernel_queries, caplog
):
    await ask(**TO_NODE2)
    netlink.make_room(kernel_socket, 0)
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        queries = [pool.submit(kernel_path, **TO_NODE2) for _ in range(12)]
        wait_for(kernel_queries, PATIENCE)  # this holds up the daemon
        await eventually(lambda: all(query.done() for query in queries))
    assert {query.result()[0].dlid for query in queries} == {102}
    lost = kernel_queries()
    assert 0 < counters(daemon).resolve - 1 == 12 - lost
    assert "path requests were lost" in caplog.text
    assert ((await ask(**TO_NODE2))[0].dlid, kernel_queries()) == (102, lost)


async def test_a_waiting_request_outlives_a_restart(host, log, kernel_socket, kernel_queries):
    def run_with(journal):
        return running(host, log, kernel_socket, [listener], Handover(journal, log))

    journal = Journal(None, log)
    listener = socket.create_server("\0restart", family=socket.AF_UNIX)
    with listener, concurrent.futures.ThreadPoolExecutor(1) as pool:
        with silent_sa():
            async with run_with(journal) as daemon:
                query = pool.submit(kernel_path, **TO_NODE2)
                await eventually(lambda: counters(daemon).resolve)
                daemon.server.hand_over()
        async with run_with(Journal(journal.fd, log)):
            await eventually(query.done)
    assert (query.result()[0].dlid, kernel_queries()) == (102, 0)


async def test_without_cap_net_admin_it_does_not_listen(host, log, caplog, kernel_queries):
    def listening():
        return listeners(netlink.RDMA, ls_messages.GROUP)

    with netlink.open_socket(netlink.RDMA, ls_messages.GROUP) as systemds:
        with without_net_admin():
            assert local_service.open_socket(log) is None
            assert caplog.text.count("needs CAP_NET_ADMIN") == 1
            async with running(host, log, systemds):
                await eventually(lambda: caplog.text.count("needs CAP_NET_ADMIN") == 2)
                assert listening() == 0
        assert ((await ask(**TO_NODE2))[0].dlid, kernel_queries()) == (102, 1)
        async with running(host, log, systemds):
            await eventually(listening)


async def test_with_kernel_requests_off_a_units_socket_delays_no_query(host, log, kernel_queries):
    with (
        netlink.open_socket(netlink.RDMA, ls_messages.GROUP) as systemds,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        activating = pool.submit(kernel_path, **TO_NODE2)
        await trio.lowlevel.wait_readable(systemds)
        async with running(host, log, systemds, kernel_requests=False) as daemon:
            await eventually(activating.done)
            assert listeners(netlink.RDMA, ls_messages.GROUP) == 0
            paths = activating.result()[0], (await ask(**TO_NODE2))[0]
            assert ([path.dlid for path in paths], kernel_queries()) == ([102, 102], 2)
            assert counters(daemon).resolve == 0


async def test_ipoib_addresses_are_found_and_followed(changed_sm, ib0, daemon):
    def ours():
        return {
            (str(address), endpoint.info.pkey)
            for endpoint in daemon.resolver.endpoints
            for address in endpoint.addresses
            if address.is_ip and str(address) != node1.gid()
        }

    at_start = {("10.0.0.1", 0xFFFF), ("2001:db8:1::1", 0xFFFF)}
    assert ours() == at_start
    await trio.to_thread.run_sync(start_sm, "--Pconfig", PARTITIONS)
    shell("""
        ip link add link ib0 name ib0.8002 up type ipoib pkey 0x8002
        ip address add 2001:db8:3::1/64 dev ib0.8002 nodad
        ip address add 10.0.0.7/16 dev ib0
    """)
    await eventually(lambda: ours() - at_start == {("2001:db8:3::1", 0x8002), ("10.0.0.7", 0xFFFF)})
    shell("ip link delete ib0.8002; ip address del 10.0.0.7/16 dev ib0")
    await eventually(lambda: ours() == at_start)
