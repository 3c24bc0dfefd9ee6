"""The back ends for real adapters. Importing this module does not need pyverbs."""

from __future__ import annotations

import os

from .device import LinuxDevice
from .interface import Device, DeviceInfo, Fabric, FabricError, FabricUnavailable
from .links import DEVICES, read_links
from .pyverbs_loader import load_pyverbs
from .slots import adapter_slots, place
from .sysfs import Sysfs
from .umad_device import UmadDevice
from .verbs_native import Libibverbs, ListedDevice


class UmadFabric:
    """Devices, ports, events and the SA, but no queue pairs. It needs libibverbs, not pyverbs."""

    _device_class: type[LinuxDevice] = UmadDevice

    def __init__(self) -> None:
        try:
            self._library = Libibverbs()
        except OSError as error:
            raise FabricUnavailable(
                f"cannot load libibverbs ({error}): install the package libibverbs or libibverbs1"
            ) from None
        self._sysfs = Sysfs()

    def devices(self) -> list[DeviceInfo]:
        slots = adapter_slots()
        return [place(self._describe(each), DEVICES / each.name, slots) for each in self._list()]

    def open(self, device: DeviceInfo) -> Device:
        for listed in self._list():
            if self._describe(listed).key == device.key:
                return self._device_class(self._library, self._sysfs, listed)
        raise FabricError(f"{device.name} has gone")

    def _list(self) -> list[ListedDevice]:
        return self._library.list_devices(self._sysfs.device_name)

    def _describe(self, listed: ListedDevice) -> DeviceInfo:
        # Neither the name, which can change, nor the GUID, which SR-IOV functions can share.
        key = listed.uverbs, listed.kernel_index, self._sysfs.incarnation(listed.uverbs)
        return DeviceInfo(key, listed.name)


class VerbsFabric(UmadFabric):
    """With queue pairs, over pyverbs. Raises `PyverbsUnavailable` if that cannot be used."""

    def __init__(self) -> None:
        # Otherwise libibverbs refuses to free the objects of a device that has been removed.
        os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
        self._device_class = load_pyverbs()
        super().__init__()


class WaitingFabric:
    """The daemon's back end, for a node that may lack pyverbs or libibverbs, and may not need them.

    Until the real back end loads, the InfiniBand devices are listed from sysfs, and opening one
    fails with the reason. Each listing tries again.
    """

    def __init__(self, kind: type[UmadFabric]) -> None:
        self._kind = kind
        self._fabric: Fabric | None = None
        self.problem = ""
        self._load()

    def _load(self) -> None:
        try:
            self._fabric, self.problem = self._fabric or self._kind(), ""
        except FabricUnavailable as error:
            self.problem = str(error)

    def devices(self) -> list[DeviceInfo]:
        if self._fabric is None and (names := dict.fromkeys(each.device for each in read_links())):
            self._load()
            if self.problem:
                return [DeviceInfo(name, name) for name in names]
        return self._fabric.devices() if self._fabric else []

    def open(self, device: DeviceInfo) -> Device:
        if self._fabric is None:
            raise FabricError(self.problem)
        return self._fabric.open(device)


def fabric_for(addr_prot: str) -> WaitingFabric:
    """Only the multicast address protocol needs queue pairs."""
    return WaitingFabric(UmadFabric if addr_prot == "none" else VerbsFabric)
