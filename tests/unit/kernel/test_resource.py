"""`acme resource`, on what a real kernel sent."""

import errno
import json
import os
import socket
import struct
import subprocess
import sys

import pytest

from ib_acme.cli import main
from ib_acme.commands import resource_output
from ibacm.kernel import netlink, resources
from ibacm.kernel.netlink import attribute, u32
from ibacm.kernel.nldev import Attribute, Command, Device
from tests.kernel_captures import DRIVER, NLDEV, PlayedSocket

DEVICES = NLDEV["dumps"][0]["netlink"]
CAPTURES = [each for each in NLDEV["dumps"] if "resource" in each["command"]] + DRIVER["dumps"]
RXE0 = Device(0, "rxe0", 1)


@pytest.fixture
def kernel(monkeypatch):
    played = PlayedSocket(each for dump in NLDEV["dumps"] for each in dump["netlink"])
    monkeypatch.setattr(netlink, "open_socket", lambda *_: played)
    monkeypatch.setattr(resources, "process_name", {165: "python3", 173: "rping"}.get)
    return played


@pytest.fixture
def acme(kernel, capsys):
    def run(arguments, status=0):
        assert main(arguments.split()) == status
        out, err = capsys.readouterr()
        assert not (out if status else err)
        return out or err

    return run


@pytest.mark.parametrize("capture", CAPTURES, ids=lambda capture: capture["command"])
def test_every_capture_renders_as_iproute2_printed_it(acme, kernel, capture):
    kernel.replies = PlayedSocket(DEVICES + capture["netlink"]).replies
    arguments = capture["command"].removeprefix("rdma ")
    for printed in capture["output"].values():
        assert acme(arguments) == printed["text"]
        assert acme(f"-j {arguments}") == printed["json"].replace("}\n", "}")
        assert json.loads(acme(f"{arguments} --json -p")) == json.loads(printed["json"])


def test_pretty_json(acme):
    assert acme("-jp resource qp type XRC_INI") == "[ ]\n"
    assert acme("-jp resource").startswith('[ {\n        "ifindex": 0,\n')
    assert '        "srq": 0\n    },{\n        "ifindex": 1,\n' in acme("-jp resource")


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("qp lqpn 1-9,20", [20, 1, 1]),
        ("qp lqpn 0x11-0x12", [18, 17]),
        ("qp lqpn 0-18446744073709551615 link dummy_ib0", [0, 1]),
        ("qp pid 173", [20]),
        ("qp type ud,SMI", [17, 0]),
        ("qp rqpn 0", [18]),
        ("qp comm rping", [20]),
        ("qp comm ib_core ifname rxe0", [1]),
        ("qp comm [ib_core] ifindex 1", [0, 1]),
        ("qp link rxe0/-", [18]),
        ("qp dev rxe0/1 state RTS path-mig-state MIGRATED", [19, 20]),
        ("qp link rxe0/ lqpn 17-19 lqpn 18-20", [18, 19]),
        ("cq link rxe0/1 cqe 7-31", [1, 2, 3]),
        ("cq adaptive-moderation off users 4", [1, 0]),
        ("cq adaptive-moderation on", []),
        ("cm_id src-addr ::", [3, 0]),
        ("cm_id src-addr 192.0.2.1:7471", [0, 2]),
        ("cm_id dst-port 7000-8000 ps tcp", [1]),
    ],
)
def test_filters(acme, words, numbers):
    key = {"qp": "lqpn", "cq": "cqn", "cm_id": "cm-idn"}[words.split()[0]]
    assert [row[key] for row in json.loads(acme(f"resource {words} -j"))] == numbers


@pytest.mark.parametrize("words", ["show dummy_ib0", "link dummy_ib0/1", "list dev dummy_ib0"])
def test_the_counts_of_one_device(acme, words):
    assert acme(f"resource {words}") == "1: dummy_ib0: pd 1 cq 1 qp 2 cm_id 1 mr 0 ctx 0 srq 0 \n"


def test_drivers_attributes_are_filters_too(acme, kernel):
    kernel.replies.update(
        PlayedSocket(x for dump in DRIVER["dumps"] for x in dump["netlink"]).replies
    )
    rows = json.loads(acme("-dd -j resource qp drv_flags 0x2a subtype reg_umr"))
    assert [(row["type"], row["drv_flags"]) for row in rows] == [("DRIVER", 42)]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("qp colour red", "unknown filter 'colour'; valid ones: link, dev, ifindex, ifname, port"),
        ("cq lqpn 1", "cqn, cqe, users, poll-ctx, adaptive-moderation, ctxn, pid, comm"),
        ("qp pid", "pid needs a value"),
        ("qp pid one", "pid takes numbers"),
        ("qp lqpn 9-1", "rising ranges"),
        ("qp link", "link takes one device"),
        ("qp link rxe0 link rxe0", "link takes one device"),
        ("qp link rxe0/x", "a port is a number"),
        ("qp link rxe0/2", "rxe0 has no port 2"),
        ("qp link mlx\x1b", "no RDMA device is named 'mlx\\x1b'; devices: rxe0, dummy_ib0"),
        ("show mr", "kinds: qp, cq, cm_id"),
        ("pid 1", "filters follow one of: qp, cq, cm_id"),
    ],
)
def test_a_mistake_gets_one_clear_line(acme, words, said):
    (line,) = acme(f"resource {words}", status=1).splitlines()
    assert said in line


