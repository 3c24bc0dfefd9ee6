"""RDMA devices and their events, as the kernel reports them over netlink (nldev)."""

from __future__ import annotations

import contextlib
import enum
import errno
from collections.abc import Callable, Iterator
from typing import TypeVar

import attrs

from . import netlink

NOTIFY_GROUP = 4

Value = TypeVar("Value")


class NldevError(Exception):
    """The message is one line, fit for an administrator."""


class Command(enum.IntEnum):
    """Message types: nldev is client 5 of RDMA netlink."""

    DEVICES = 5 << 10 | 1
    SYSTEM = 5 << 10 | 6
    SUMMARY = 5 << 10 | 9
    QPS = 5 << 10 | 10
    CM_IDS = 5 << 10 | 11
    CQS = 5 << 10 | 12
    MONITOR = 5 << 10 | 28


class Attribute(enum.IntEnum):
    """From the kernel's rdma/rdma_netlink.h."""

    PADDING = 0
    DEVICE_INDEX = 1
    DEVICE_NAME = 2
    PORT = 3
    SUMMARY = 15
    SUMMARY_ENTRY = 16
    SUMMARY_NAME = 17
    SUMMARY_COUNT = 18
    QPS = 19
    QP = 20
    LQPN = 21
    RQPN = 22
    RQ_PSN = 23
    SQ_PSN = 24
    PATH_MIG_STATE = 25
    TYPE = 26
    STATE = 27
    PID = 28
    KERNEL_NAME = 29
    CM_IDS = 30
    CM_ID = 31
    PORT_SPACE = 32
    SOURCE = 33
    DESTINATION = 34
    CQS = 35
    CQ = 36
    CQE = 37
    USERS = 38
    POLL_CONTEXT = 39
    NETDEV_INDEX = 50
    NETDEV_NAME = 51
    DRIVER = 52
    DRIVER_STRING = 54
    DRIVER_PRINT_TYPE = 55
    DRIVER_S32 = 56
    DRIVER_U32 = 57
    DRIVER_S64 = 58
    DRIVER_U64 = 59
    PDN = 60
    CQN = 61
    CM_IDN = 63
    CTXN = 64
    ADAPTIVE_MODERATION = 84
    DRIVER_DETAILS = 97
    SUBTYPE = 98
    EVENT_TYPE = 102
    MONITOR_MODE = 103


class EventType(enum.IntEnum):
    REGISTER = 0
    UNREGISTER = 1
    NETDEV_ATTACH = 2
    NETDEV_DETACH = 3
    RENAME = 4
    NETDEV_RENAME = 5


@attrs.frozen
class Device:
    index: int
    name: str
    ports: int


@attrs.frozen
class Event:
    """`type` is an `EventType`, or a number that a later kernel has added."""

    type: int
    device_index: int | None = None
    device_name: str | None = None
    port: int | None = None
    netdev_index: int | None = None
    netdev_name: str | None = None


def parse_device(body: bytes) -> Device:
    """Raises ValueError if the message is malformed."""
    values = dict(netlink.attributes(body))
    if not values.keys() >= {Attribute.DEVICE_INDEX, Attribute.DEVICE_NAME}:
        raise ValueError("a device has no index or no name")
    return Device(
        netlink.unsigned(values[Attribute.DEVICE_INDEX]),
        netlink.string(values[Attribute.DEVICE_NAME]),
        netlink.unsigned(values.get(Attribute.PORT, b"")),
    )


def parse_event(message: netlink.Message) -> Event | None:
    """None if it is no event, or is malformed."""
    try:
        values = dict(netlink.attributes(message.body))
    except ValueError:
        return None
    if message.type != Command.MONITOR or Attribute.EVENT_TYPE not in values:
        return None

    def optional(kind: Attribute, decode: Callable[[bytes], Value]) -> Value | None:
        return decode(values[kind]) if kind in values else None

    return Event(
        netlink.unsigned(values[Attribute.EVENT_TYPE]),
        optional(Attribute.DEVICE_INDEX, netlink.unsigned),
        optional(Attribute.DEVICE_NAME, netlink.string),
        optional(Attribute.PORT, netlink.unsigned),
        optional(Attribute.NETDEV_INDEX, netlink.unsigned),
        optional(Attribute.NETDEV_NAME, netlink.string),
    )


@contextlib.contextmanager
def connect() -> Iterator[netlink.Requester]:
    """Within it, the kernel's refusals and malformed replies are raised as `NldevError`."""
    try:
        with netlink.open_socket(netlink.RDMA) as sock:
            yield netlink.Requester(sock)
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno == errno.EPROTONOSUPPORT:
            raise NldevError("this kernel has no RDMA support (module ib_core)") from None
        raise NldevError(f"cannot ask the kernel about its RDMA devices: {error}") from None


def list_devices(kernel: netlink.Requester) -> list[Device]:
    return [parse_device(body) for body in kernel.dump(Command.DEVICES)]


def has_monitor(kernel: netlink.Requester) -> bool:
    """Whether the kernel sends events. Older ones let us join the group, and stay silent."""
    try:
        bodies = kernel.ask(Command.SYSTEM)
    except OSError:  # older than the question
        return False
    values = dict(netlink.attributes(b"".join(bodies)))
    return bool(netlink.unsigned(values.get(Attribute.MONITOR_MODE, b"")))
