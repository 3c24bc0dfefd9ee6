"""Our replies to what a real kernel asked, beside those that it accepted."""

import errno
import logging
import types
from random import Random

import attrs
import pytest
import trio

from ibacm.base.context import Context
from ibacm.base.host import InterfaceAddress
from ibacm.base.limits import Limits
from ibacm.cache.policy import Caller
from ibacm.config.load import Config
from ibacm.config.options import Options
from ibacm.kernel import ipoib, ls_messages, netlink
from ibacm.kernel.netlink import Message, attribute
from ibacm.resolve.requests import AddressRequest, Answer, PathRequest
from ibacm.serve import local_service
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.kernel_captures import LS, PlayedSocket, message_in

CASES = {case["name"]: case for case in LS["cases"]}
OURS, THEIRS = Gid("fe80::200:0:0:101"), Gid("fe80::200:0:0:201")
RECORD = bytes.fromhex(CASES["reversible"]["result"]["paths"][0]["record"])
REQUEST = message_in(CASES["reversible"]["request"])
LOG = logging.getLogger("ibacm")


class Rig:
    def __init__(self):
        self.answer = Answer(Status.SUCCESS, RECORD)
        self.requests, self.refusals = [], []
        self.addresses = [
            InterfaceAddress(Address.of("10.0.0.1"), OURS, 0x8001),
            InterfaceAddress(Address.of("198.51.100.1"), OURS, 0xFFFF),
            InterfaceAddress(Address.of("2001:db8:1::1"), OURS, 0xFFFF),
        ]

    def resolve(self, request, reply):
        self.requests.append(request)
        reply(self.answer)

    def count_refusal(self, status):
        self.refusals.append(status)

    def replies_to(self, request):
        replies = []
        host = types.SimpleNamespace(interface_addresses=lambda: self.addresses)
        local_service.LocalService(replies.append, self, host, LOG).handle(bytes(request))
        return replies


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(ipoib, "read_interface", {3: ipoib.Interface(3, OURS, 0xFFFF)}.get)
    return Rig()


def failure(request):
    return Message(request.type, 0x100, request.sequence)


@pytest.mark.parametrize(
    "name", ["reversible", "one way", "rdma_cm route IPv4", "IP_RESOLVE IPv4", "IP_RESOLVE IPv6"]
)
def test_replies_are_those_the_kernel_accepted(rig, name):
    assert rig.replies_to(message_in(CASES[name]["request"])) == [message_in(CASES[name]["reply"])]


@pytest.mark.parametrize(("path_use", "reversible"), [(0, True), (1, False), (2, True)])
def test_all_that_is_asked_reaches_the_resolver(rig, path_use, reversible):
    body = REQUEST.body[:65] + bytes([path_use]) + REQUEST.body[66:]
    rig.replies_to(attrs.evolve(REQUEST, body=body))
    (request,) = rig.requests
    path = PathRecord(
        0x0106_1D2F, THEIRS, OURS, traffic_class=0x20, num_paths=1, pkey=0x8001, qos_class=0x123
    )
    path = attrs.evolve(path, reversible=reversible)
    assert request == PathRequest(path, device_port=("dummy_ib0", 1), caller=Caller.KERNEL)
    assert bytes(request.path)[52:54] == b"\x12\x30"


def test_an_ip_is_resolved_from_the_interface_that_the_kernel_names(rig):
    v4, v6 = (message_in(CASES[f"IP_RESOLVE IPv{n}"]["request"]) for n in (4, 6))
    rig.replies_to(bytes(v4) + bytes(v6))
    rig.addresses.pop()
    rig.replies_to(v6)
    assert rig.requests == [
        AddressRequest(Address.of(ip), Address.of(source), caller=Caller.KERNEL)
        for ip, source in [
            ("203.0.113.9", "198.51.100.1"),
            ("2001:db8:2::9", "2001:db8:1::1"),
            ("2001:db8:2::9", "198.51.100.1"),
        ]
    ]
    rig.addresses.pop()
    assert rig.replies_to(v4) == [failure(v4)]
    assert rig.refusals == [Status.ESRCADDR]


@pytest.mark.parametrize("name", ["error reply", "IP_RESOLVE error reply"])
@pytest.mark.parametrize(
    "answer", [Answer(Status.ENODATA), Answer(Status.ETIMEDOUT, RECORD), Answer(Status.SUCCESS)]
)
def test_no_path_is_a_failure_reply(rig, name, answer):
    rig.answer = answer
    assert rig.replies_to(message_in(CASES[name]["request"])) == [message_in(CASES[name]["reply"])]


def test_a_one_way_path_is_not_passed_off_as_reversible(rig):
    rig.answer = Answer(Status.SUCCESS, bytes(PathRecord(dlid=7)))
    assert rig.replies_to(REQUEST) == [failure(REQUEST)]
    assert rig.replies_to(message_in(CASES["one way"]["request"]))[0].body


