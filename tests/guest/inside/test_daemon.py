"""Whole daemons between the real kernel and the simulated subnet.

The guest's InfiniBand device has no verbs, so a simulated adapter with its name and GID stands
in for it.
"""

import concurrent.futures
import contextlib
import errno
import socket

import attrs
import pytest
import trio

from ibacm.base.host import InterfaceAddress
from ibacm.config.load import Config
from ibacm.daemon import Daemon, Sockets
from ibacm.kernel import ls_messages, netlink
from ibacm.serve import local_service
from ibacm.serve.handover import Handover
from ibacm.serve.journal import Journal
from libacm.addresses import Address
from libacm.path import PathRecord
from libacm.wire import Status
from tests.guest import dummy_ib
from tests.guest.inside.peers import open_peers
from tests.guest.inside.system import PATIENCE, eventually, listeners, shell, without_net_admin
from tests.simulated.cluster import open_cluster
from tests.unit.kernel.captures import LS
from tests.waiting import wait_for

DGID, SGID, TRAFFIC_CLASS, REVERSIBLE, PKEY, QOS_CLASS = (1 << n for n in (2, 3, 10, 11, 13, 14))
PARTITIONS = (0xFFFF, 0x8001)
TO_HOST2 = PathRecord(dgid="fe80::200:0:0:201", sgid=dummy_ib.GID, reversible=True, pkey=0xFFFF)


@pytest.fixture(scope="module", autouse=True)
def patient_kernel():
    """It outwaits these tests, so a fallback that they see was prompted by a reply."""
    set_timeout, milliseconds = ls_messages.RESOLVE + 1, netlink.u32(2, 2000 * PATIENCE)
    with netlink.open_socket(netlink.RDMA) as sock:
        netlink.Requester(sock).ask(set_timeout, milliseconds)


@pytest.fixture
async def cluster():
    async with open_cluster() as subnet:
        yield subnet


@contextlib.asynccontextmanager
async def running(node, host, sock, clients=(), handover=None):
    node.daemon = Daemon(Config(), node.machine.fabric, host, node.log, node.name)
    async with trio.open_nursery() as nursery:
        await nursery.start(node.daemon.run, Sockets(clients, sock, handover))
        yield
        nursery.cancel_scope.cancel()


@pytest.fixture
def host1(cluster, ib0):
    node = cluster.add(PARTITIONS)
    node.port.adapter.name = "dummy_ib0"
    return node


@pytest.fixture
def host2(cluster, host1):
    return cluster.add(PARTITIONS)


@pytest.fixture
def kernel_socket(log):
    with local_service.open_socket(log) as sock:
        yield sock


@pytest.fixture
async def daemon(host1, host2, host, kernel_socket):
    async with running(host1, host, kernel_socket):
        yield


async def in_thread(function, *arguments):
    with trio.fail_after(PATIENCE):
        return await trio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


async def kernels_path(wanted=TO_HOST2, mask=DGID | SGID | PKEY | REVERSIBLE):
    """What `ib_sa_path_rec_get()` gives its caller: a record and its flags, or an errno."""
    result = await in_thread(dummy_ib.query, mask, bytes(wanted))
    if result["status"]:
        return -result["status"]
    (path,) = result["paths"]
    return PathRecord.from_bytes(bytes.fromhex(path["record"])), path["flags"]


async def test_the_kernel_gets_our_path_and_does_not_ask_the_sa(daemon, host1, host2):
    for mask, flags in [(DGID | SGID | PKEY | REVERSIBLE, 0x2B), (DGID | SGID, 0x0A), (DGID, 0x0A)]:
        path, given = await kernels_path(mask=mask)
        assert (path.dlid, path.slid, given) == (host2.lid, host1.lid, flags)
    assert path == await host1.path(host2.gid)
    assert dummy_ib.sa_queries() == 0
    assert len(host1.path_queries()) == 1
    assert (host1.counters.resolve, host1.counters.route_cache) == (4, 3)


async def test_with_a_table_in_the_kernels_requests_send_nothing(daemon, cluster, host1, host2):
    await host1.daemon.resolver.devices.ports[0].prefetcher.fetch_now()
    service_id = 0b11  # rdma_cm always gives one
    wanted = attrs.evolve(TO_HOST2, service_id=0x106_1D2F)
    path, _ = await kernels_path(wanted, service_id | DGID | SGID | PKEY | REVERSIBLE)
    sa = cluster.subnet.sa
    assert attrs.evolve(path, service_id=0) == sa.find_path(TO_HOST2)
    assert (sa.table_queries, sa.path_queries, dummy_ib.sa_queries()) == (1, 0, 0)


async def test_the_kernels_classes_reach_the_sa(daemon, cluster, host1):
    cluster.subnet.sa.service_level = lambda query: 5 if query.qos_class == 0x123 else 0
    wanted = attrs.evolve(TO_HOST2, qos_class=0x123, traffic_class=0x20)
    path, _ = await kernels_path(wanted, DGID | SGID | REVERSIBLE | QOS_CLASS | TRAFFIC_CLASS)
    assert (path.sl, path.traffic_class) == (5, 0x20)


async def test_with_no_path_the_kernel_turns_to_the_sa_at_once(daemon, host1):
    unknown_port = attrs.evolve(TO_HOST2, dgid="fe80::99")
    unknown_partition = attrs.evolve(TO_HOST2, pkey=0x8005)
    for count, wanted in enumerate([unknown_port, unknown_partition], 1):
        assert await kernels_path(wanted) == errno.EIO
        assert dummy_ib.sa_queries() == count
    assert host1.counters.resolve == host1.counters.error + host1.counters.no_data == 2


