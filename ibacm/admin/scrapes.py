"""`metrics_listen`: as much HTTP as a scraper needs. Import this only when it is set.

prometheus-client's own server would take a thread for each connection, without limit.
"""

from __future__ import annotations

import functools
import re
import socket
from http import HTTPStatus
from typing import NoReturn

from .connections import AdminConnection, Limiter, serve_connections
from .metrics import CONTENT_TYPE, exposition, metrics_of
from .status import ServedDaemon, report_status

MAX_HEAD = 16_384

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) (?:http://[^/\s]+)?(/[^\s?]*)(?:\?\S*)? HTTP/1\.[01]")


def status_for(head: bytes) -> HTTPStatus:
    request = _REQUEST_LINE.fullmatch(head.partition(b"\n")[0].removesuffix(b"\r"))
    if not request:
        return HTTPStatus.BAD_REQUEST
    if request[1] not in (b"GET", b"HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED
    return HTTPStatus.OK if request[2] == b"/metrics" else HTTPStatus.NOT_FOUND


async def serve_scrapes(listener: socket.socket, daemon: ServedDaemon) -> NoReturn:
    limiter, handler = Limiter(), functools.partial(_serve, daemon)
    await serve_connections(
        listener, lambda _, address: (limiter, address[0], handler), daemon.resolver.context.log
    )


async def _serve(daemon: ServedDaemon, connection: AdminConnection) -> None:
    try:
        head = await connection.receive_until(_BLANK_LINE, MAX_HEAD)
    except ValueError:
        head = b""
    status = status_for(head)
    if status is HTTPStatus.OK:
        body = exposition(metrics_of(await report_status(daemon, connection.take_turn)))
    else:
        body = f"{status.phrase}. This is ibacm, which serves GET /metrics.\n".encode()
    header = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\n"
        f"Content-Type: {CONTENT_TYPE}\r\n"
        f"Content-Length: {len(body)}\r\n"
        "Allow: GET, HEAD\r\n"
        "Connection: close\r\n\r\n"
    )
    await connection.send(header.encode() + (b"" if head.startswith(b"HEAD ") else body))
