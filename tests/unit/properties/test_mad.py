"""The SA's MADs and the address protocol's, on any input."""

import contextlib

import attrs
from hypothesis import given
from hypothesis import strategies as st

from ibacm.mad import acm, sa
from ibacm.mad.acm import PeerRequest, PeerResponse, parse_peer_message
from libacm import Gid, PathRecord
from libacm.addresses import Address, AddressType
from libacm.layout import Layout
from tests.layouts import check_layout, layouts_and_bytes

LAYOUTS = [
    each for module in (acm, sa) for each in vars(module).values() if isinstance(each, Layout)
]

fields = st.binary(min_size=64, max_size=64)
addresses = st.builds(Address.from_wire, st.sampled_from(AddressType), fields)
groups = st.lists(st.binary(min_size=16, max_size=16).map(Gid), min_size=1, max_size=6).map(tuple)
tids = st.integers(0, 2**64 - 1)
peer_messages = st.builds(PeerResponse, tids, groups) | st.builds(
    PeerRequest, tids, groups, addresses, addresses.filter(lambda address: address.data)
)


@st.composite
def damaged(draw, payloads):
    """A few of the first bytes changed, and perhaps the length."""
    payload = bytearray(draw(payloads))
    for position, value in draw(st.dictionaries(st.integers(0, 24), st.integers(0, 255))).items():
        payload[position] = value
    return bytes(payload).ljust(300, b"\0")[: draw(st.just(256) | st.integers(0, 300))]


@given(layouts_and_bytes(*LAYOUTS))
def test_derived_codecs_equal_their_declarations(case):
    check_layout(*case)


@given(peer_messages, st.binary(max_size=2))
def test_a_peer_message_round_trips_whatever_its_tag(message, tag):
    payload = message.encode(tag) if isinstance(message, PeerRequest) else message.encode()
    assert parse_peer_message(payload) == message


@given(damaged(peer_messages.map(lambda message: message.encode())) | st.binary())
def test_any_datagram_is_a_whole_peer_message_or_a_value_error(payload):
    with contextlib.suppress(ValueError):
        message = parse_peer_message(payload)
        assert (len(payload), payload[:3], payload[4:8]) == (256, b"\1\x2c\1", b"\0\0\0\1")
        assert payload[3] == (1 if isinstance(message, PeerRequest) else 0x81)
        assert 1 <= len(message.groups) == payload[20] <= 6
        assert message.tid.to_bytes(8, "big") == payload[8:16]


@given(damaged(st.binary(max_size=253).map(lambda rest: b"\1\3\2" + rest.ljust(253, b"\0"))))
def test_any_datagram_is_an_sa_mad_or_a_value_error(payload):
    is_mad = len(payload) == 256 and payload[:3] == b"\1\3\2"
    try:
        mad = sa.parse_sa_mad(payload)
    except ValueError:
        assert not is_mad
    else:
        assert is_mad
        assert (mad.method, mad.record) == (payload[3], payload[56:])
        assert mad.mask.to_bytes(8, "big") == payload[48:56]


MASK_BITS = {
    **{"service_id": 0, "dgid": 2, "sgid": 3, "dlid": 4, "slid": 5, "flow_label": 8},
    **{"hop_limit": 9, "traffic_class": 10, "reversible": 11, "pkey": 13, "qos_class": 14},
    **{"sl": 15, "mtu_selector": 16, "mtu": 17, "rate_selector": 18, "rate": 19},
    **{"packet_lifetime_selector": 20, "packet_lifetime": 21},
}


@given(st.sets(st.sampled_from(list(attrs.fields_dict(PathRecord)))))
def test_a_path_mask_has_the_bit_of_each_field_that_is_set(names):
    path = PathRecord(**{name: "::1" if name.endswith("gid") else 1 for name in names})
    expected = sum(1 << MASK_BITS[name] for name in names & MASK_BITS.keys())
    assert sa.path_mask(path) == expected | (expected & 1) << 1


@given(fields)
def test_a_paths_goal_is_what_the_whole_record_says(record):
    path = PathRecord.from_bytes(record)
    guid = int.from_bytes(path.dgid.packed[8:], "big")
    assert sa.PATH_DESTINATION.decode(record) == sa.PathDestination(guid, path.dlid, path.pkey)
