"""The control socket. Anyone may read; only root and the daemon's own user may change anything."""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import re
import socket
import struct
from collections.abc import Mapping
from typing import NoReturn

import attrs
import trio

from ..config.lines import ConfigError
from .connections import AdminConnection, Room, accept_forever
from .entries import CHANGE_SLICE, Selection, Slices, flush_entries, rows_of
from .protocol import MAX_REQUEST, Code, Command, Document, Refusal, Request, parse_request
from .schema import to_json
from .status import Subject, hello, identify, report_status

# For administrators, and as many again for everyone else. Clients leave us descriptors for these.
SEATS = 16
LONGEST_VISIT = 120.0  # but for administrators, whose reload takes as long as the files do

_FOR_ANYONE = Command.HELLO, Command.STATUS, Command.LIST
_CREDENTIALS = struct.Struct("iII")  # struct ucred: PID, user, group


def user_of(sock: socket.socket) -> int:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user


async def serve_control(
    listener: socket.socket, subjects: Mapping[str, Subject], log: logging.Logger
) -> NoReturn:
    """`subjects` are by the request's HOST."""
    administrators = Room(SEATS, functools.partial(_serve, subjects, True), log)
    others = Room(SEATS, functools.partial(_serve, subjects, False), log)

    def admit(nursery: trio.Nursery, sock: socket.socket, _: object) -> None:
        user = user_of(sock)
        room = administrators if user in (0, os.geteuid()) else others
        room.admit(nursery, sock, user)

    await accept_forever(listener, admit)


async def _serve(
    subjects: Mapping[str, Subject], may_change: bool, visitor: AdminConnection
) -> None:
    with trio.move_on_after(math.inf if may_change else LONGEST_VISIT):
        try:
            request = await _receive(visitor)
            if request.host not in subjects:
                raise Refusal(Code.NO_SUCH_HOST, "the simulation has no host at that address")
            if request.command not in _FOR_ANYONE and not may_change:
                raise Refusal(
                    Code.NOT_PERMITTED, "only root and the daemon's own user may do that; try sudo"
                )
            reply: Document = {"result": await _obey(request, subjects[request.host], visitor)}
        except Refusal as refusal:
            reply = {"error": refusal.code.value, "message": str(refusal)}
        await _send(visitor, reply)


async def _receive(visitor: AdminConnection) -> Request:
    try:
        return parse_request(await visitor.receive_until(re.compile(b"\n"), MAX_REQUEST))
    except ValueError as error:
        raise Refusal(Code.BAD_REQUEST, str(error)) from None


async def _send(visitor: AdminConnection, document: Document) -> None:
    await visitor.send(json.dumps(document, separators=(",", ":")).encode() + b"\n")


async def _obey(request: Request, subject: Subject, visitor: AdminConnection) -> Document:
    if request.command is Command.HELLO:
        return to_json(hello(subject))
    if request.command is Command.STATUS:
        return to_json(await report_status(subject, visitor.take_turn))
    if request.command is Command.LIST:
        return await _list(subject, Selection(request.addresses), visitor)
    if request.command in (Command.FLUSH, Command.DROP):
        selection = Selection(request.addresses, exact=request.command is Command.DROP)
        return await _flush(subject, selection, visitor)
    if request.command is Command.RESTART:
        if not subject.restart:
            raise Refusal(Code.FAILED, "a simulated host cannot restart")
        return await subject.restart()
    try:
        return attrs.asdict(await subject.reload())
    except ConfigError as error:
        raise Refusal(Code.FAILED, f"{error}; nothing has changed") from None


async def _list(subject: Subject, selection: Selection, visitor: AdminConnection) -> Document:
    for endpoint in subject.resolver.endpoints:
        async for entries in Slices(endpoint, CHANGE_SLICE, visitor.take_turn):
            if rows := rows_of(endpoint.cache, filter(selection.__contains__, entries)):
                await _send(visitor, {"endpoint": to_json(identify(endpoint)), "entries": rows})
    return {}


async def _flush(subject: Subject, selection: Selection, visitor: AdminConnection) -> Document:
    result = await flush_entries(subject.resolver.endpoints, selection, visitor.take_turn)
    subject.resolver.context.log.info("flushed %d entries on request", result.flushed)
    return attrs.asdict(result)
