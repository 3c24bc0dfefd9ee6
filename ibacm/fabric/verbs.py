"""The back end for real adapters, over pyverbs. Importing this module does not need pyverbs."""

from __future__ import annotations

import logging
import os
import sys

from .interface import Device, DeviceInfo, FabricError, FabricUnavailable
from .sysfs import Sysfs
from .verbs_native import Libibverbs, ListedDevice


class VerbsFabric:
    def __init__(self) -> None:
        # Otherwise libibverbs refuses to free the objects of a device that has been removed.
        os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
        root = logging.getLogger()
        handlers, level = root.handlers[:], root.level
        try:
            from .verbs_device import VerbsDevice

            self._library = Libibverbs()
        except (ImportError, OSError) as error:
            raise FabricUnavailable(
                f"cannot load pyverbs in {sys.executable} ({error}): install the package "
                "python3-pyverbs, or try `ibacm --simulate 4`, which needs no InfiniBand"
            ) from None
        finally:
            # Importing pyverbs makes the root logger print to standard error.
            root.handlers[:] = handlers
            root.setLevel(level)
        self._device_class = VerbsDevice
        self._sysfs = Sysfs()

    def devices(self) -> list[DeviceInfo]:
        return [self._describe(listed) for listed in self._list()]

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
