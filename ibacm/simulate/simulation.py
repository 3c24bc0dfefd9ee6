"""`ibacm --simulate`: many whole daemons and an SA in one process, on a made-up subnet.

A made-up path in a real job is the worst failure there is. So these daemons publish nothing under
/run, never listen on 127.0.0.1 (where a left-over port file sends librdmacm), and do not hear
the kernel.
"""

from __future__ import annotations

import functools
import ipaddress
import logging
import resource
import socket
from collections.abc import Sequence
from contextlib import ExitStack

import trio

from libacm.wire import DEFAULT_PORT

from ..admin.protocol import simulation_socket
from ..admin.server import serve_control
from ..admin.status import ServedDaemon, name_of
from ..config.load import Config
from ..config.options import Options
from ..daemon import Daemon, Sockets
from ..fabric.simulated.subnet import Subnet
from ..service import process
from ..service.errors import ServiceError, trying_to
from .machine import MOST_RAILS, SimulatedMachine, most_hosts

_BEFORE_FIRST_HOST = ipaddress.IPv4Address("127.61.25.0")  # no real host name points here
_DESCRIPTORS_PER_HOST = 3  # a listener, an epoll set and a client
_OTHER_DESCRIPTORS = 64  # half of them for connections to the one control socket


class _HostLog(logging.Logger):
    """A log of one host's warnings, on standard error."""

    def __init__(self, name: str, handler: logging.Handler) -> None:
        super().__init__(name, logging.WARNING)
        self.addHandler(handler)


def service_address(number: int) -> str:
    return str(_BEFORE_FIRST_HOST + number)


def simulate(count: int, port: int, rails: Sequence[int] = (1,)) -> int:
    """Serve until SIGTERM or SIGINT. Each host has `rails[k]` ports on subnet k.

    Raises `ServiceError`.
    """
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if sum(rails) > MOST_RAILS:
        raise ServiceError(f"a simulated host has at most {MOST_RAILS} rails")
    if count > (most := most_hosts(max(rails))):
        raise ServiceError(f"a subnet has LIDs for at most {most} simulated hosts")
    if count * _DESCRIPTORS_PER_HOST + _OTHER_DESCRIPTORS > allowed:
        raise ServiceError(f"{count} hosts need more than {allowed} open files; raise `ulimit -n`")
    with ExitStack() as cleanup:
        listeners = [cleanup.enter_context(_listen(k, port)) for k in range(1, count + 1)]
        control = cleanup.enter_context(_listen_for_control(port))
        trio.run(_serve, listeners, control, port, rails, process.defer_stop_signals())
    return 0


def _listen(number: int, port: int) -> socket.socket:
    address = service_address(number)
    with trying_to(f"listen on {address}:{port} (--port chooses another)"):
        return socket.create_server((address, port), backlog=socket.SOMAXCONN)


def _listen_for_control(port: int) -> socket.socket:
    with trying_to(f"open the control socket for port {port} (--port chooses another)"):
        return socket.create_server(
            simulation_socket(port), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
        )


async def _serve(
    listeners: list[socket.socket],
    control: socket.socket,
    port: int,
    rails: Sequence[int],
    early_stops: list[int],
) -> None:
    with trio.open_signal_receiver(*process.STOP_SIGNALS) as signals:
        if early_stops:
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_run_hosts, listeners, control, port, rails)
            async for _ in signals:
                nursery.cancel_scope.cancel()


async def _run_hosts(
    listeners: list[socket.socket], control: socket.socket, port: int, rails: Sequence[int]
) -> None:
    subnets = [Subnet(number=number) for number in range(len(rails))]
    first, *others = (subnet for subnet, count in zip(subnets, rails) for _ in range(count))
    served = {}
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    async with trio.open_nursery() as nursery:
        for subnet in subnets:
            nursery.start_soon(subnet.run)
        for number, listener in enumerate(listeners, 1):
            machine = SimulatedMachine(first, number, more_rails=others)
            # No address moves here, and one process would have to hear N² announcements.
            config = Config(Options(announce=False), machine.address_lines)
            log = _HostLog(machine.name, handler)
            daemon = Daemon(config, machine.fabric, machine, log, machine.name, shares_process=True)
            await nursery.start(daemon.run, Sockets([listener]))
            served[service_address(number)] = ServedDaemon(
                daemon.resolver,
                daemon.server,
                [name_of(listener)],
                functools.partial(daemon.reload, config),
                simulated=True,
            )
        nursery.start_soon(serve_control, control, served, _HostLog("control", handler))
        print(_banner(len(listeners), port), flush=True)


def _banner(count: int, port: int) -> str:
    first, last = service_address(1), service_address(count)
    hosts = f"host1 to host{count} at {first} to {last}" if count > 1 else f"host1 at {first}"
    service = first if port == DEFAULT_PORT else f"{first}:{port}"
    return (
        f"Serving a simulated subnet, whose paths are all made up: {hosts}, port {port}."
        f" Try: acme -S {service} -f n -d host{min(count, 2)}; acme -S {service} status"
    )
