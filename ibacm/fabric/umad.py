"""SA traffic through the kernel's MAD layer: /dev/infiniband/umadN."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import math
import os
from typing import Any

import attrs
import trio
from construct import Bytes, Int8un, Int16un, Int32un, Int64un, Padding

from libacm.addresses import NO_GID, Gid
from libacm.layout import Layout, converted
from libacm.path import GID_FIELD

from .interface import QKEY, SEND_TIMEOUT, Datagram, FabricError, Target

_MAD_SIZE = 256
_GENERAL_SERVICES_QPN = 1
_SA_CLASS, _SA_VERSION = 3, 2
_METHOD, _ATTRIBUTE = 3, slice(16, 18)
_REPORT, _RESPONSE = 0x06, 0x80
_INFORM_INFO = b"\x00\x03"
_REGISTER_AGENT2 = 0xC0281B04  # _IOWR(0x1b, 4, 40 bytes), the same on every architecture


def _big_endian(size: int) -> Any:
    return converted(
        Bytes(size), lambda raw: int.from_bytes(raw, "big"), lambda n: n.to_bytes(size, "big")
    )


@attrs.frozen
class Envelope:
    """`struct ib_user_mad_hdr`, which comes before each MAD in either direction."""

    agent: int = 0
    status: int = 0
    timeout_ms: int = 0
    length: int = 0
    qpn: int = 0
    qkey: int = 0
    lid: int = 0
    sl: int = 0
    path_bits: int = 0
    has_grh: int = 0
    hop_limit: int = 0
    traffic_class: int = 0
    gid: Gid = NO_GID
    flow_label: int = 0
    pkey_index: int = 0


ENVELOPE = Layout(
    Envelope,
    "agent" / Int32un,
    "status" / Int32un,
    "timeout_ms" / Int32un,
    Padding(4),  # retries
    "length" / Int32un,
    "qpn" / _big_endian(4),
    "qkey" / _big_endian(4),
    "lid" / _big_endian(2),
    "sl" / Int8un,
    "path_bits" / Int8un,
    "has_grh" / Int8un,
    Padding(1),  # GID index
    "hop_limit" / Int8un,
    "traffic_class" / Int8un,
    "gid" / GID_FIELD,
    "flow_label" / _big_endian(4),
    "pkey_index" / Int16un,
    Padding(6),
)


@attrs.frozen
class _Registration:
    """`struct ib_user_mad_reg_req2`. `methods` has a bit for each that may come unasked."""

    agent: int = 0
    qpn: int = _GENERAL_SERVICES_QPN
    management_class: int = _SA_CLASS
    class_version: int = _SA_VERSION
    methods: int = 0
    rmpp_version: int = 0


_REGISTRATION = Layout(
    _Registration,
    "agent" / Int32un,
    "qpn" / Int32un,
    "management_class" / Int8un,
    "class_version" / Int8un,
    Padding(6),  # flags
    "methods" / Int64un,
    Padding(12),  # more methods, vendor
    "rmpp_version" / Int8un,
    Padding(3),
)


def unwrap(message: bytes | memoryview) -> Datagram | None:
    """What one read gave. None for a request of ours that the kernel hands back unanswered."""
    envelope = ENVELOPE.decode(bytes(message[: ENVELOPE.size]))
    if envelope.status:
        return None
    gid = envelope.gid if envelope.has_grh else None
    payload = bytes(message[ENVELOPE.size :])
    return Datagram(payload, envelope.lid, envelope.qpn, gid, envelope.path_bits)


class MadChannel:
    """A `Channel` on QP 1, which the kernel shares between its users."""

    qpn = _GENERAL_SERVICES_QPN

    def __init__(self, node: str, pkey_index: int, timeout: float, *, rmpp: bool = False) -> None:
        self._node = node
        self._pkey_index = pkey_index
        self.timeout = timeout
        self._takes_reports = False
        self._writing = trio.Lock()
        self._fd = -1
        try:
            self._fd = os.open(node, os.O_RDWR | os.O_NONBLOCK)
            self._agent = self._register(_Registration(rmpp_version=int(rmpp)))
        except OSError as error:
            self.close()
            raise self._failure("open", error) from None

    def _failure(self, verb: str, error: OSError) -> FabricError:
        return FabricError(f"cannot {verb} {self._node}: {error.strerror}")

    def _register(self, registration: _Registration) -> int:
        request = bytearray(_REGISTRATION.encode(registration))
        fcntl.ioctl(self._fd, _REGISTER_AGENT2, request)
        return _REGISTRATION.decode(bytes(request)).agent

    def _take_reports(self) -> None:
        """Only one program on a port can have them, so they are not claimed before they are due."""
        try:
            self._register(_Registration(methods=1 << _REPORT))
        except OSError as error:
            raise FabricError(
                f"cannot receive the SA's reports on {self._node} ({error.strerror}); "
                "if another program has them, use `sa_transport verbs`"
            ) from None
        self._takes_reports = True

    async def send(self, target: Target, payload: bytes) -> None:
        await trio.lowlevel.checkpoint()
        if len(payload) != _MAD_SIZE:
            raise FabricError(f"a MAD has {_MAD_SIZE} bytes, not {len(payload)}")
        is_request = not payload[_METHOD] & _RESPONSE
        if is_request and payload[_ATTRIBUTE] == _INFORM_INFO and not self._takes_reports:
            self._take_reports()
        try:
            with trio.fail_after(SEND_TIMEOUT):
                await self._write(self._envelope(target, is_request) + payload)
        except trio.TooSlowError:
            raise FabricError("cannot send: the kernel's MAD layer takes nothing") from None
        except OSError as error:
            raise self._failure("send through", error) from None

    def _envelope(self, target: Target, is_request: bool) -> bytes:
        timeout_ms = min(max(1, math.ceil(self.timeout * 1000)), 2**31 - 1)
        envelope = Envelope(
            agent=self._agent,
            timeout_ms=timeout_ms if is_request else 0,
            qpn=target.qpn,
            qkey=QKEY,
            lid=target.lid,
            sl=target.sl,
            path_bits=target.path_bits,
            has_grh=target.gid is not None,
            hop_limit=target.hop_limit,
            traffic_class=target.traffic_class,
            gid=target.gid or NO_GID,
            flow_label=target.flow_label,
            pkey_index=self._pkey_index,
        )
        return ENVELOPE.encode(envelope)

    async def _write(self, message: bytes) -> None:
        while True:
            try:
                os.write(self._fd, message)
                return
            except BlockingIOError:
                async with self._writing:  # trio lets one task wait on a descriptor
                    await trio.lowlevel.wait_writable(self._fd)

    async def receive(self) -> Datagram:
        while True:
            await trio.lowlevel.wait_readable(self._fd)
            try:
                datagram = unwrap(self._read())
            except BlockingIOError:
                continue
            except OSError as error:
                raise self._failure("receive from", error) from None
            if datagram is not None:
                return datagram

    def _read(self) -> memoryview:
        """A message that does not fit stays queued, and the kernel gives just its start."""
        buffer = bytearray(ENVELOPE.size + _MAD_SIZE)
        # Not `os.read`, which throws that start away.
        with io.FileIO(self._fd, closefd=False) as file:
            try:
                count = file.readinto(buffer)
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                buffer = bytearray(ENVELOPE.decode(bytes(buffer)).length)
                count = file.readinto(buffer)
        if count is None:
            raise BlockingIOError
        return memoryview(buffer)[:count]

    def attach(self, mgid: Gid, mlid: int) -> None:
        raise FabricError("the kernel's MAD layer has no multicast")

    detach = attach

    @property
    def closed(self) -> bool:
        return self._fd < 0

    def close(self) -> None:
        descriptor, self._fd = self._fd, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)
