"""The control socket. Anyone may read; only root and the daemon's own user may change anything."""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import re
import socket
from collections.abc import Mapping
from typing import NoReturn

import attrs
import trio

from ..config.lines import ConfigError
from ..fabric.interface import FabricError
from ..sa.tables import TableError
from ..serve.shares import credentials
from ..topology.port import Port
from .adapters import fetch_adapters
from .connections import AdminConnection, Handler, Limiter, serve_connections
from .entries import CHANGE_SLICE, Selection, Slices, flush_entries, rows_of
from .protocol import MAX_REQUEST, Code, Command, Document, Refusal, Request, parse_request
from .schema import FetchedTable, to_json
from .status import ServedDaemon, endpoint_statuses, hello, identify, report_status
from .usage import report_usage

# Administrators have no such limit, since a reload takes as long as its files do.
CONNECTION_TIMEOUT = 120.0

_FOR_ANYONE = Command.HELLO, Command.STATUS, Command.LIST, Command.USAGE


def user_of(sock: socket.socket) -> int:
    return credentials(sock)[1]


async def serve_control(
    listener: socket.socket, daemons: Mapping[str, ServedDaemon], log: logging.Logger
) -> NoReturn:
    """`daemons` are by the request's HOST."""
    # Two limiters, so that other users cannot keep root out.
    administrators, others = Limiter(), Limiter()

    def classify(sock: socket.socket, _: object) -> tuple[Limiter, int, Handler]:
        user = user_of(sock)
        is_admin = user in (0, os.geteuid())
        handler = functools.partial(_serve, daemons, None if is_admin else user)
        return administrators if is_admin else others, user, handler

    await serve_connections(listener, classify, log)


async def _serve(
    daemons: Mapping[str, ServedDaemon], ordinary_user: int | None, connection: AdminConnection
) -> None:
    is_admin = ordinary_user is None
    with trio.move_on_after(math.inf if is_admin else CONNECTION_TIMEOUT):
        try:
            request = await _receive(connection)
            if request.host not in daemons:
                raise Refusal(Code.NO_SUCH_HOST, "the simulation has no host at that address")
            if request.command not in _FOR_ANYONE and not is_admin:
                raise Refusal(
                    Code.NOT_PERMITTED, "only root and the daemon's own user may do that; try sudo"
                )
            result = await _execute(request, daemons[request.host], ordinary_user, connection)
            reply: Document = {"result": result}
        except Refusal as refusal:
            reply = {"error": refusal.code.value, "message": str(refusal)}
        await _send(connection, reply)


async def _receive(connection: AdminConnection) -> Request:
    try:
        return parse_request(await connection.receive_until(re.compile(b"\n"), MAX_REQUEST))
    except ValueError as error:
        raise Refusal(Code.BAD_REQUEST, str(error)) from None


async def _send(connection: AdminConnection, document: Document) -> None:
    await connection.send(json.dumps(document, separators=(",", ":")).encode() + b"\n")


async def _execute(
    request: Request, daemon: ServedDaemon, ordinary_user: int | None, connection: AdminConnection
) -> Document:
    if request.command is Command.HELLO:
        return to_json(hello(daemon))
    if request.command is Command.STATUS:
        return to_json(await report_status(daemon, connection.take_turn))
    if request.command is Command.USAGE:
        usage, observing = daemon.resolver.context.usage, daemon.resolver.context.options.observe
        return to_json(
            report_usage(usage, observing, ordinary_user, serves_kernel=daemon.serves_kernel)
        )
    if request.command is Command.LIST:
        return await _list(daemon, Selection(request.addresses), connection)
    if request.command in (Command.FLUSH, Command.DROP):
        selection = Selection(request.addresses, exact=request.command is Command.DROP)
        return await _flush(daemon, selection, connection)
    if request.command is Command.RECHECK:
        return _recheck(daemon)
    if request.command is Command.FETCH:
        return await _fetch(daemon)
    if request.command is Command.ADAPTERS:
        return await _adapters(daemon)
    if request.command is Command.RESTART:
        if not daemon.restart:
            raise Refusal(Code.FAILED, "a simulated host cannot restart")
        return await daemon.restart()
    try:
        return attrs.asdict(await daemon.reload())
    except ConfigError as error:
        raise Refusal(Code.FAILED, f"{error}; nothing has changed") from None


async def _list(
    daemon: ServedDaemon, selection: Selection, connection: AdminConnection
) -> Document:
    for endpoint in daemon.resolver.endpoints:
        async for entries in Slices(endpoint, CHANGE_SLICE, connection.take_turn):
            if rows := rows_of(endpoint, filter(selection.__contains__, entries)):
                await _send(connection, {"endpoint": to_json(identify(endpoint)), "entries": rows})
    return {}


def _recheck(daemon: ServedDaemon) -> Document:
    endpoints = daemon.resolver.endpoints
    for endpoint in endpoints:
        endpoint.doubt_routes(check_each=True)
    daemon.resolver.context.log.info("routes are checked on their next use, on request")
    return {"endpoints": [to_json(each) for each in endpoint_statuses(daemon.resolver, {})]}


async def _fetch(daemon: ServedDaemon) -> Document:
    tables: dict[Port, list[FetchedTable]] = {port: [] for port in daemon.resolver.devices.ports}

    async def fetch(port: Port) -> None:
        tables[port] = [
            FetchedTable(
                device=port.device_name,
                port=port.number,
                pkey=each.pkey,
                rows=each.rows,
                error=each.problem or None,
            )
            for each in await port.prefetcher.fetch_now()
        ]

    async with trio.open_nursery() as nursery:
        for port in tables:
            nursery.start_soon(fetch, port)
    return {"tables": [to_json(table) for of_port in tables.values() for table in of_port]}


async def _adapters(daemon: ServedDaemon) -> Document:
    devices = daemon.resolver.devices
    try:
        adapters, problems = await fetch_adapters(devices.fabric)
    except (FabricError, TableError) as error:
        raise Refusal(Code.FAILED, f"cannot list the adapters: {error}") from None
    for lost in devices.history.lost_subnets(devices.ports):
        problems.append(f"{lost.device} port {lost.port} is down")
    # An older acme would take a list without some subnet for the whole, so that has another key.
    key = "some_adapters" if problems else "adapters"
    return {key: [to_json(adapter) for adapter in adapters], "problems": problems}


async def _flush(
    daemon: ServedDaemon, selection: Selection, connection: AdminConnection
) -> Document:
    result = await flush_entries(daemon.resolver.endpoints, selection, connection.take_turn)
    for port in daemon.resolver.devices.ports:
        port.prefetcher.review()  # a flushed table is fetched again
    daemon.resolver.context.log.info("flushed %d entries on request", result.flushed)
    return attrs.asdict(result)
