"""Colour, tables and progress bars, which appear only on a terminal."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NoReturn, TextIO

Style = Literal["bold", "dim", "red", "green", "yellow"]

_CODES: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33}
_ESCAPE = re.compile(r"\x1b\[[0-9]+m")
_NUMBER = re.compile(r"-|[0-9][0-9.,]*%?")


def is_terminal(stream: TextIO) -> bool:
    """Whether `stream` is a terminal that can move its cursor."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, style: Style, stream: TextIO | None = None) -> str:
    """`text` in colour, if `stream` (standard output) is a terminal and NO_COLOR is not set."""
    if not is_terminal(stream or sys.stdout) or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


class Columns:
    """Aligned columns, numbers to the right. Cells may be painted, and must be printable.

    Measure every row before formatting any. The rows themselves are not kept.
    """

    def __init__(self, header: Sequence[str]) -> None:
        self.header = [paint(title, "bold") for title in header]
        self._widths = [len(title) for title in header]
        self._numeric = set(range(len(header)))

    def measure(self, row: Sequence[str]) -> None:
        cells = _visible(row)
        self._widths = list(map(max, self._widths, map(len, cells)))
        self._numeric = {at for at in self._numeric if _NUMBER.fullmatch(cells[at] or "-")}

    def format(self, row: Sequence[str]) -> str:
        paddings = [" " * (width - len(cell)) for width, cell in zip(self._widths, _visible(row))]
        cells = [
            padding + cell if at in self._numeric else cell + padding
            for at, (cell, padding) in enumerate(zip(row, paddings))
        ]
        return "  ".join(cells).rstrip()


def _visible(row: Sequence[str]) -> Sequence[str]:
    return [_ESCAPE.sub("", cell) for cell in row] if "\x1b" in "".join(row) else row


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    columns, lines = Columns(header), [[*map(str, row)] for row in rows]
    for line in lines:
        columns.measure(line)
    return "\n".join(map(columns.format, [columns.header, *lines]))


@contextlib.contextmanager
def progress(total: int, label: str) -> Iterator[Callable[[], object]]:
    """Give a function to call after each item. The bar is on standard error, and is wiped."""
    if total < 2 or not is_terminal(sys.stderr):
        yield lambda: None
        return
    from tqdm import tqdm

    # miniters=1: lookups range from microseconds to seconds, which defeats tqdm's own estimate.
    # A short bar is drawn at every step, or it would lag while one silent host is awaited.
    pause = 0 if total <= 1000 else 0.1
    # A serial console reports a size of 0, at which tqdm would draw nothing.
    columns = 0
    with contextlib.suppress(OSError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    with tqdm(
        total=total,
        desc=label,
        unit="",
        leave=False,
        miniters=1,
        mininterval=pause,
        ncols=(columns or 80) - 1,
        nrows=24,
    ) as bar:
        yield bar.update


class Parser(argparse.ArgumentParser):
    """Escapes control characters in its errors, which quote the command line."""

    def error(self, message: str) -> NoReturn:
        from libacm.addresses import printable

        super().error(printable(message))


def complain(message: object) -> None:
    """Print one line on standard error, with control characters escaped."""
    from libacm.addresses import printable

    print(f"acme: {printable(str(message))}", file=sys.stderr)


def print_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=2))
