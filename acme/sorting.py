"""Sorting output for people, in bounded memory."""

from __future__ import annotations

import contextlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from typing import TypeVar

from .control import Failure

T = TypeVar("T")

_DIGITS = re.compile(rb"[0-9]+")


def natural_order(name: bytes) -> bytes:
    """A key that puts node2 before node10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def sort_on_disk(pairs: Iterable[tuple[bytes, T]]) -> Iterator[T]:
    """The values, which must survive JSON, stably sorted by their keys."""
    try:
        # An unnamed database holds a few MB in memory, and the rest in a private temporary file.
        with contextlib.closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE spool (key, value)")
            database.executemany(
                "INSERT INTO spool VALUES (?, ?)",
                ((key, json.dumps(value)) for key, value in pairs),
            )
            # Sorting only the keys writes far less than sorting whole rows.
            database.execute("CREATE INDEX by_key ON spool (key)")
            for (value,) in database.execute("SELECT value FROM spool ORDER BY key, rowid"):
                yield json.loads(value)
    except sqlite3.OperationalError as error:
        raise Failure(f"cannot sort in a temporary file ({error}); set $TMPDIR") from None
