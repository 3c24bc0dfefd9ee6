"""The kinds of value that the files hold. Each parser raises ValueError for a bad word."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from libacm.addresses import ADDRESS_SIZE, Address

from .lines import before_comment, quoted

_C_INT_MAX = 2**31 - 1


@attrs.frozen
class Kind:
    """How an option's value is read and written, and what to tell who got it wrong."""

    valid: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str


def whole_number(word: str, least: int, most: int = _C_INT_MAX) -> int:
    # int() alone would also take 1_000 and the digits of every script.
    if not re.fullmatch(r"[+-]?[0-9]{1,20}", word) or not least <= int(word) <= most:
        raise ValueError(word)
    return int(word)


def number(valid: str, least: int, most: int = _C_INT_MAX) -> Kind:
    return Kind(valid, lambda word: whole_number(before_comment(word), least, most))


def one_of(values: Mapping[str, object], aliases: Mapping[str, object] | None = None) -> Kind:
    """`aliases` are accepted, but not advertised."""
    accepted = {**values, **(aliases or {})}

    def parse(word: str) -> object:
        try:
            return accepted[before_comment(word).lower()]
        except KeyError:
            raise ValueError(word) from None

    return Kind(", ".join(values), parse)


def choice(*words: str, **aliases: str) -> Kind:
    return one_of({word: word for word in words}, aliases)


def _yes_or_no(word: str) -> bool:
    word = before_comment(word).lower()
    if word in ("yes", "true", "no", "false"):
        return word in ("yes", "true")
    if re.fullmatch("0x[0-9a-f]+", word):
        return int(word, 16) != 0
    return whole_number(word, -_C_INT_MAX) != 0


def _path(word: str) -> str:
    if not word or "\0" in word:
        raise ValueError(word)
    return word


def _log_target(word: str) -> str:
    return word.lower() if word.lower() in ("stdout", "stderr") else _path(word)


def _or_auto(kind: Kind) -> Kind:
    """`auto` is None."""
    return Kind(
        f"auto, or {kind.valid}",
        lambda word: None if before_comment(word).lower() == "auto" else kind.parse(word),
        lambda value: "auto" if value is None else kind.show(value),
    )


def _listener(word: str) -> tuple[str, int] | None:
    word = before_comment(word)
    if word.lower() in ("off", "no", "none"):
        return None
    match = re.fullmatch(r"(?:\[([\w:.%-]+)\]|([\w.-]*)):(\d+)", word, re.ASCII)
    if not match:
        raise ValueError(word)
    return match[1] or match[2] or "0.0.0.0", whole_number(match[3], 1, 65535)


def _show_listener(listener: tuple[str, int] | None) -> str:
    if listener is None:
        return "off"
    host, port = listener
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


YES_OR_NO = Kind("yes, no, true, false or a number", _yes_or_no, lambda on: "yes" if on else "no")
PATH = Kind("a path", _path)
LOG_TARGET = Kind("a path, stdout or stderr", _log_target)
LEVEL = Kind("0, 1 or 2", lambda word: min(2, whole_number(before_comment(word), 0)))
MINUTES = number("a whole number of minutes, or -1 for never", -1)
DEPTH = number("a whole number from 1", 1)
DEPTH_OR_AUTO = _or_auto(DEPTH)
SECONDS_OR_AUTO = _or_auto(number("a whole number of seconds", 0))
LISTENER = Kind("HOST:PORT, [IPV6]:PORT or off", _listener, _show_listener)


def name_or_ip(word: str) -> Address:
    """The first column of the address and hosts files. The error says what is wrong."""
    if not word.isprintable():
        raise ValueError(f"the name {quoted(word)} has characters that are not printable UTF-8")
    try:
        address = Address.of(word)
    except ValueError:
        raise ValueError(f"the name {quoted(word)} is longer than {ADDRESS_SIZE} bytes") from None
    if not address.is_ip and re.fullmatch(r"\d+(\.\d+){3}(/\d+)?|[\da-fA-F:]*::.*", word):
        raise ValueError(f"{quoted(word)} is not a valid IP address")
    return address
