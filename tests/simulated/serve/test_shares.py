"""One user's connections leave room for the others, and for root."""

import os
import resource
import socket
import types

import pytest

from ibacm.kernel.socket_owner import tcp_peer_user
from ibacm.serve import accept, shares
from libacm.wire import Status
from tests.messages import lookup
from tests.served_cluster import open_site, settle

ROOT, ALICE, BOB = 0, 61_001, 61_002
HOST2 = lookup("host2")


@pytest.fixture
def connect_as(monkeypatch):
    """A client's address carries its user. The lab has real users."""
    monkeypatch.setattr(
        shares, "credentials", lambda sock: (1, int(sock.getpeername().split(b"-")[1]))
    )
    sockets = []

    async def connect(site, user, count=1):
        clients = [
            await site.connect(name=f"\0{os.getpid()}-{user}-{len(sockets) + n}")
            for n in range(count)
        ]
        sockets.extend(clients)
        await settle()
        return clients

    return connect


@pytest.fixture
def open_files_176(monkeypatch):
    """That is 48 for clients, of which 6 are root's."""
    limits = {"RLIMIT_NOFILE": resource.RLIMIT_NOFILE, "getrlimit": lambda _: (176, 176)}
    monkeypatch.setattr(accept, "resource", types.SimpleNamespace(**limits))


async def test_only_the_user_past_their_share_is_turned_away(
    autojump_clock, open_files_176, connect_as
):
    async with open_site() as site:
        limits = site.host1.daemon.server.admission
        alices = await connect_as(site, ALICE, 100)
        assert all([await client.is_hung_up_on() for client in alices[21:]])
        assert (limits.open_files, limits.most_clients, limits.turned_away) == (176, 48, 79)
        assert limits.users_at_limit() == {ALICE: 21}
        assert site.host1.log.lines(f"turned away a client of user {ALICE}")
        for client in *alices[:21], *await connect_as(site, BOB, 11):
            assert (await client.ask(HOST2)).path.dlid == 12

        for user in range(62_000, 62_020):
            await connect_as(site, user, 2)
        assert site.client_count == 42
        for client in await connect_as(site, ROOT, 6):
            assert (await client.ask(HOST2)).path.dlid == 12

        for client in alices:
            client.close()
        await settle()
        assert ALICE not in limits.users_at_limit()
        assert (await (await connect_as(site, ALICE))[0].ask(HOST2)).path.dlid == 12


async def test_with_descriptors_to_spare_that_user_gets_errors_and_stays_connected(
    autojump_clock, connect_as
):
    async with open_site(limits={"clients": 16}) as site:
        alices = await connect_as(site, ALICE, 30)
        statuses = [(await client.ask(HOST2)).status for client in alices]
        assert statuses == [0] * 7 + [Status.ENOMEM] * 23
        for user in BOB, ROOT:
            assert (await (await connect_as(site, user))[0].ask(HOST2)).path.dlid == 12


@pytest.mark.parametrize(
    ("listen", "dial"), [("127.0.0.1",) * 2, ("::1",) * 2, ("::", "127.0.0.1")]
)
def test_the_kernel_names_the_user_of_a_loopback_connection(listen, dial):
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    with socket.create_server(
        (listen, 0), family=family, dualstack_ipv6=listen == "::"
    ) as listener:
        client = socket.create_connection((dial, listener.getsockname()[1]))
        with listener.accept()[0] as accepted:
            with client:
                assert tcp_peer_user(accepted) == os.geteuid()
            assert tcp_peer_user(accepted) is None
