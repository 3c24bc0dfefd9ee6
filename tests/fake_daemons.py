"""Scripted daemons for testing clients. They pack their bytes without libacm's help.

Each knows `hostK` and 192.0.2.K at LID 10+K. `nobody` times out in the daemon, `uncached` has no
data, and a name that starts with `held` is answered, with LID 999, only after `release()`.
"""

import contextlib
import json
import os
import re
import socket
import struct
import threading
from pathlib import Path

CAPTURES = json.loads((Path(__file__).parents[1] / "fixtures/captures.json").read_text())

RESOLVE, PERF, ENDPOINT = 1, 2, 3
NAME, IPV4, PATH = 1, 2, 0x10
QUERY_SA = 1 << 31
ENODATA, ETIMEDOUT, ESRCADDR, EDESTTYPE = 3, 6, 7, 10
HELD_LID = 999
ENTRY = struct.Struct("=IH2x64s")


def captured_messages():
    """(name, request, reply) of every client message; the reply is None for a hang-up."""
    for scenario in CAPTURES["scenarios"].values():
        for exchange in scenario["exchanges"]:
            for each in exchange.get("messages", ()):
                reply = each["response"] and bytes.fromhex(each["response"])
                yield exchange["name"], bytes.fromhex(each["request"]), reply


def reply_to(request, body=b"", status=0, *, bit=0x80, count=0, order=None):
    order = order or ("=" if request[1] == RESOLVE else ">")
    header = struct.pack(f"{order}4B2xH", 1, request[1] | bit, status, count, 16 + len(body))
    return header + request[8:16] + body


def path_entry(dlid, pkey=0xFFFF):
    gids = (socket.inet_pton(socket.AF_INET6, f"fe80::{lid:x}") for lid in (dlid, 11))
    record = struct.pack(">8x16s16sHH5xBH2x3B", *gids, dlid, 11, 0x80, pkey, 0x84, 0x83, 0x92)
    return ENTRY.pack(0x2B, PATH, record)


class Server:
    """Runs `serve(connection)` in a thread for each client, on a socket path or a TCP port."""

    def __init__(self, path=None, host="127.0.0.1", port=0):
        family = socket.AF_UNIX if path else socket.AF_INET6 if ":" in host else socket.AF_INET
        if path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        self._listener = socket.create_server(str(path or "") or (host, port), family=family)
        self.port = None if path else self._listener.getsockname()[1]
        self.service = str(path or (f"[{host}]" if ":" in host else host) + f":{self.port}")
        self.connections = []
        self.requests = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def open_connections(self):
        return sum(connection.fileno() != -1 for connection in self.connections)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.connections.append(connection)
                threading.Thread(target=self._run, args=(connection,), daemon=True).start()

    def _run(self, connection):
        with connection, contextlib.suppress(OSError):
            self.serve(connection)


class Scripted(Server):
    """Sends `script(request)` for whatever it reads: bytes, or None to hang up."""

    def __init__(self, script, *where, **keywords):
        self.script = script
        super().__init__(*where, **keywords)

    def serve(self, connection):
        while request := connection.recv(592):
            self.requests.append(request)
            reply = self.script(request)
            if reply is None:
                return
            connection.sendall(reply)


def hang(request):
    return b""


def replay(request):
    """What the real C daemon answered to these very bytes."""
    for _, recorded, reply in captured_messages():
        if recorded[:8] + recorded[16:] == request[:8] + request[16:] and reply:
            return reply[:8] + request[8:16] + reply[16:]
    return None