def test_a_process_that_has_exited_costs_no_row(acme, monkeypatch):
    monkeypatch.setattr(resources, "process_name", {}.get)
    assert acme("resource qp pid 173").endswith(" pdn 4 pid 173 \n")


def test_process_names_come_from_proc():
    assert resources.process_name(2**22 + 1) is None
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        os.write(cat.stdin.fileno(), b"started")
        assert os.read(cat.stdout.fileno(), 7) == b"started"
        assert resources.process_name(cat.pid) == "cat"


def test_a_refusal_is_an_error_unless_the_device_has_gone(acme, kernel, monkeypatch):
    refusal = bytes.fromhex(NLDEV["errors"]["no such device"]["replies"][0])
    kernel.replies[Command.QPS, u32(Attribute.DEVICE_INDEX, 0)] = [refusal]
    assert "Invalid argument" in acme("resource qp", status=1)
    listings = iter([[RXE0, Device(1, "dummy_ib0", 1)], []])
    monkeypatch.setattr("ibacm.kernel.nldev.list_devices", lambda _: next(listings))
    assert acme("resource qp").count("link dummy_ib0/1") == 2


def rendered(name, *attributes):
    kind = resources.KINDS[name]
    body = attribute(kind.table, attribute(kind.entry, b"".join(attributes)) + attribute(999, b""))
    (resource,) = resources.parse_resources(body, kind, RXE0, details=True)
    return resource_output.line(resource, kind)


def test_unknown_attributes_and_values_are_tolerated():
    unknown = [attribute(kind, b"\x63") for kind in (900, Attribute.TYPE, Attribute.STATE)]
    assert rendered("qp", *unknown) == "link rxe0/- type UNKNOWN state UNKNOWN "
    assert rendered("cq", attribute(Attribute.ADAPTIVE_MODERATION, b"\2")) == "dev rxe0 "
    native = struct.pack("=H6x", 27) + socket.inet_pton(socket.AF_INET6, "fe80::2")
    assert rendered(
        "cm_id",
        u32(Attribute.PORT_SPACE, 7),
        attribute(Attribute.SOURCE, native + struct.pack(">Q", 0x013F_1D2F)),
        attribute(Attribute.DESTINATION, struct.pack("=H30x", 99)),
    ) == ("link rxe0/- ps --- src-addr fe80::2:7471 ")


def test_drivers_attributes_of_every_type():
    def entry(name, kind, value, *between):
        return attribute(Attribute.DRIVER_STRING, name) + b"".join(between) + attribute(kind, value)

    in_hex, padding = attribute(Attribute.DRIVER_PRINT_TYPE, b"\1"), attribute(0, b"")
    table = (
        entry(b"a", Attribute.DRIVER_S32, b"\xff" * 4)
        + entry(b"b", Attribute.DRIVER_S32, b"\xff" * 4, in_hex)
        + entry(b"later", 900, b"x")
        + entry(b"c", Attribute.DRIVER_U64, b"\xff" * 8, padding)
        + entry(b"d\n", Attribute.DRIVER_STRING, b"\x1b\0")
    )
    assert rendered("cq", attribute(Attribute.DRIVER, table)) == (
        f"dev rxe0 \n    drv_a -1 drv_b 0xffffffff drv_c {2**64 - 1} drv_d\\n \\x1b "
    )


@pytest.mark.parametrize("word", ["resource", "monitor"])
def test_a_kernel_without_rdma(acme, monkeypatch, word):
    def refuse(*_):
        raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")

    monkeypatch.setattr(netlink, "open_socket", refuse)
    assert acme(word, status=1) == "acme: this kernel has no RDMA support (module ib_core)\n"


@pytest.mark.parametrize("word", ["resource", "monitor"])
def test_help_has_examples_and_needs_no_trio(word):
    command = [sys.executable, "-X", "importtime", "-m", "ib_acme", word, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"examples:\n  acme {word}" in done.stdout
    assert "ibacm.kernel.nldev" in done.stderr
    assert " trio" not in done.stderr
