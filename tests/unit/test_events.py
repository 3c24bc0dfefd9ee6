import contextlib
import logging
import select
import socket

import pytest

from ibacm.base.events import Events


@pytest.fixture
def events():
    return Events(logging.getLogger("ibacm"))


def is_readable(descriptor):
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


def test_only_sources_with_an_event_are_read(events):
    taken = []
    with contextlib.ExitStack() as stack:
        pairs = [[*map(stack.enter_context, socket.socketpair())] for _ in range(3)]
        for ours, _ in pairs:
            watch = events.watch([ours.fileno()], lambda ours=ours: taken.append(ours.recv(1)))
            stack.enter_context(watch)
        assert not is_readable(events.descriptor)
        pairs[0][1].send(b"a")
        pairs[2][1].send(b"c")
        assert is_readable(events.descriptor)
        events.take()
        assert sorted(taken) == [b"a", b"c"]
        assert not is_readable(events.descriptor)


def test_a_fault_in_one_handler_stops_no_other(events, caplog):
    taken = []
    with events.watch((), lambda: 1 / 0), events.watch((), lambda: taken.append(True)):
        events.take()
    events.take()
    assert (taken, caplog.messages) == ([True], ["internal error while taking an event"])