async def test_rdma_cm_resolves_an_address_beyond_a_gateway_and_its_route(daemon, host1, host2):
    ips = ["203.0.113.9", "2001:db8:2::9"]
    host2.machine.interfaces += [InterfaceAddress(Address.of(ip), host2.gid, 0xFFFF) for ip in ips]
    await host2.start()

    async def connect(ip):
        # The kernel waits out the whole window even after a reply, so it starts short and grows.
        for milliseconds in 2_000, 10_000, 60_000:
            with contextlib.closing(dummy_ib.Connection()) as connection:
                outcome = await in_thread(connection.resolve_address, ip, milliseconds)
                if outcome["event"] == "ADDR_RESOLVED":
                    assert (await in_thread(connection.resolve_route))["event"] == "ROUTE_RESOLVED"
                    assert PathRecord.from_bytes(connection.path()).dlid == host2.lid
                    return
        pytest.fail(f"{ip}: {outcome}")

    async with trio.open_nursery() as nursery:
        for ip in ips:
            nursery.start_soon(connect, ip)
    assert dummy_ib.sa_queries() == 0
    assert host1.counters.resolve >= 4  # an address and a route each, and any further tries


async def test_a_request_from_a_process_is_ignored(daemon, host1, kernel_socket):
    with netlink.open_socket(netlink.RDMA) as process:
        process.sendto(bytes.fromhex(LS["cases"][1]["request"]), kernel_socket.getsockname())
    await kernels_path()
    assert host1.counters.resolve == 1


async def test_requests_are_answered_after_an_overrun(daemon, host1, kernel_socket):
    await kernels_path()
    netlink.make_room(kernel_socket, 0)
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        queries = [pool.submit(dummy_ib.query, DGID, bytes(TO_HOST2)) for _ in range(12)]
        wait_for(dummy_ib.sa_queries, PATIENCE)  # this holds up the daemon
        await eventually(lambda: all(query.done() for query in queries))
    answered = sum(query.result()["status"] == 0 for query in queries)
    assert 0 < answered == 12 - dummy_ib.sa_queries()
    assert host1.log.lines("path requests were lost")
    assert (await kernels_path())[0].dlid


async def test_a_waiting_request_outlives_a_restart(cluster, host1, host2, host, kernel_socket):
    def run_with(journal):
        return running(host1, host, kernel_socket, [listener], Handover(journal, host1.log))

    journal = Journal(None, host1.log)
    listener = socket.create_server("\0restart", family=socket.AF_UNIX)
    with listener, concurrent.futures.ThreadPoolExecutor(1) as pool:
        async with run_with(journal):
            cluster.subnet.sa.is_running = False
            query = pool.submit(dummy_ib.query, DGID, bytes(TO_HOST2))
            await eventually(lambda: host1.counters.resolve)
            host1.daemon.server.hand_over()
        cluster.subnet.sa.is_running = True
        async with run_with(Journal(journal.fd, host1.log)):
            await eventually(query.done)
    (path,) = query.result()["paths"]
    assert PathRecord.from_bytes(bytes.fromhex(path["record"])).dlid == host2.lid
    assert dummy_ib.sa_queries() == 0


async def test_without_cap_net_admin_it_does_not_listen(host1, host, log, caplog):
    def listening():
        return listeners(netlink.RDMA, ls_messages.GROUP)

    with netlink.open_socket(netlink.RDMA, ls_messages.GROUP) as systemds:
        with without_net_admin():
            assert local_service.open_socket(log) is None
            assert "needs CAP_NET_ADMIN" in caplog.text
            async with running(host1, host, systemds):
                await eventually(lambda: host1.log.lines("needs CAP_NET_ADMIN"))
                assert listening() == 0
        assert await kernels_path() == errno.ENETDOWN
        assert dummy_ib.sa_queries() == 1
        async with running(host1, host, systemds):
            await eventually(listening)


async def test_ipoib_addresses_are_found_and_followed(daemon, host1, host2):
    def ours():
        return {
            (str(address), endpoint.info.pkey)
            for endpoint in host1.endpoints
            for address in endpoint.addresses
            if address.is_ip
        }

    at_start = {("198.51.100.1", 0xFFFF), ("2001:db8:1::1", 0xFFFF)}
    assert ours() == at_start
    shell("""
        ip link add link ib0 name ib0.8001 up type ipoib pkey 0x8001
        ip address add 2001:db8:3::1/64 dev ib0.8001 nodad
        ip address add 198.51.100.7/24 dev ib0
    """)
    await eventually(
        lambda: ours() - at_start == {("2001:db8:3::1", 0x8001), ("198.51.100.7", 0xFFFF)}
    )
    await host2.start()
    assert (await host2.path("198.51.100.7", "host2")).dlid == host1.lid
    shell("ip link delete ib0.8001; ip address del 198.51.100.7/24 dev ib0")
    await eventually(lambda: ours() == at_start)
    assert await host1.status("host2", "198.51.100.7") == Status.ESRCADDR


async def test_a_peer_without_a_daemon_is_resolved(carrier, daemon, host1, host2):
    async with open_peers() as peers:
        for ip in ["198.51.100.2", "2001:db8:1::2"]:
            peers.gids[ip] = host2.gid
            assert (await host1.path(ip)).dlid == host2.lid
            assert "all" in peers.asked_for(ip)
    assert host2.daemon is None
