import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

import pytest
import trio

import libacm
from libacm import services


@pytest.fixture(autouse=True)
def run_folder(monkeypatch):
    """Stands in for /run, with a path that is short enough for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "LOCAL_SOCKETS", "PORT_FILES":
            paths = tuple(path.replace("/run", folder) for path in getattr(services, name))
            monkeypatch.setattr(services, name, paths)
        monkeypatch.delenv("IBACM_SERVICE", raising=False)
        yield Path(folder)
        libacm.ib_acm_disconnect()


@pytest.fixture(autouse=True)
def dns(monkeypatch):
    """Stands in for DNS: maps a name to its addresses, or to a function that gives them."""
    known = {}

    def getaddrinfo(host, port, type=0):
        addresses = known.get(host.decode())
        if addresses is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6 if ":" in address else socket.AF_INET, type, 6, "", (address, port))
            for address in (addresses() if callable(addresses) else addresses)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known


@pytest.fixture
def start():
    """Stops the daemon that it is given when the test ends."""
    with contextlib.ExitStack() as daemons:
        yield daemons.enter_context


class BlockingTrioClient:
    """The async client behind plain methods, so that one test covers every client."""

    run = staticmethod(trio.run)

    def __init__(self, service, timeout):
        self._client = libacm.aio.Client(service, timeout)
        self._pool = self._client._pool

    def __getattr__(self, name):
        method = getattr(self._client, "aclose" if name == "close" else name)
        return lambda *arguments, **keywords: self.run(lambda: method(*arguments, **keywords))


class BlockingAsyncioClient(BlockingTrioClient):
    run = staticmethod(lambda function: asyncio.run(function()))


@pytest.fixture(
    params=[libacm.Client, BlockingTrioClient, BlockingAsyncioClient],
    ids=["blocking", "trio", "asyncio"],
)
def client(request):
    with contextlib.ExitStack() as clients:

        def make(service, timeout=30):
            made = request.param(getattr(service, "service", service), timeout)
            clients.callback(made.close)
            return made

        yield make


@pytest.fixture
def acme(capsys):
    """Runs the command line in this process; gives its status, output and errors."""
    from ib_acme.cli import main

    def run(*argv):
        return main([str(argument) for argument in argv]), *capsys.readouterr()

    return run
