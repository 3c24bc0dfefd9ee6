"""`acme monitor`: a line for each RDMA device event, as iproute2's `rdma monitor` prints it."""

from __future__ import annotations

import argparse
import json

from ibacm.kernel.device_events import device_events
from ibacm.kernel.nldev import Event, EventType, NldevError

from ..terminal import Parser, complain
from .resource_output import as_json, as_text

_EXAMPLES = """\
examples:
  acme monitor
  [REGISTER]       dev 2 mlx5_2
  [NETDEV_ATTACH]  dev 2 mlx5_2 port 1 netdev 7 eth3

  acme monitor -j | jq -r .rdma_dev
"""


def _label(event: Event) -> str:
    try:
        return f"[{EventType(event.type).name}]"
    except ValueError:
        return f"[UNKNOWN {event.type:#04x}]"


def line(event: Event) -> str:
    words = []
    for title, *values in (
        ("dev", event.device_index, event.device_name),
        ("port", event.port),
        ("netdev", event.netdev_index, event.netdev_name),
    ):
        if carried := [as_text(value) for value in values if value is not None]:
            words += [title, *carried]
    return f"{_label(event)}\t{' '.join(words)}"


def json_line(event: Event) -> str:
    fields = {
        "event_type": _label(event),
        "rdma_index": event.device_index,
        "rdma_dev": event.device_name,
        "port": event.port,
        "netdev_idx": event.netdev_index,
        "netdev_name": event.netdev_name,
    }
    carried = {name: as_json(value) for name, value in fields.items() if value is not None}
    return json.dumps(carried, separators=(",", ":"))


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="acme monitor",
        description="Print a line for each RDMA device event, until interrupted.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-j", "--json", action="store_true", help="print a JSON object a line")
    render = json_line if parser.parse_args(argv).json else line
    try:
        for event in device_events(complain):
            print(render(event), flush=True)
    except NldevError as error:
        complain(error)
    return 1
