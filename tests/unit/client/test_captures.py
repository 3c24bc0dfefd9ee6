"""Every client message that was recorded decodes, and encodes to the same bytes."""

import attrs
import pytest

from libacm import PathRecord, reports, wire
from libacm.wire import ENDPOINT_HEADER, ENTRY, HEADER, Opcode
from tests.fake_daemons import captured_messages

MESSAGES = [
    pytest.param(
        message, message is reply, id=f"{name}: {'reply' if message is reply else 'request'}"
    )
    for name, request, reply in captured_messages()
    for message in (request, reply)
    if message
]


def encode_entry(entry):
    if entry.type == wire.PATH_TYPE:
        entry = attrs.evolve(entry, data=bytes(PathRecord.from_bytes(entry.data)))
    return ENTRY.encode(entry)


def encode_again(message, is_reply):
    header = HEADER.decode(message)
    opcode = header.opcode & wire.OPCODE_MASK
    if is_reply and not header.status and opcode == Opcode.PERF_QUERY:
        body = wire.COUNTERS["big"].pack(*reports.read_counters(message))
    elif is_reply and not header.status and opcode == Opcode.EP_QUERY:
        addresses = reports.read_endpoint(message, 1).addresses
        body = ENDPOINT_HEADER.encode(ENDPOINT_HEADER.decode(message, HEADER.size))
        body += b"".join(address.encode().ljust(64, b"\0") for address in addresses)
    else:
        body = b"".join(map(encode_entry, wire.entries(message)))
    return HEADER.encode(header) + body


@pytest.mark.parametrize(("message", "is_reply"), MESSAGES)
def test_round_trip(message, is_reply):
    length = int.from_bytes(HEADER.decode(message).length, wire.usual_order(message[1]))
    parts = [message[start : start + length] for start in range(0, len(message), length)]
    assert b"".join(encode_again(part, is_reply) for part in parts) == message
