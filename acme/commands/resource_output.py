"""Resources as text and as JSON, laid out as iproute2's `rdma resource` lays them out."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Iterable

from ibacm.kernel.resources import Hexadecimal, KernelOwner, Kind, Resource, Value
from libacm.addresses import printable

_INDENT = "\n    "
_DRIVER_LINE = 80


def as_text(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, Hexadecimal):
        return hex(value.bits)
    text = printable(os.fsencode(str(value)))
    return f"[{text}]" if isinstance(value, KernelOwner) else text


def as_json(value: Value) -> int | str:
    if isinstance(value, Hexadecimal):
        return value.number
    if isinstance(value, int):
        return value
    return os.fsencode(str(value)).decode("utf-8", "backslashreplace")


def _pair(name: str, value: Value) -> str:
    return f"{as_text(name)} {as_text(value)} "


def _driver_lines(fields: Iterable[tuple[str, Value]]) -> str:
    text, width = _INDENT, 0
    for name, value in fields:
        if width > _DRIVER_LINE:
            text, width = text + _INDENT, 0
        pair = _pair(name, value)
        text += pair
        if not isinstance(value, str):  # iproute2 measures only the numbers
            width += len(pair)
    return text


def line(resource: Resource, kind: Kind | None) -> str:
    """With no kind, the resource is a device's counts."""
    device = as_text(resource.device.name)
    if kind is None:
        text = f"{resource.device.index}: {device}: "
    elif kind.has_port:
        text = f"link {device}/{'-' if resource.port is None else resource.port} "
    else:
        text = f"dev {device} "
    text += "".join(_pair(*field) for field in resource.fields.items())
    return text if resource.driver_fields is None else text + _driver_lines(resource.driver_fields)


def all_fields(resource: Resource) -> dict[str, Value]:
    fields: dict[str, Value] = {"ifindex": resource.device.index, "ifname": resource.device.name}
    if resource.port is not None:
        fields["port"] = resource.port
    return {**fields, **resource.fields, **dict(resource.driver_fields or ())}


def document(resources: Iterable[Resource], pretty: bool) -> str:
    objects = [
        {as_json(name): as_json(value) for name, value in all_fields(resource).items()}
        for resource in resources
    ]
    if not pretty:
        return json.dumps(objects, separators=(",", ":"))
    blocks = (textwrap.indent(json.dumps(each, indent=4), "    ").lstrip() for each in objects)
    return f"[ {','.join(blocks)} ]" if objects else "[ ]"
