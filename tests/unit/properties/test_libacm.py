"""libacm's codecs and parsers, on any input."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from libacm import AcmError, PathRecord, queries, reports, wire
from libacm.addresses import Address, AddressType
from libacm.path import PATH_RECORD
from libacm.services import parse_service
from libacm.transactions import split_replies
from libacm.wire import ENDPOINT_HEADER, ENTRY, HEADER, Entry, Opcode
from tests.layouts import check_layout, layouts_and_bytes

fields = st.binary(min_size=64, max_size=64)
addresses = st.builds(Address.from_wire, st.sampled_from(AddressType), fields)
opcodes = st.sampled_from(Opcode)
NO_TID = queries.NO_TID


@given(layouts_and_bytes(HEADER, ENTRY, ENDPOINT_HEADER, PATH_RECORD))
def test_derived_codecs_equal_their_declarations(case):
    check_layout(*case)


@given(addresses, st.none() | addresses, st.sampled_from([0, wire.NODELAY]))
def test_spliced_requests_equal_the_declared_ones(destination, source, flags):
    query = queries.address_query(destination, source, flags)
    if isinstance(query.destination, PathRecord):
        expected = [Entry(flags, wire.PATH_TYPE, bytes(query.destination))]
    else:
        expected = [Entry.of(wire.SOURCE, source)] if source else []
        expected.append(Entry.of(flags | wire.DESTINATION, destination))
    declared = wire.message(Opcode.RESOLVE, b"".join(map(ENTRY.encode, expected)), tid=NO_TID)
    assert query.request.lower() == declared.lower()  # sources that differ in case are one
    assert query.request[-64:] == declared[-64:]


@given(fields, st.none() | addresses, st.integers(0, 255), st.binary(min_size=8, max_size=8))
def test_sliced_replies_equal_the_declared_ones(record, source, status, tid):
    entries = [Entry(wire.PATH_REPLY_FLAGS, wire.PATH_TYPE, record)]
    entries += [Entry.of(wire.SOURCE, source)] if source else []
    body = b"".join(map(ENTRY.encode, entries))
    reply = wire.message(Opcode.RESOLVE, body, tid=tid, status=status)
    outcome = queries.read_outcome(queries.query_for("host2", None, 0), reply)
    assert reply[queries.TID_AT : HEADER.size] == tid
    if status:
        assert outcome.status == status
    else:
        assert outcome == (PathRecord.from_bytes(record), source)


@given(opcodes, st.lists(st.binary(max_size=200), max_size=5), st.integers(1, 300))
def test_replies_are_framed_alike_however_they_are_cut(opcode, bodies, piece):
    replies = [wire.message(opcode | wire.REPLY, body, tid=NO_TID) for body in bodies]
    stream, buffer, framed = b"".join(replies), bytearray(), []
    for start in range(0, len(stream), piece):
        buffer += stream[start : start + piece]
        framed += split_replies(buffer, opcode)
    assert (framed, buffer) == (replies, b"")


@given(opcodes, st.binary(min_size=3, max_size=3), st.binary(max_size=400), st.binary(max_size=40))
def test_any_reply_gives_a_value_or_an_acm_error(opcode, data, body, trailer):
    buffer = bytearray(wire.message(opcode, body, tid=NO_TID, data=data) + trailer)
    with contextlib.suppress(AcmError):
        for reply in split_replies(buffer, opcode):
            if opcode == Opcode.PERF_QUERY:
                assert len(reports.read_counters(reply)) == 7
            elif opcode == Opcode.EP_QUERY:
                endpoint = reports.read_endpoint(reply, 1)
                assert (reports.default_source([endpoint]) is None) == (not endpoint.addresses)
            else:
                outcome = queries.read_outcome(queries.query_for("host2", None, 0), reply)
                assert isinstance(outcome, (queries.Answer, AcmError))


@given(st.text() | st.text("[]:/a1 .%"), st.integers(0, 70000))
def test_any_service_is_usable_or_refused(text, port):
    with contextlib.suppress(AcmError):
        service = parse_service(f"{text}:{port}")
        assert service.name.isprintable()
        assert service.address
        assert service.port is None or 0 < service.port <= 0xFFFF


@given(st.text() | st.integers() | st.ip_addresses() | st.floats() | st.binary())
def test_any_destination_makes_a_request_or_is_refused(destination):
    (query,) = queries.queries_for([destination], None, 0)
    assert isinstance(query, AcmError) or len(query.request) == HEADER.size + ENTRY.size
