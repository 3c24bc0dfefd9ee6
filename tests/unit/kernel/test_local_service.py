"""Our replies to what a real kernel asked, beside those that it accepted."""

import errno
import logging
import socket
import types

import attrs
import pytest
import trio

from ibacm.base.host import InterfaceAddress
from ibacm.kernel import ipoib, ls_messages, netlink
from ibacm.kernel.netlink import Message, attribute
from ibacm.resolve.requests import AddressRequest, Answer, PathRequest
from ibacm.serve import local_service
from libacm.addresses import Address, Gid
from libacm.path import PathRecord
from libacm.wire import Status
from tests.unit.kernel.captures import LS, message_in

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
    assert request == PathRequest(path, device_port=("dummy_ib0", 1))
    assert bytes(request.path)[52:54] == b"\x12\x30"


def test_an_ip_is_resolved_from_the_interface_that_the_kernel_names(rig):
    v4, v6 = (message_in(CASES[f"IP_RESOLVE IPv{n}"]["request"]) for n in (4, 6))
    rig.replies_to(bytes(v4) + bytes(v6))
    rig.addresses.pop()
    rig.replies_to(v6)
    assert rig.requests == [
        AddressRequest(Address.of(ip), Address.of(source))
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


async def test_a_request_that_comes_with_the_stop_is_left_for_the_next_process(rig, monkeypatch):
    async def readable_as_it_stops(_):
        scope.cancel()

    monkeypatch.setattr(trio.lowlevel, "wait_readable", readable_as_it_stops)
    monkeypatch.setattr(local_service, "_check_that_replies_count", lambda: None)
    monkeypatch.setattr(netlink, "set_membership", lambda *_: None)
    monkeypatch.setattr(netlink, "pending", lambda _: pytest.fail("the request was read"))
    with socket.socket(socket.AF_UNIX) as sock, trio.CancelScope() as scope:
        await local_service.serve_kernel(sock, rig, None, LOG)
    assert scope.cancelled_caught
