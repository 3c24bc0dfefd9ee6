"""Reads the lines of any configuration file, in UTF-8, -16 or -32, with any line ending."""

from __future__ import annotations

import io
import json
import os
import re
import stat
from collections.abc import Iterator

import attrs

from libacm.addresses import printable

MAX_LINE_LENGTH = 4096
MAX_FILE_SIZE = 32 << 20
MAX_PROBLEMS = 100

_CHUNK_LENGTH = 1 << 16
_QUOTED_LENGTH = 80
_COMMENT = re.compile(r"(?:^|\s)#")
# Byte-order marks (one for each file that was concatenated), zero-width spaces, DOS's end mark.
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")
_WORD = re.compile(r""""([^"]+)"|'([^']+)'|(\S+)""")


@attrs.frozen
class Problem:
    """Something wrong in a file. Line 0 stands for the whole file."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}: {self.message}")


class ConfigError(Exception):
    """A file cannot be read at all."""

    def __init__(self, file: str, reason: str, *, missing: bool = False) -> None:
        self.problem = Problem(file, 0, f"cannot be read: {reason}")
        self.missing = missing
        super().__init__(str(self.problem))


class Report:
    """Collects one file's problems, and only counts them past `MAX_PROBLEMS`."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._problems: list[Problem] = []
        self._left_out = 0

    def add(self, line: int, message: str) -> None:
        if len(self._problems) < MAX_PROBLEMS:
            self._problems.append(Problem(self.file, line, message))
        else:
            self._left_out += 1

    @property
    def problems(self) -> tuple[Problem, ...]:
        found = sorted(self._problems, key=lambda problem: problem.line)
        if self._left_out:
            found.append(Problem(self.file, 0, f"and {self._left_out} more problems"))
        return tuple(found)


def read_lines(report: Report) -> Iterator[tuple[int, str]]:
    """The number and the content of each line that has any. Raises `ConfigError`."""
    for number, line in numbered_lines(report.file):
        if text := content(line, number, report):
            yield number, text


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """Every line as it is, comments included. Raises `ConfigError`."""
    chunks = read_chunks(path)
    return enumerate((line for chunk in chunks for line in chunk.removesuffix("\n").split("\n")), 1)


def content(line: str, number: int, report: Report) -> str:
    """A line without its comment and its margins; nothing, and a problem, if it is too long."""
    text = _INVISIBLE.sub("", line[: MAX_LINE_LENGTH + 1])
    if comment := _COMMENT.search(text):
        return text[: comment.start()].strip()
    if len(line) > MAX_LINE_LENGTH:
        report.add(number, f"the line is longer than {MAX_LINE_LENGTH} characters; ignored")
        return ""
    return text.strip()


def split_words(text: str) -> list[str]:
    """Split at white space. Quotes keep a word together and are dropped."""
    return ["".join(forms) for forms in _WORD.findall(text)]


def before_comment(word: str) -> str:
    """Drop a comment that touches its value. Not for paths and names, which may hold a `#`."""
    return word.partition("#")[0]


def quoted(text: str) -> str:
    """Show a user's text in a message."""
    ellipsis = "..." if len(text) > _QUOTED_LENGTH else ""
    return f"'{printable(text[:_QUOTED_LENGTH])}{ellipsis}'"


def read_chunks(path: str, max_size: int = MAX_FILE_SIZE) -> Iterator[str]:
    """Runs of whole lines that end in LF, but for a last line without. Raises `ConfigError`.

    Memory is bounded: a line that is too long may be cut, but stays too long.
    """
    try:
        with open(path, "rb", opener=_open_without_waiting) as raw:
            status = os.fstat(raw.fileno())
            if not stat.S_ISREG(status.st_mode):
                max_size = MAX_FILE_SIZE
            too_large = ConfigError(path, f"it is larger than {max_size >> 20} MiB")
            if status.st_size > max_size:
                raise too_large
            encoding = json.detect_encoding(raw.peek(4))
            # Stray bytes in a path must survive, and only UTF-8 can carry them.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            text = io.TextIOWrapper(raw, encoding, errors)
            size = 0
            while chunk := text.read(_CHUNK_LENGTH):
                chunk += (rest := text.readline(MAX_LINE_LENGTH + 1))
                size += len(chunk)
                while rest and not rest.endswith("\n") and size <= max_size:
                    rest = text.readline(_CHUNK_LENGTH)
                    size += len(rest)
                    chunk += "\n" if rest.endswith("\n") else ""
                if size > max_size:
                    raise too_large
                yield chunk
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise ConfigError(path, error.strerror or str(error), missing=missing) from error
    except ValueError as error:  # a NUL in the path
        raise ConfigError(path, str(error)) from error


def _open_without_waiting(path: str, flags: int) -> int:
    """A named pipe that nobody writes to must not hang the daemon."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor
