"""What a real kernel sent, and a socket that plays it back."""

import collections
import json
from pathlib import Path

from ibacm.kernel import netlink

FIXTURES = Path(__file__).parents[1] / "fixtures"

LS, NLDEV, DRIVER = (
    json.loads((FIXTURES / f"kernel-{name}.json").read_text())
    for name in ("ls", "nldev", "nldev-driver")
)


def message_in(text):
    (message,) = netlink.messages(bytes.fromhex(text))
    return message


class PlayedSocket:
    """Gives out `waiting`, and the replies recorded for each request that it is sent."""

    def __init__(self, exchanges=()):
        self.waiting = collections.deque()
        self.replies = {}
        for exchange in exchanges:
            request = message_in(exchange["request"])
            self.replies[request.type, request.body] = [*map(bytes.fromhex, exchange["replies"])]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def sendto(self, datagram, _):
        request = message_in(datagram.hex())
        for recorded in self.replies[request.type, request.body]:
            renumbered = (
                bytes(netlink.Message(each.type, each.flags, request.sequence, each.body))
                for each in netlink.messages(recorded)
            )
            self.waiting.append(b"".join(renumbered))

    def recvfrom(self, _):
        if not self.waiting:
            raise BlockingIOError
        if isinstance(item := self.waiting.popleft(), BaseException):
            raise item
        return item, (0, 0)
