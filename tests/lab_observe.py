"""Watching daemons in the lab: what they put on the wire, and what they answer."""

import socket
import sys
from contextlib import contextmanager

import libacm
from libacm import wire
from tests.waiting import wait_for

# Class, method and attribute.
KINDS = {
    "path query": (0x03, 0x01, 0x35),
    "path reply": (0x03, 0x81, 0x35),
    "path table": (0x03, 0x12, 0x35),
    "join": (0x03, 0x02, 0x38),
    "subscription": (0x03, 0x02, 0x03),
    "subscription reply": (0x03, 0x81, 0x03),
    "report": (0x03, 0x06, 0x02),
    "report reply": (0x03, 0x86, 0x02),
    "address request": (0x2C, 0x01, None),
    "address response": (0x2C, 0x81, None),
}
SOURCE_TAG = slice(150, 152)  # the end of an address request's source field


class Wire:
    """The datagrams from now on. Each is a line of the trace, its payload as bytes."""

    def __init__(self, lab):
        self._lab = lab
        self._start = len(lab.trace())

    def sent(self, host, kind=None):
        packets = [
            {**line, "payload": bytes.fromhex(line["payload"])}
            for line in self._lab.trace()[self._start :]
            if line["host"] == host and "payload" in line
        ]
        return [packet for packet in packets if kind is None or _is(kind, packet["payload"])]

    def wait(self, host, kind, count=1):
        """Those of one kind, once there are so many."""
        wait_for(lambda: len(self.sent(host, kind)) >= count, what=f"{count} x {kind} from {host}")
        return self.sent(host, kind)


def _is(kind, mad):
    management_class, method, attribute = KINDS[kind]
    return (
        len(mad) == 256
        and (mad[1], mad[3]) == (management_class, method)
        and attribute in (None, int.from_bytes(mad[16:18], "big"))
    )


def name_asked_for(address_request):
    return address_request["payload"][24:88].partition(b"\0")[0].decode()


@contextmanager
def raw_client(lab, host):
    """A bare connection. Unlike libacm, it does not hide that the daemon hung up."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(60)
        client.connect(lab.socket(host))
        yield client


def read_reply(client):
    header = client.recv(wire.HEADER.size, socket.MSG_WAITALL)
    assert header, "the daemon hung up"
    order = sys.byteorder if header[1] & wire.OPCODE_MASK == wire.Opcode.RESOLVE else "big"
    reply, length = header, int.from_bytes(header[6:8], order)
    while len(reply) < length:
        reply += client.recv(length - len(reply))
    return reply


def ask(client, request):
    client.sendall(request)
    return read_reply(client)


def resolve(lab, host, destination, source=None, **options):
    with libacm.connect(lab.socket(host), timeout=60) as acm:
        return acm.resolve(destination, source, **options)


def counters(lab, host, endpoint=0):
    with libacm.connect(lab.socket(host), timeout=60) as acm:
        return acm.perf(endpoint)


def outcome(lab, host, destination, source=None):
    """The path, or the class of the daemon's refusal."""
    try:
        return resolve(lab, host, destination, source)
    except (libacm.NoPath, libacm.ResolveTimeout, libacm.BadSource, libacm.NotConnected) as error:
        return type(error)


def wait_for_path(lab, host, destination, source=None, **fields):
    """Ask until the answer is a path with these fields."""
    answers = [None]

    def is_right():
        answers.append(outcome(lab, host, destination, source))
        return isinstance(answers[-1], libacm.PathRecord) and all(
            getattr(answers[-1], name) == value for name, value in fields.items()
        )

    try:
        wait_for(is_right)
    except TimeoutError:
        raise AssertionError(f"{host} still says {answers[-1]} for {destination}") from None
    return answers[-1]


def wait_for_refusal(lab, host, destination, source, error):
    wait_for(lambda: outcome(lab, host, destination, source) is error, what=error.__name__)


def raise_events(lab, host, *events):
    """Return once our daemon has acted on them, which shows in its joining again."""
    packets = Wire(lab)
    lab("event", host, *events)
    packets.wait(host, "join")
