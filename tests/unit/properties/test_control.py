"""Whatever arrives on the control socket or the metrics listener is read or clearly refused."""

import json
from http import HTTPStatus

from hypothesis import example, given
from hypothesis import strategies as st

from ib_acme.commands import listing
from ib_acme.control import Control, Exit, Failure
from ib_acme.hosts.destinations import addresses_for, read_node_sets
from ib_acme.terminal import table
from ibacm.admin.entries import Selection
from ibacm.admin.protocol import (
    MAX_ADDRESSES,
    MAX_REQUEST,
    Command,
    Condition,
    Refusal,
    Request,
    Row,
    parse_request,
)
from ibacm.admin.schema import EndpointId
from ibacm.admin.scrapes import status_for
from ibacm.cache.state import Origin
from libacm.addresses import Address, AddressType, Gid
from libacm.path import PathRecord

SIMULATED = Control(None, "", 1, "127.61.25.1")  # for which no name is looked up
TYPED = st.text("az019[]-,*?!:. \\\x1b", max_size=9)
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
    if status_for(head) is HTTPStatus.OK:
        assert head.startswith((b"GET ", b"HEAD "))
        assert b"/metrics" in head.partition(b"\r\n")[0]
    else:
        assert (method, target) != (b"GET ", b"/metrics")


@given(st.lists(TYPED, min_size=1, max_size=2))
def test_typed_destinations_never_come_to_none_which_would_flush_all(arguments):
    try:
        assert addresses_for(read_node_sets(arguments), SIMULATED)
    except Failure as failure:
        assert failure.status is Exit.USAGE


ORIGINS = st.none() | st.sampled_from([origin.value for origin in Origin])
ROWS = st.builds(
    Row,
    key=ADDRESSES.map(lambda address: address.key.hex()),
    variant=st.dictionaries(st.sampled_from(["qos_class", "service_id"]), st.integers(1)),
    state=st.sampled_from([condition.name for condition in Condition]),
    path=st.just("") | st.binary(min_size=64, max_size=64).map(bytes.hex),
    gid=st.none() | st.binary(min_size=16, max_size=16).map(Gid),
    age=st.none() | st.floats(0, 1e9),
    hits=st.integers(0),
    address_origin=ORIGINS,
    route_origin=ORIGINS,
    failure=st.integers(0, 255),
)


def listed(rows, glob):
    return list(listing._entries(rows, listing._matcher(glob, SIMULATED), {}))


@given(st.lists(ROWS, max_size=4, unique_by=lambda row: row.hits), st.text())
def test_a_listing_keeps_what_each_row_says_and_prints_it_on_one_line(rows, device):
    endpoint = EndpointId(device=device, port=1, pkey=1)
    entries = listed([(endpoint, Row._make(row)) for row in json.loads(json.dumps(rows))], "*")
    by_hits = {entry["hits"]: entry for entry in listing._sorted_records(entries)}
    assert len(entries) == len(rows)
    for row in rows:
        entry = by_hits[row.hits]
        assert (entry["state"], entry["gid"], entry["age_seconds"]) == (row.state, row.gid, row.age)
        assert (bool(entry["error"]), bool(entry["path"])) == (bool(row.failure), bool(row.path))
        if row.path:
            path = PathRecord.from_bytes(bytes.fromhex(row.path))
            assert (entry["path"]["dgid"], entry["path"]["dlid"]) == (path.dgid, path.dlid)
    lines = table(listing._HEADER, map(listing._cells, entries)).split("\n")
    assert len(lines) == 1 + len(rows) and all(map(str.isprintable, lines))


@given(TYPED, ADDRESSES)
@example("[z-a]", Address.name("z"))
def test_any_pattern_picks_an_entry_or_not_or_is_refused(glob, address):
    row = Row(address.key.hex(), {}, "QUERY_ADDR", "", None, None, 0, None, None, 0)
    rows = [(EndpointId(device="d", port=1, pkey=1), row)]
    (entry,) = listed(rows, "*")
    assert listing._record(entry)["destination"].isprintable()
    try:
        assert listed(rows, glob) in ([], [entry])
    except Failure as failure:
        assert failure.status is Exit.USAGE