@pytest.mark.parametrize(
    "changes",
    [
        {"body": REQUEST.body[:40]},
        {"body": REQUEST.body[:68]},
        {"body": REQUEST.body[:-4]},
        {"body": REQUEST.body + attribute(0x2000 | 99, b"")},
        {"body": REQUEST.body + attribute(4, bytes(15))},
        {"body": REQUEST.body + attribute(8, b"\xff\xff")},
        {"type": ls_messages.RESOLVE + 7},
        {"type": ls_messages.IP_RESOLVE, "body": bytes(4)},
    ],
)
def test_a_malformed_request_fails_at_once_and_uncounted(rig, changes):
    request = attrs.evolve(REQUEST, **changes)
    assert rig.replies_to(request) == [failure(request)]
    assert rig.requests == rig.refusals == []


def test_an_unknown_optional_attribute_is_ignored(rig):
    request = attrs.evolve(REQUEST, body=REQUEST.body + attribute(99, b"x"))
    assert rig.replies_to(request) == [message_in(CASES["reversible"]["reply"])]


def test_what_is_no_request_gets_no_reply(rig):
    (refusal,) = CASES["listener without CAP_NET_ADMIN"]["received_afterwards"]
    for datagram in [bytes.fromhex(refusal), Message(5 << 10), bytes(REQUEST)[:-1], b"\0"]:
        assert rig.replies_to(datagram) == []


def test_a_reply_that_cannot_be_sent_does_not_reach_the_resolver_as_an_error(rig, caplog):
    def send(_):
        raise OSError(errno.EBADF, "closed")

    local_service.LocalService(send, rig, None, LOG).handle(bytes(REQUEST))
    assert len(caplog.messages) == 1
    assert "cannot reply" in caplog.text


def test_a_kernel_without_rdma_is_no_warning(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    monkeypatch.setattr(netlink, "open_socket", refuse)
    caplog.set_level(logging.INFO)
    assert local_service.open_socket(LOG) is None
    assert [(each.levelname, "no RDMA netlink" in each.message) for each in caplog.records] == [
        ("INFO", True)
    ]


@pytest.mark.parametrize("name", ["reversible", "IP_RESOLVE IPv4"])
def test_a_fault_in_the_resolver_declines_that_request_alone(rig, name, caplog):
    def fail_once(*_):
        del rig.resolve
        raise KeyError

    rig.resolve, request = fail_once, message_in(CASES[name]["request"])
    replies = rig.replies_to(bytes(request) + bytes(REQUEST))
    assert replies == [failure(request), message_in(CASES["reversible"]["reply"])]
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


@pytest.mark.parametrize("name", ["reversible", "IP_RESOLVE IPv4"])
def test_a_fault_in_a_later_answer_does_not_reach_the_lookup(rig, name, caplog):
    waiting, request = [], message_in(CASES[name]["request"])
    rig.resolve = lambda _, reply: waiting.append(reply)
    replies = rig.replies_to(request)
    waiting[0](Answer(Status.SUCCESS, None))
    waiting[0](rig.answer)
    assert replies == [failure(request)]
    assert [record.exc_info[0] for record in caplog.records] == [TypeError]


class Served:
    """`serve_kernel` on a played socket, with one request that is ready to be read."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.replies, self.memberships = rig, [], []
        self.socket = PlayedSocket()
        self.socket.waiting.append(bytes(REQUEST))
        self.socket.setblocking = self.socket.setsockopt = lambda *_: None
        self.context = Context(Config(Options(), (), {}), None, LOG, Limits(), Random())
        self.scope = trio.CancelScope()
        self.hits = None
        monkeypatch.setattr(local_service, "_check_that_replies_count", lambda: None)
        monkeypatch.setattr(netlink, "set_membership", lambda *a: self.memberships.append(a[2]))
        monkeypatch.setattr(netlink, "send", lambda _, reply: self.replies.append(reply))

    async def serve_kernel(self, sock, take):
        """In place of the server."""
        take(None)

    async def run(self, waiting=None):
        self.scope.deadline = trio.current_time() + 1
        with self.scope:
            await local_service.serve_kernel(self.socket, self.rig, self.context, self, waiting)


@pytest.fixture
def served(rig, monkeypatch):
    return Served(rig, monkeypatch)


async def test_an_event_that_waits_is_taken_before_the_request(served, rig, autojump_clock):
    def take_event():
        if not served.socket.waiting:  # it came just before the request was read
            rig.answer = Answer(Status.ENODATA)

    with served.context.events.watch((), take_event):
        await served.run()
    assert served.replies == [failure(REQUEST)]


async def test_with_kernel_requests_off_a_units_socket_leaves_the_group(served, autojump_clock):
    served.context.config = Config(Options(kernel_requests=False), (), {})
    inherited = attrs.evolve(REQUEST, sequence=99)
    waiting = {0: bytes(inherited)}
    await served.run(waiting)
    assert served.memberships == [False]
    assert (served.replies, waiting) == ([failure(inherited), failure(REQUEST)], {})
    assert served.rig.requests == []


async def test_a_units_socket_that_may_not_leave_the_group_stops_nothing(
    served, autojump_clock, monkeypatch, caplog
):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(netlink, "set_membership", refuse)
    await served.run()
    assert served.scope.cancelled_caught
    assert "remove ListenNetlink=" in caplog.messages[-1]
