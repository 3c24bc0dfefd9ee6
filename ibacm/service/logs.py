"""The log: three levels, a limit on each message's rate, and a thread that writes it."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime

import attrs

from ibacm.config.lines import Problem
from ibacm.config.options import Options
from libacm.addresses import printable

NOTICE = 25  # shown at every level, but nothing is wrong

_THRESHOLDS = (NOTICE, logging.INFO, logging.DEBUG)
_MAX_MESSAGE_LENGTH = 2000

MAX_WAITING_LINES = 10_000

_STREAMS = {"stdout": 1, "stderr": 2}
_CLOSE_SECONDS = 0.25
# Appending is what lets logrotate's copytruncate work without leaving a hole.
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK


@attrs.frozen
class Allowance:
    burst: int
    per_second: float


# Whoever turns debugging on wants to see nearly everything.
ALLOWANCE, DEBUG_ALLOWANCE = Allowance(100, 2), Allowance(5000, 500)


@attrs.define
class _Bucket:
    tokens: float
    filled_at: float
    suppressed: int = 0


class DaemonLog(logging.Handler):
    """Owns `logger`. Each call site has its own allowance, so a flood hides no other message.

    Allowances refill by arithmetic when a message comes, so an idle daemon has no timer.
    """

    def __init__(self, options: Options, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._buckets: dict[tuple[str, int], _Bucket] = {}
        self._writer = _Writer(lambda text: _line(time.time(), logging.WARNING, text))
        self.logger = logging.getLogger("ibacm")
        self.logger.propagate = False
        self.logger.addHandler(self)
        self.configure(options)

    def configure(self, options: Options) -> None:
        """Take `log_level`, and open `log_file` anew."""
        self.logger.setLevel(_THRESHOLDS[options.log_level])
        self._writer.open(options.log_file)

    def report(self, problems: Iterable[Problem]) -> None:
        """Warn of every one: their number is limited already."""
        for problem in problems:
            self._writer.write(_line(time.time(), logging.WARNING, str(problem)))

    def emit(self, record: logging.LogRecord) -> None:
        allowance = DEBUG_ALLOWANCE if record.levelno <= logging.DEBUG else ALLOWANCE
        now = self._clock()
        site = record.pathname, record.lineno
        bucket = self._buckets.setdefault(site, _Bucket(allowance.burst, now))
        earned = (now - bucket.filled_at) * allowance.per_second
        bucket.tokens, bucket.filled_at = min(allowance.burst, bucket.tokens + earned), now
        if bucket.tokens < 1:
            bucket.suppressed += 1
            return
        bucket.tokens -= 1
        self._writer.write(_render(record, bucket.suppressed))
        bucket.suppressed = 0

    def close(self) -> None:
        self.logger.removeHandler(self)
        if suppressed := sum(bucket.suppressed for bucket in self._buckets.values()):
            self._writer.write(_line(time.time(), NOTICE, f"{suppressed} more lines suppressed"))
        self._buckets.clear()
        self._writer.close()
        super().close()


def _render(record: logging.LogRecord, suppressed: int) -> str:
    try:
        message = record.getMessage()[:_MAX_MESSAGE_LENGTH]
    except (TypeError, ValueError):  # a slip in a format must not end the task that logs
        message = f"{record.msg} {record.args!r}"
    if suppressed:
        message += f" ({suppressed} similar lines suppressed)"
    text = _line(record.created, record.levelno, message)
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        text += "".join(f"    {printable(line)}\n" for line in trace.split("\n"))
    return text


def _line(when: float, level: int, message: str) -> str:
    stamp = datetime.fromtimestamp(when).astimezone().isoformat(timespec="milliseconds")
    name = "notice" if level == NOTICE else logging.getLevelName(level).lower()
    return f"{stamp} {name}: {printable(message)}\n"


@attrs.frozen
class _Open:
    target: str


class _Writer:
    """Writes from a thread, so that a full disk or a stuck pipe stops nothing else.

    Lines that cannot be written are counted, and the count is written once that works again.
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
