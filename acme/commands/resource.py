"""`acme resource`: who holds which queue pairs, completion queues and connections."""

from __future__ import annotations

import argparse
import textwrap

from ibacm.kernel import netlink, nldev
from ibacm.kernel.resources import KINDS, Resource, count_resources, list_resources

from ..terminal import Parser, complain
from . import resource_output
from .resource_filters import Query, UsageError, filter_names, parse_query

_EXAMPLES = """\
examples:
  acme resource                                 the counts for each device
  acme resource show qp link mlx5_0/1 type UD   the datagram QPs of one port
  acme resource show qp lqpn 1-9,20             a value may be a list, with ranges
  acme -jp resource show cm_id pid 30489        one process's connections, as JSON
  acme -dd resource show qp type DRIVER         the driver's own QPs

fields, each of which is a filter:
"""


def _parser() -> argparse.ArgumentParser:
    wrapper = textwrap.TextWrapper(79, subsequent_indent=" " * 9, break_on_hyphens=False)
    fields = (
        wrapper.fill(f"  {name:6} {' '.join(filter_names(kind))}") for name, kind in KINDS.items()
    )
    parser = Parser(
        prog="acme resource",
        usage="%(prog)s [-j] [-p] [-dd] [show] [qp|cq|cm_id] [link DEV[/PORT]] [NAME VALUE]...",
        description="List the RDMA resources in use and their owners, as `rdma resource` does.",
        epilog=_EXAMPLES + "\n".join(fields),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-j", "--json", action="store_true", help="print JSON")
    parser.add_argument("-p", "--pretty", action="store_true", help="indent the JSON")
    parser.add_argument(
        "-d", "--details", action="count", default=0, help="twice: the driver's QPs and attributes"
    )
    return parser


def _devices(kernel: netlink.Requester, query: Query) -> list[nldev.Device]:
    devices = nldev.list_devices(kernel)
    if query.device is None:
        return devices
    for device in devices:
        if device.name == query.device:
            if (query.port or 0) > device.ports:
                raise UsageError(f"{device.name} has no port {query.port}; it has {device.ports}")
            return [device]
    names = ", ".join(device.name for device in devices) or "none"
    kinds = "" if query.kind else f"; kinds: {', '.join(KINDS)}"
    raise UsageError(f"no RDMA device is named '{query.device}'; devices: {names}{kinds}")


def _read(kernel: netlink.Requester, query: Query, details: bool) -> list[Resource]:
    found = []
    for device in _devices(kernel, query):
        try:
            if query.kind is None:
                found.append(count_resources(kernel, device, details))
            else:
                found += list_resources(kernel, query.kind, device, details)
        except OSError:
            # One that has gone meanwhile holds nothing.
            if any(each.index == device.index for each in nldev.list_devices(kernel)):
                raise
    return [resource for resource in found if query.keeps(resource)]


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if options.words == ["help"]:
        parser.print_help()
        return 0
    try:
        query = parse_query(options.words)
        with nldev.connect() as kernel:
            resources = _read(kernel, query, options.details > 1)
    except (UsageError, nldev.NldevError) as error:
        complain(error)
        return 1
    if options.json:
        print(resource_output.document(resources, options.pretty))
    else:
        for resource in resources:
            print(resource_output.line(resource, query.kind))
    return 0
