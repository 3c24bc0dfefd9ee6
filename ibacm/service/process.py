"""The process itself: its command, signals, limits and standard streams."""

from __future__ import annotations

import functools
import importlib
import os
import resource
import signal
import sys
import types
from contextlib import suppress
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_M_MMAP_THRESHOLD = -3


class Launch(NamedTuple):
    """How the daemon was started. Paths are absolute, since a detached daemon works in /."""

    program: list[str]
    options_path: str | None  # None stands for the usual one
    address_path: str | None
    under_systemd: bool

    @classmethod
    def of(cls, options_path: str | None, address_path: str | None, under_systemd: bool) -> Launch:
        # Links stay as they are: an upgrade may point one at the new release.
        script = os.path.abspath(sys.argv[0])
        is_script = os.path.isfile(script) and os.access(script, os.X_OK)
        return cls(
            [script] if is_script else [sys.executable, "-m", "ibacm"],
            options_path and os.path.abspath(options_path),
            address_path and os.path.abspath(address_path),
            under_systemd,
        )

    def command(self, mode: str = "") -> list[str]:
        """By default, the one that carries on in this process."""
        command = [*self.program, mode or ("--systemd" if self.under_systemd else "-P")]
        for flag, path in ("-O", self.options_path), ("-A", self.address_path):
            command += [flag, path] if path else []
        return command


def exit_on_stop_signals() -> None:
    """For as long as there is nothing to clean up, which includes the slow imports."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))


def defer_stop_signals() -> list[int]:
    """From now on, only note them in the list returned, so that no clean-up is cut short."""
    received: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return received


def pass_on_stop_signals(received: list[int]) -> None:
    """Before an exec: leave these, and later ones, pending until `defer_stop_signals`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number in received:
        signal.raise_signal(number)


def ignore_stop_signals() -> None:
    """Python drops its handlers as it exits, when a second signal would spoil the status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def raise_limits() -> None:
    """Every client costs a descriptor, and every queue locked memory."""
    for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK:
        _, hard = resource.getrlimit(limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (hard, hard))


def return_freed_tables() -> None:
    """Fix glibc's mmap threshold: left to grow, it keeps the freed tables of large dicts."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def defer_imports(*names: str) -> None:
    """Load these modules at their first use, whoever imports them.

    `importlib.util.LazyLoader` will not do: before Python 3.12, an `import` statement is a use.
    """

    def load(placeholder: types.ModuleType, attribute: str) -> object:
        if sys.modules.get(placeholder.__name__) is placeholder:
            del sys.modules[placeholder.__name__]
        return getattr(importlib.import_module(placeholder.__name__), attribute)

    for name in names:
        placeholder = types.ModuleType(name)
        vars(placeholder)["__getattr__"] = functools.partial(load, placeholder)
        sys.modules.setdefault(name, placeholder)


def show_as(program: str) -> None:
    """Put this in place of Python in our command line, where `pidof ibacm` looks."""
    import ctypes

    with suppress(OSError), open("/proc/self/comm", "w") as comm:  # where pgrep and killall look
        comm.write("ibacm")
    with suppress(OSError), open("/proc/self/stat", "rb") as stat:
        # Fields 48 and 49 of proc(5). Python works from its own copy of these bytes.
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
        line = b"\0".join(map(os.fsencode, [program, *sys.argv[1:]]))
        if len(line) < end - start:
            ctypes.memmove(start, line.ljust(end - start, b"\0"), end - start)


def fill_standard_streams() -> None:
    """Were one closed, the lock or a socket would get its number, and stray output with it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
