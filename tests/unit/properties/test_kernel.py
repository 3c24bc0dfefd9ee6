"""Whatever arrives on a netlink socket, or after `acme resource`, is read or clearly refused."""

import contextlib
import json

from hypothesis import given
from hypothesis import strategies as st

from ib_acme.commands import monitor, resource_output
from ib_acme.commands.resource_filters import Filter, UsageError, filter_names, parse_query
from ibacm.kernel import ls_messages, netlink, nldev, resources, rtnetlink, uevents
from ibacm.kernel.netlink import Message, attribute
from ibacm.kernel.nldev import Attribute
from tests.unit.kernel.test_local_service import Rig

DEVICE = nldev.Device(0, "rxe0", 1)
VALUES = st.binary(max_size=32) | st.sampled_from([1, 2, 4, 8, 16]).map(bytes)


def attributes(kinds, values=VALUES):
    return st.lists(st.builds(attribute, kinds, values), max_size=8).map(b"".join)


NLDEV_ATTRIBUTES = attributes(st.sampled_from(Attribute))
SMALL_ATTRIBUTES = attributes(st.integers(0, 11) | st.integers(0x2000, 0x200B)) | st.binary()


@given(st.lists(st.tuples(st.integers(0, 0x3FFF), VALUES)))
def test_attributes_round_trip(pairs):
    assert netlink.attributes(b"".join(attribute(*pair) for pair in pairs)) == pairs


@given(st.lists(st.builds(Message, *[st.integers(0, 0xFFFF)] * 3, VALUES)), st.binary())
def test_messages_survive_whatever_follows_them(sent, junk):
    datagram = b"".join(bytes(each) + bytes(-len(each.body) % 4) for each in sent) + junk
    assert list(netlink.messages(datagram))[: len(sent)] == sent


@given(st.integers(0, 3), st.sampled_from([0, 4, 68]), SMALL_ATTRIBUTES)
def test_each_request_gets_one_reply_with_an_answer_or_the_failure_flag(operation, header, rest):
    request = Message(ls_messages.RESOLVE + operation, netlink.REQUEST, 5, bytes(header) + rest)
    (reply,) = Rig().replies_to(request)
    assert (reply.type, reply.sequence) == (request.type, 5)
    assert reply.flags == (0 if reply.body else ls_messages.FAILED)


@given(st.sampled_from([2, 7, 10]), st.binary(min_size=11, max_size=11), SMALL_ATTRIBUTES)
def test_addresses_and_neighbours_are_ip_addresses(family, header, rest):
    with contextlib.suppress(ValueError):
        entry = rtnetlink.parse_neighbour(bytes([family]) + header + rest)
        assert entry is None or len(entry.ip.data) == {2: 4, 10: 16}[family]
    with contextlib.suppress(ValueError):
        found = rtnetlink.parse_address(bytes([family]) + header[:7] + rest)
        assert found is None or len(found[1].data) == {2: 4, 10: 16}[family]


@given(st.binary(), st.binary())
def test_a_uevent_names_no_path(name, rest):
    event = uevents.parse_uevent(b"\0ACTION=add\0SUBSYSTEM=infiniband\0DEVPATH=" + name + rest)
    assert event is None or "/" not in event.name


@given(st.binary(max_size=2), NLDEV_ATTRIBUTES)
def test_an_event_is_one_printable_line(kind, rest):
    body = attribute(Attribute.EVENT_TYPE, kind) + rest
    event = nldev.parse_event(Message(nldev.Command.MONITOR, body=body))
    assert monitor.line(event).replace("\t", "", 1).isprintable()
    assert json.loads(monitor.json_line(event))["event_type"].startswith("[")


@given(NLDEV_ATTRIBUTES | st.binary())
def test_devices_and_counts_are_read_or_refused(body):
    with contextlib.suppress(ValueError):
        assert "\0" not in nldev.parse_device(body).name
    with contextlib.suppress(ValueError):
        table = attribute(Attribute.SUMMARY, attribute(Attribute.SUMMARY_ENTRY, body))
        assert len(resources.parse_counts(table)) <= 1


@given(st.sampled_from(list(resources.KINDS)), NLDEV_ATTRIBUTES, attributes(st.integers(53, 60)))
def test_a_resource_is_printable_text_and_valid_json(name, entry, driver):
    kind = resources.KINDS[name]
    body = attribute(kind.table, attribute(kind.entry, entry + attribute(Attribute.DRIVER, driver)))
    (resource,) = resources.parse_resources(body, kind, DEVICE, details=True)
    assert resource_output.line(resource, kind).replace("\n    ", "").isprintable()
    plain, pretty = (resource_output.document([resource], pretty) for pretty in (False, True))
    assert json.loads(plain) == json.loads(pretty)


NAMES = ["show", "link", *resources.KINDS, *filter_names(resources.KINDS["cm_id"])]


@given(st.lists(st.sampled_from(NAMES) | st.text("0129x,-/") | st.text(), max_size=6))
def test_any_words_are_a_query_or_a_usage_error(words):
    with contextlib.suppress(UsageError):
        assert all(isinstance(each, Filter) and each.words for each in parse_query(words).filters)


@given(
    st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=2), min_size=1), st.integers(0, 30)
)
def test_a_list_of_ranges_keeps_just_its_numbers(ranges, number):
    text = ",".join("-".join(map(str, sorted(ends))) for ends in ranges)
    kept = parse_query(["qp", "lqpn", text]).keeps(resources.Resource(DEVICE, 1, {"lqpn": number}))
    assert kept == any(min(ends) <= number <= max(ends) for ends in ranges)
