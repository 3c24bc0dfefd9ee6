"""The log: three levels, a limit on each message's rate, and a writer that nobody waits for."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from datetime import datetime

import attrs

from ibacm.config.lines import Problem
from ibacm.config.options import Options
from libacm.addresses import printable

from .log_writer import LogWriter

NOTICE = 25  # shown at every level, but nothing is wrong

_THRESHOLDS = (NOTICE, logging.INFO, logging.DEBUG)
_MAX_MESSAGE_LENGTH = 2000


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
        self._writer = LogWriter(lambda text: _line(time.time(), logging.WARNING, text))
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
