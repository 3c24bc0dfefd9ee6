"""The words after `acme resource`: what to list, where, and which rows to keep."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from ibacm.kernel.netlink import unsigned
from ibacm.kernel.resources import KINDS, Kind, Resource, SocketAddress, Value

from .resource_output import all_fields, as_json, as_text

_PLACES = ("link", "dev")
_DRIVER_PREFIX = "drv_"
_PORTS_OF = {"src-port": "src-addr", "dst-port": "dst-addr"}
_NUMBER = "0x[0-9a-f]{1,16}|[0-9]{1,20}"
_RANGE = re.compile(f"({_NUMBER})(?:-({_NUMBER}))?")


class UsageError(Exception):
    pass


@attrs.frozen
class Filter:
    """Keeps a row whose field is one of the words, or a number in one of the ranges."""

    name: str
    words: frozenset[str]
    ranges: tuple[range, ...]

    def keeps(self, resource: Resource) -> bool:
        value = all_fields(resource).get(_PORTS_OF.get(self.name, self.name))
        if value is None:
            return False
        if self.name in _PORTS_OF and isinstance(value, SocketAddress):
            value = value.port
        plain = as_json(value)
        if isinstance(plain, int) and any(plain in numbers for numbers in self.ranges):
            return True
        return not self.words.isdisjoint(spelling.lower() for spelling in _spellings(value))


@attrs.frozen
class Query:
    """With no `kind`, the counts. `port` 0 stands for the resources that have none yet."""

    kind: Kind | None = None
    device: str | None = None
    port: int | None = None
    filters: tuple[Filter, ...] = ()

    def keeps(self, resource: Resource) -> bool:
        has_port = self.kind is not None and self.kind.has_port
        if has_port and self.port not in (None, resource.port or 0):
            return False
        return all(each.keeps(resource) for each in self.filters)


def _spellings(value: Value) -> list[str]:
    host = [value.host] if isinstance(value, SocketAddress) else []
    return [as_text(value), str(as_json(value)), *host]


def filter_names(kind: Kind) -> dict[str, bool]:
    """Each field's name, and whether it is a number."""
    names = {"ifindex": True, "ifname": False, **({"port": True} if kind.has_port else {})}
    names.update((field.name, field.decode is unsigned) for field in kind.fields)
    names.update((port, True) for port, address in _PORTS_OF.items() if address in names)
    return names


def _range(word: str) -> range | None:
    match = _RANGE.fullmatch(word)
    if match is None:
        return None
    first, last = (int(end, 16 if "x" in end else 10) for end in (match[1], match[2] or match[1]))
    return range(first, last + 1) if first <= last else None


def _filter(kind: Kind, name: str, text: str) -> Filter:
    names = filter_names(kind)
    if name not in names and not name.startswith(_DRIVER_PREFIX):
        raise UsageError(f"unknown filter '{name}'; valid ones: {', '.join([*_PLACES, *names])}")
    words = [word for word in text.lower().split(",") if word]
    if not words:
        raise UsageError(f"{name} needs a value")
    ranges = [numbers for numbers in map(_range, words) if numbers is not None]
    if names.get(name) and len(ranges) < len(words):
        raise UsageError(f"{name} takes numbers and rising ranges, such as 1-9,20, not '{text}'")
    return Filter(name, frozenset(words), tuple(ranges))


def _place(text: str) -> tuple[str, int | None]:
    device, _, port = text.partition("/")
    if not re.fullmatch("|-|[1-9][0-9]{0,8}", port):
        raise UsageError(f"a port is a number from 1, or - for none, not '{port}'")
    return device, int(port.replace("-", "0")) if port else None


def parse_query(words: Sequence[str]) -> Query:
    """Raises UsageError."""
    rest = list(words)
    if rest and rest[0] in ("show", "list"):
        del rest[0]
    kind = KINDS[rest.pop(0)] if rest and rest[0] in KINDS else None
    if kind is None and len(rest) == 1 and rest[0] not in _PLACES:
        rest.insert(0, "dev")
    query = Query(kind)
    for name, text in zip(rest[::2], [*rest[1::2], ""]):
        if name in _PLACES:
            if not text or query.device is not None:
                raise UsageError(f"{name} takes one device, such as mlx5_0 or mlx5_0/1")
            device, port = _place(text)
            query = attrs.evolve(query, device=device, port=port)
        elif kind is None:
            raise UsageError(f"'{name}' is no kind; filters follow one of: {', '.join(KINDS)}")
        else:
            query = attrs.evolve(query, filters=(*query.filters, _filter(kind, name, text)))
    return query
