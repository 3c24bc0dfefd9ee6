"""On the real clock, the hit loop waits in trio's place, and no other task can tell."""

import socket

import trio

from ibacm.serve import idle
from tests.messages import connect, exchange, lookup
from tests.served_cluster import PATIENCE, open_site

HOST2 = lookup("host2")


class Rounds(trio.abc.Instrument):
    count = 0

    def before_io_wait(self, timeout):
        self.count += 1


def hit(sock, count=1):
    for _ in range(count):
        assert exchange(sock, HOST2)[0].path.dlid == 12


async def test_no_waiting_under_a_virtual_clock(autojump_clock):
    assert idle.find_trio_descriptor() == -1


async def test_a_run_of_hits_needs_no_round_of_trio():
    rounds = Rounds()

    def has_quiet_run(sock):
        before = rounds.count
        hit(sock, 20)
        return rounds.count == before

    async with open_site() as site:
        trio.lowlevel.add_instrument(rounds)
        with connect(site.listener.getsockname()) as sock:
            # The daemons' own timers may interrupt some runs.
            assert await trio.to_thread.run_sync(any, map(has_quiet_run, [sock] * 500))


async def test_timers_sockets_and_misses_end_the_wait():
    """A thread's calls into trio end it too, or this would hang."""
    reader, writer = socket.socketpair()

    async def after_hits(action):
        await trio.to_thread.run_sync(lambda: (hit(sock, 50), action()))

    async with open_site() as site:
        with connect(site.listener.getsockname()) as sock, reader, writer:
            with trio.fail_after(PATIENCE):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(after_hits, lambda: writer.recv(1))
                    await trio.sleep(0.2)
                    reader.send(b"\0")
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(after_hits, lambda: (writer.send(b"\0"), writer.recv(1)))
                    await trio.lowlevel.wait_readable(reader)
                    reader.send(b"\0")
                replies = []
                await after_hits(lambda: replies.extend(exchange(sock, lookup("host3"))))
            assert replies[0].path.dlid == 13
