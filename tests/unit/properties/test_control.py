"""Whatever arrives on the control socket or the metrics listener is read or clearly refused."""

from http import HTTPStatus

from hypothesis import given
from hypothesis import strategies as st

from ibacm.serve.control_protocol import (
    MAX_ADDRESSES,
    MAX_REQUEST,
    Command,
    Refusal,
    Request,
    parse_request,
)
from ibacm.serve.entries import Selection
from ibacm.serve.scrapes import judge
from libacm.addresses import Address, AddressType

ADDRESSES = st.builds(
    Address.from_wire, st.sampled_from(AddressType), st.binary(min_size=64, max_size=64)
)
WORDS = st.sampled_from([b"-", b"flush", b"list"]) | st.binary(max_size=70).map(
    lambda data: data.hex().encode()
)


@given(st.sampled_from(Command), st.lists(ADDRESSES, max_size=5))
def test_a_request_round_trips(command, addresses):
    request = Request(command, tuple(addresses), "127.61.25.1")
    assert parse_request(request.encode()) == request


@given(ADDRESSES)
def test_the_fullest_request_fits(address):
    assert len(Request(Command.FLUSH, (address,) * MAX_ADDRESSES).encode()) < MAX_REQUEST


@given(st.binary() | st.lists(WORDS).map(lambda words: b" ".join([b"1 - list", *words])))
def test_any_line_is_a_usable_request_or_is_refused(line):
    try:
        request = parse_request(line)
    except Refusal as refusal:
        assert str(refusal).isprintable()
    else:
        Selection(request.addresses)
        assert all(str(address).isprintable() for address in request.addresses)


@given(st.sampled_from([b"", b"GET ", b"PUT "]), st.binary() | st.just(b"/metrics"), st.binary())
def test_only_a_request_for_the_metrics_gets_them(method, target, headers):
    head = method + target + b" HTTP/1.1\r\n" + headers
    if judge(head) is HTTPStatus.OK:
        assert head.startswith((b"GET ", b"HEAD "))
        assert b"/metrics" in head.partition(b"\r\n")[0]
    else:
        assert (method, target) != (b"GET ", b"/metrics")
