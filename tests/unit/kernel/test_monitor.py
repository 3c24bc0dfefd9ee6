"""`acme monitor`'s lines and the uevents beside them, on what a real kernel sent."""

import errno
import json
import os

import pytest

from ib_acme.cli import main
from ib_acme.commands import monitor
from ibacm.kernel import netlink, nldev
from ibacm.kernel.nldev import Command, Event
from ibacm.kernel.uevents import Uevent, parse_uevent
from tests.kernel_captures import NLDEV, PlayedSocket, message_in


@pytest.mark.parametrize("step", NLDEV["events"], ids=lambda step: step["command"])
def test_every_capture_renders_as_iproute2_printed_it(step):
    events = [nldev.parse_event(message_in(each)) for each in step["netlink"]]
    printed = step["output"]["iproute2-7.1.0"]
    assert [monitor.line(event) for event in events] == printed["text"].splitlines()
    objects = [line.lstrip("[,") for line in printed["json"].splitlines()]
    assert [monitor.json_line(event) for event in events] == objects


@pytest.mark.parametrize(
    ("event", "line"),
    [
        (Event(2, 4, None, 1, 4), "[NETDEV_ATTACH]\tdev 4 port 1 netdev 4"),
        (Event(4, 0, "new"), "[RENAME]\tdev 0 new"),
        (Event(5, 1, "a", 1, 7, "eth\x1b"), "[NETDEV_RENAME]\tdev 1 a port 1 netdev 7 eth\\x1b"),
        (Event(9, 1), "[UNKNOWN 0x09]\tdev 1"),
    ],
)
def test_the_events_of_earlier_and_later_kernels(event, line):
    assert monitor.line(event) == line
    assert json.loads(monitor.json_line(event))["event_type"] == line.split("\t")[0]


def test_whether_the_kernel_has_a_monitor():
    (system,) = (dump for dump in NLDEV["dumps"] if dump["command"] == "rdma system show")
    played = PlayedSocket(system["netlink"])
    assert nldev.has_monitor(netlink.Requester(played))
    del played.replies[Command.SYSTEM, b""][0]
    assert not nldev.has_monitor(netlink.Requester(played))
    played.replies[Command.SYSTEM, b""] = [
        bytes.fromhex(NLDEV["errors"]["no such port"]["replies"][0])
    ]
    assert not nldev.has_monitor(netlink.Requester(played))


def test_uevents():
    rename, deletion = (
        [parse_uevent("\0".join(lines).encode()) for lines in step["uevents"]]
        for step in NLDEV["events"][2:4]
    )
    assert rename == [Uevent("move", "infiniband", "renamed", "rxe1")]
    assert [(each.action, each.name) for each in deletion] == [
        ("remove", name) for name in ("umad2", "uverbs1", "renamed")
    ]
    assert parse_uevent(b"add@/x\0ACTION=add\0DEVPATH=/infiniband\0SUBSYSTEM=net\0") is None


def test_lost_events_are_told_and_the_monitor_carries_on(monkeypatch, capsys):
    event = bytes.fromhex(NLDEV["events"][0]["netlink"][0])
    played = PlayedSocket()
    played.waiting += [
        OSError(errno.ENOBUFS, "full"),
        event,
        BlockingIOError(),
        KeyboardInterrupt(),
    ]
    monkeypatch.setattr(netlink, "open_socket", lambda *_: played)
    monkeypatch.setattr(netlink, "make_room", lambda *_: None)
    monkeypatch.setattr(nldev, "has_monitor", lambda _: True)
    with open(os.devnull) as always_readable:
        played.fileno = always_readable.fileno
        assert main(["monitor"]) == 130
    out, err = capsys.readouterr()
    assert out == "[REGISTER]\tdev 2 rxe1\n"
    assert "some were lost" in err