class Daemon(Server):
    """Like ours: frames by length, and answers what it has read in one go in reverse order."""

    counters = (1, 20, 3, 4, 5, 6, 2**40)
    # (port, P_Key, addresses), in the order of their numbers
    endpoints = ((1, 0x8002, ["host1-blue"]), (1, 0xFFFF, ["192.0.2.1", "host1"]))

    def __init__(self, *where, **keywords):
        self.most_at_once = 0
        self.held = []
        super().__init__(*where, **keywords)

    def release(self):
        while self.held:
            connection, reply = self.held.pop()
            with contextlib.suppress(OSError):
                connection.sendall(reply)

    def serve(self, connection):
        pending = b""
        while data := connection.recv(1 << 16):
            pending, requests = pending + data, []
            while len(pending) >= 16 and len(pending) >= (length := self.length(pending)):
                requests.append(pending[:length])
                pending = pending[length:]
            self.most_at_once = max(self.most_at_once, len(requests))
            for request in reversed(requests):
                self.answer(connection, request)

    def length(self, request):
        return struct.unpack_from("=H" if request[1] == RESOLVE else ">H", request, 6)[0]

    def answer(self, connection, request):
        self.requests.append(request)
        handler = {RESOLVE: self.resolve, PERF: self.perf, ENDPOINT: self.endpoint}[request[1]]
        reply = handler(request)
        if request[-64:].startswith(b"held"):
            self.held.append((connection, reply))
        else:
            connection.sendall(reply)

    def owner(self, kind, data):
        """The number of the endpoint that has this address, or 0."""
        text = socket.inet_ntoa(data[:4]) if kind == IPV4 else data.rstrip(b"\0").decode()
        return next((n for n, each in enumerate(self.endpoints, 1) if text in each[2]), 0)

    def resolve(self, request):
        *source, (flags, kind, data) = ENTRY.iter_unpack(request[16:])
        if kind == PATH:
            lid = struct.unpack_from(">H", data, 40)[0] or data[23]
            if flags & QUERY_SA:
                return reply_to(request, request[16:], ENODATA if lid == 13 else 0)
            return self.outcome(request, path_entry(lid))
        pkey, chosen = 0xFFFF, b""
        if source:
            if not (number := self.owner(*source[0][1:])):
                return reply_to(request, status=ESRCADDR)
            pkey = self.endpoints[number - 1][1]
        elif kind == IPV4:
            chosen = ENTRY.pack(1, IPV4, socket.inet_aton("192.0.2.1"))
        elif not (chosen := self.source_for_name()):
            return reply_to(request, status=EDESTTYPE)
        if kind == IPV4:
            return self.outcome(request, path_entry(10 + data[3], pkey) + chosen)
        if data.startswith(b"held"):
            return self.outcome(request, path_entry(HELD_LID))
        if host := re.match(rb"host(\d+)", data):
            return self.outcome(request, path_entry(10 + int(host[1]), pkey) + chosen)
        return self.outcome(request, status=ENODATA if data.startswith(b"uncached") else ETIMEDOUT)

    def source_for_name(self):
        return ENTRY.pack(1, NAME, b"host1")

    def outcome(self, request, body=b"", status=0):
        return reply_to(request, body, status)

    def perf(self, request):
        """Each of endpoint N's counters is N."""
        number = self.owner(*ENTRY.unpack(request[16:])[1:]) if request[16:] else request[4]
        if (request[16:] and not number) or number > len(self.endpoints):
            return reply_to(request, status=ESRCADDR)
        counters = [number] * 7 if number else self.counters
        return reply_to(request, struct.pack(">7Q", *counters), count=7)

    def endpoint(self, request):
        listed = [each for each in self.endpoints if request[4] in (0, each[0])]
        if not 0 < request[3] <= len(listed):
            return reply_to(request, status=2)
        port, pkey, addresses = listed[request[3] - 1]
        body = struct.pack(
            ">QBB2xHH64s", 0x0200000000000100, port, 2, pkey, len(addresses), b"ibacmp"
        )
        return reply_to(request, body + b"".join(a.encode().ljust(64, b"\0") for a in addresses))


class CDaemon(Daemon):
    """Today's C daemon: a read is one request, and the outcome of a lookup has no reply bit."""

    hang_ups = 0

    def serve(self, connection):
        while request := connection.recv(592):
            if not self.understands(request):
                self.hang_ups += 1
                return
            self.answer(connection, request)

    def understands(self, request):
        return len(request) == self.length(request)

    def source_for_name(self):
        return b""

    def outcome(self, request, body=b"", status=0):
        return reply_to(request, body, status, bit=0)

    def perf(self, request):
        if request[4] > 1:  # it takes the number for a port's too
            return reply_to(request, status=ESRCADDR)
        return super().perf(request)


class Daemon2011(CDaemon):
    """Host order throughout, the reply bit on everything, and no endpoint query."""

    outcome = Daemon.outcome

    def length(self, request):
        return struct.unpack_from("=H", request, 6)[0]

    def understands(self, request):
        return super().understands(request) and request[1] != ENDPOINT

    def perf(self, request):
        return reply_to(request, struct.pack("=7Q", *self.counters), count=7, order="=")


@contextlib.contextmanager
def refusing_port():
    """A loopback service at which nothing listens, and nothing else can start to."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextlib.contextmanager
def reserved_port(host):
    """A port at which a program that is told of it can listen, but which nobody else is given."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((host, 0))
        yield reserved.getsockname()[1]
