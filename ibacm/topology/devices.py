"""Keeps the daemon's devices, ports and endpoints in step with the machine."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import NoReturn

import trio

from libacm.addresses import printable

from ..base.context import Context
from ..base.retry import back_off
from ..base.waiting import Signal
from ..fabric.interface import (
    Device,
    DeviceInfo,
    Fabric,
    FabricError,
    PortState,
)
from .adapter import Adapter
from .addressing import Addressing
from .endpoint import Endpoint
from .history import PortHistory
from .port import OnOpen, Port
from .rails import Rails

_JOIN_TIMEOUT = 1.0


class Devices:
    def __init__(
        self, context: Context, fabric: Fabric, hostname: str, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called whenever a request might now go to another endpoint."""
        self._context = context
        self.fabric = fabric
        self._on_change = on_change
        self._adapters: dict[Hashable, Adapter] = {}
        self._look_again = Signal()
        self._list_again_at = math.inf
        self.endpoints: list[Endpoint] = []
        self.history = PortHistory()
        self.addressing = Addressing(context, hostname, self.history)
        self.rails = Rails([], None, self.history)
        self.on_open: OnOpen = lambda port, endpoint: None

    @property
    def ports(self) -> list[Port]:
        """In C's order: by device in reverse, then by port."""
        adapters = reversed(self._adapters.values())
        return [port for adapter in adapters for port in adapter.ports.values()]

    @property
    def problems(self) -> dict[str, str]:
        """Why each device that we cannot use is so, by its name."""
        return {each.name: each.problem for each in self._adapters.values() if each.problem}

    def set_hostname(self, hostname: str) -> None:
        if hostname != self.addressing.hostname:
            self._context.log.info("the host name is now %s", printable(hostname))
            self.addressing.hostname = hostname
            self.arrange(changed=True)

    def read_interfaces(self) -> None:
        found = self._context.host.interface_addresses()
        if found != self.addressing.interface_addresses:
            self.addressing.interface_addresses = found
            self.arrange()

    def arrange(self, *, changed: bool = False) -> None:
        """Give every port the endpoints that the addresses call for."""
        changed |= self.addressing.assign(self._adapters.values())
        self.endpoints = [endpoint for port in self.ports for endpoint in port.endpoints]
        before = self.rails.endpoints
        ports = sorted(self.ports, key=lambda port: port.ordinal)
        self.rails = Rails(ports, self.addressing.primary, self.history)
        self.rails.choose_listeners()
        for endpoint in self.endpoints:
            endpoint.groups.on_change = self.rails.choose_listeners
        if changed or self.rails.endpoints != before:
            self._on_change()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> NoReturn:
        """Has started once the preloads are in and the groups have had a moment to be joined."""
        self.addressing.interface_addresses = self._context.host.interface_addresses()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_the_kernel)
            self._scan(nursery)
            nursery.start_soon(self._report_settled, task_status)
            while True:
                times = [adapter.open_at for adapter in self._adapters.values()]
                await self._look_again.wait_until(min([*times, self._list_again_at]))
                self._scan(nursery)
        raise AssertionError("unreachable")

    async def _report_settled(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.move_on_after(_JOIN_TIMEOUT):
            for endpoint in self.endpoints:
                await endpoint.groups.tried.wait()
        for port in self.ports:
            await port.preloader.wait_unless_restored()
        task_status.started()

    async def _watch_the_kernel(self) -> NoReturn:
        while True:
            await self._context.host.wait_device_change()
            self._look_again.set()

    # Devices.

    def _scan(self, nursery: trio.Nursery) -> None:
        log = self._context.log
        self._list_again_at = math.inf
        try:
            present = self.fabric.devices()
        except FabricError as error:
            self._list_again_at = trio.current_time() + 5
            self._context.report(f"cannot list the devices: {error}")
            present = [each.info for each in self._adapters.values()]
        before, self._adapters = self._adapters, {}
        for info in present:
            adapter = before.pop(info.key, None)
            if adapter is None:
                adapter = Adapter(info, back_off(self._context.random, 0.2, 60))
                log.info("device %s appeared", printable(info.name))
            elif adapter.name != info.name:
                log.info("device %s is now %s", printable(adapter.name), printable(info.name))
                adapter.former_names.add(adapter.name.lower())
                for port in adapter.ports.values():
                    port.device_name = info.name
            adapter.info, self._adapters[info.key] = info, adapter
        for adapter in before.values():
            log.info("device %s is gone", printable(adapter.name))
            self._shut(adapter)
        for info in present:
            adapter = self._adapters[info.key]
            # A device may be announced a moment before it can be opened.
            if adapter.open_at <= trio.current_time() or (adapter.problem and not adapter.device):
                self._open(adapter, info, nursery)
        self.arrange(changed=True)

    def _open(self, adapter: Adapter, info: DeviceInfo, nursery: trio.Nursery) -> None:
        device = None
        try:
            device = self.fabric.open(info)
            numbers = range(1, device.port_count + 1)
            states = {number: device.read_port(number) for number in numbers}
        except FabricError as error:
            if device:
                device.close()
            self._retry_later(adapter, str(error))
            return
        adapter.open_at, adapter.problem, adapter.port_count = math.inf, "", device.port_count
        for number, state in states.items():
            if state:
                adapter.ports[number] = self._new_port(adapter, device, number)
                adapter.ports[number].take_state(state)
        if adapter.ports:
            adapter.device, adapter.scope = device, trio.CancelScope()
            nursery.start_soon(self._serve, adapter, device, adapter.scope)
        else:
            # Holding an Ethernet device open would only block its removal.
            device.close()

    def _new_port(self, adapter: Adapter, device: Device, number: int) -> Port:
        on_subnet = functools.partial(self.arrange, changed=True)
        return Port(self._context, device, adapter.name, number, self.on_open, on_subnet)

    def _shut(self, adapter: Adapter) -> None:
        ports, adapter.ports, adapter.device = adapter.ports, {}, None
        adapter.scope.cancel()
        for port in ports.values():
            port.close()

    def _retry_later(self, adapter: Adapter, problem: str) -> None:
        if problem != adapter.problem:
            self._context.report(f"cannot use {printable(adapter.name)}: {problem}")
        adapter.problem = problem
        adapter.open_at = trio.current_time() + next(adapter.pauses)

    async def _serve(self, adapter: Adapter, device: Device, scope: trio.CancelScope) -> None:
        problem = ""

        def fail(error: FabricError) -> None:
            nonlocal problem
            problem = str(error)
            self._shut(adapter)
            self.arrange(changed=True)

        def take_waiting() -> None:
            try:
                if adapter.device is device and (numbers := device.take_events()):
                    self._take_events(adapter, device, numbers)
            except FabricError as error:
                fail(error)

        try:
            with scope, self._context.events.watch(device.event_descriptors, take_waiting):
                async with trio.open_nursery() as nursery:
                    for number in adapter.ports:
                        nursery.start_soon(self._serve_port, adapter, device, number)
                    try:
                        while True:
                            self._take_events(adapter, device, await device.wait_event())
                    except FabricError as error:
                        fail(error)
        finally:
            device.close()
        if problem:
            self._retry_later(adapter, problem)
            self._look_again.set()

    def _take_events(self, adapter: Adapter, device: Device, numbers: frozenset[int]) -> None:
        for number in sorted(numbers & adapter.ports.keys()):
            adapter.ports[number].take_event(device.read_port(number) or PortState(active=False))
        self.arrange(changed=True)

    async def _serve_port(self, adapter: Adapter, device: Device, number: int) -> None:
        """A fault of ours on one port costs that port its cache, and the others nothing."""
        while adapter.device is device:
            port = adapter.ports[number]
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._look_for_the_sm, adapter, device, port)
                    await port.run()
            except Exception:
                self._context.log.exception("%s: internal error; starting the port again", port)
            if adapter.device is device:
                fresh = adapter.ports[number] = self._new_port(adapter, device, number)
                state = port.state
                port.close()
                fresh.take_event(state)
                self.arrange(changed=True)
                await trio.sleep(0.5)

    async def _look_for_the_sm(self, adapter: Adapter, device: Device, port: Port) -> NoReturn:
        """An SM that does not ask clients to register again may move with no event."""
        while True:
            await port.sa.timed_out.wait()
            self.rails.choose_listeners()  # a port that is cut off cannot listen for the others
            with contextlib.suppress(FabricError):  # `wait_event` tells of a device that fails
                if device.read_port(port.number) != port.state:
                    self._take_events(adapter, device, frozenset([port.number]))
            await trio.sleep(1)
