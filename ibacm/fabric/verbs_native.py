"""The parts of libibverbs that pyverbs leaves out, through ctypes.

pyverbs has no multicast attach, hides the event descriptors and does not tell an event's port.
All of those need the C object behind a wrapper. Each such pointer is proved before it is used, by
reads that cannot crash, so a pyverbs with another layout gives an error and not a wrong call.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char, c_char_p, c_int, c_uint16, c_uint32, c_void_p
from typing import Any, NamedTuple, TypeVar

from .interface import FabricError, FabricUnavailable

Fields = TypeVar("Fields", bound=ctypes.Structure)


# The leading fields of structures in <infiniband/verbs.h>.


class _Device(ctypes.Structure):
    _fields_ = (
        ("operations", c_void_p * 2),
        ("types", c_int * 2),
        ("name", c_char * 64),
        ("uverbs", c_char * 64),
    )


class _Context(ctypes.Structure):
    _fields_ = (
        ("device", c_void_p),
        ("operations", c_void_p * 32),
        ("cmd_fd", c_int),
        ("async_fd", c_int),
    )


class _CompletionChannel(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("fd", c_int))


class _QueuePair(ctypes.Structure):
    _fields_ = (
        ("context", c_void_p),
        ("objects", c_void_p * 5),
        ("handle", c_uint32),
        ("qp_num", c_uint32),
    )


class _Element(ctypes.Union):
    _fields_ = (("object", c_void_p), ("port", c_int))


class _AsyncEvent(ctypes.Structure):
    _fields_ = (("element", _Element), ("type", c_int))


class _Pointer(ctypes.Structure):
    _fields_ = (("value", ctypes.c_size_t),)


class ListedDevice(NamedTuple):
    name: str
    uverbs: str
    kernel_index: int


class Event(NamedTuple):
    type: int
    port: int  # meaningless unless the type concerns a port


def _peek(kind: type[Fields], address: int) -> Fields:
    """Copy a structure through a pipe: the kernel answers a bad address with an error."""
    size = ctypes.sizeof(kind)
    reader, writer = os.pipe()
    try:
        copied = os.write(writer, (c_char * size).from_address(address)) if address else 0
        data = os.read(reader, size) if copied == size else b""
    except OSError:
        data = b""
    finally:
        os.close(reader)
        os.close(writer)
    _prove(len(data) == size, kind)
    return kind.from_buffer_copy(data)


def _prove(holds: bool, kind: type[Any]) -> None:
    if not holds:
        raise FabricUnavailable(
            f"this version of pyverbs keeps its {kind.__name__.lstrip('_')} where ibacm does not "
            "expect it; use the distribution's python3-pyverbs, or a newer ibacm"
        )


def _first_field(wrapper: Any) -> int:
    """The C object is the first field that Context, CompChannel and QP add to their base."""
    (base,) = type(wrapper).__bases__
    return int(_peek(_Pointer, id(wrapper) + base.__basicsize__).value)


def context_address(context: Any) -> int:
    """Not `context.context`: reading it crashes pyverbs before 61, which has no version to ask."""
    address = _first_field(context)
    _prove(_peek(_Context, address).cmd_fd == context.cmd_fd, _Context)
    return address


def abandon(wrapper: Any) -> None:
    """Keep a wrapper that would not close: its destructor would try again, on a freed context."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(wrapper))


class Libibverbs:
    def __init__(self) -> None:
        self.c = ctypes.CDLL("libibverbs.so.1", use_errno=True)
        self.c.ibv_get_device_list.restype = POINTER(POINTER(_Device))
        self.c.ibv_open_device.restype = c_void_p
        for function in self.c.ibv_attach_mcast, self.c.ibv_detach_mcast:
            function.argtypes = c_void_p, c_char_p, c_uint16

    def list_devices(self, current_name: Callable[[str, str], str]) -> list[ListedDevice]:
        """List the devices, and correct the names that libibverbs remembers.

        pyverbs opens a device by that name. After a rename the next adapter gets the old name
        from the kernel, and could not be told from the first.
        """
        listed = []
        with self._device_list() as pointers:
            for pointer in pointers:
                device = pointer.contents
                uverbs = os.fsdecode(device.uverbs)
                name = current_name(uverbs, os.fsdecode(device.name))
                device.name = os.fsencode(name)
                listed.append(ListedDevice(name, uverbs, self._kernel_index(pointer)))
        return listed

    def open_device(self, listed: ListedDevice) -> int:
        """The address of a new context."""
        with self._device_list() as pointers:
            for pointer in pointers:
                if os.fsdecode(pointer.contents.uverbs) == listed.uverbs:
                    if address := self.c.ibv_open_device(pointer):
                        return int(address)
                    cause = os.strerror(ctypes.get_errno())
                    raise FabricError(f"cannot open {listed.name}: {cause}")
        raise FabricError(f"{listed.name} has gone")

    def _kernel_index(self, device: Any) -> int:
        """-1 if unknown. An old libibverbs lacks this function."""
        function = getattr(self.c, "ibv_get_device_index", None)
        return int(function(device)) if function else -1

    @contextlib.contextmanager
    def _device_list(self) -> Iterator[list[Any]]:
        count = c_int()
        devices = self.c.ibv_get_device_list(ctypes.byref(count))
        if not devices:
            code = ctypes.get_errno()
            if code in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise FabricError(f"cannot list the RDMA devices: {os.strerror(code)}")
            yield []  # the kernel has no RDMA support, or not yet
            return
        try:
            yield devices[: count.value]
        finally:
            self.c.ibv_free_device_list(devices)


class NativeContext:
    """An open `struct ibv_context`."""

    def __init__(self, library: Libibverbs, address: int) -> None:
        self._c = library.c
        self._address = address
        self.event_fd: int = _peek(_Context, address).async_fd
        os.set_blocking(self.event_fd, False)

    def completion_fd(self, channel: Any) -> int:
        if hasattr(channel, "fd"):
            return int(channel.fd)
        fields = _peek(_CompletionChannel, _first_field(channel))
        _prove(fields.context == self._address, _CompletionChannel)
        return int(fields.fd)

    def queue_pair_address(self, qp: Any) -> int:
        address: int = qp.qp if hasattr(qp, "qp") else _first_field(qp)
        fields = _peek(_QueuePair, address)
        _prove((fields.context, fields.qp_num) == (self._address, qp.qp_num), _QueuePair)
        return address

    def set_attached(self, queue_pair: int, mgid: bytes, mlid: int, attached: bool) -> None:
        function = self._c.ibv_attach_mcast if attached else self._c.ibv_detach_mcast
        if code := abs(function(queue_pair, mgid, mlid)):
            raise OSError(code, os.strerror(code))

    def take_event(self) -> Event | None:
        """The next asynchronous event, acknowledged, or None if there is none."""
        event = _AsyncEvent()
        ctypes.set_errno(errno.EIO)
        if self._c.ibv_get_async_event(c_void_p(self._address), ctypes.byref(event)):
            code = ctypes.get_errno()
            if code in (errno.EAGAIN, errno.EINTR):
                return None
            raise OSError(code, os.strerror(code))
        self._c.ibv_ack_async_event(ctypes.byref(event))
        return Event(event.type, event.element.port)
