"""Writes the log from a thread, so that a full disk or a stuck pipe stops nothing else."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

import attrs

MAX_WAITING_LINES = 10_000

_STREAMS = {"stdout": 1, "stderr": 2}
_CLOSE_SECONDS = 0.25
# Appending is what lets logrotate's copytruncate work without leaving a hole.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK


@attrs.frozen
class _Open:
    target: str


class LogWriter:
    """Lines that cannot be written are counted, and the count is written once that works again.

    `warning` makes a whole line of the writer's own remarks.
    """

    def __init__(self, warning: Callable[[str], str]) -> None:
        self._warning = warning
        self._queue: queue.SimpleQueue[str | _Open | None] = queue.SimpleQueue()
        self._descriptor = _STREAMS["stderr"]
        self._owned = False
        self._mid_line = False
        # Each counter has one thread that changes it.
        self._refused = 0
        self._failed = 0
        self._reported = 0
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def open(self, target: str) -> None:
        """Send later lines to a path, `stdout` or `stderr`; on failure, where they go now."""
        self._queue.put(_Open(target))

    def write(self, line: str) -> None:
        if self._queue.qsize() < MAX_WAITING_LINES:
            self._queue.put(line)
        else:
            self._refused += 1

    def close(self) -> None:
        """Wait a moment for the last lines, but not for a disk that hangs."""
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, _Open):
                self._open(item.target)
                continue
            lost = self._refused + self._failed - self._reported
            if lost and self._send(self._warning(f"{lost} lines could not be logged")):
                self._reported += lost
            if not self._send(item):
                self._failed += 1
        self._release()

    def _open(self, target: str) -> None:
        try:
            descriptor = _STREAMS.get(target) or os.open(target, _FLAGS, 0o644)
        except OSError as error:
            self._send(self._warning(f"cannot open {target}: {error.strerror}; logging here"))
            return
        self._release()
        self._descriptor, self._owned = descriptor, target not in _STREAMS
        if self._owned:
            os.set_blocking(descriptor, True)  # only opening a pipe with no reader must not wait

    def _release(self) -> None:
        if self._owned:
            with suppress(OSError):  # NFS reports a full disk here
                os.close(self._descriptor)

    def _send(self, line: str) -> bool:
        data = b"\n" * self._mid_line + line.encode(errors="backslashreplace")
        try:
            while data:
                written = os.write(self._descriptor, data)
                self._mid_line = not data[:written].endswith(b"\n")
                data = data[written:]
        except OSError:
            return False
        return True
