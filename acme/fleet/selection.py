"""The -S of `acme status` and `acme doctor`, which may name one daemon or a fleet."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
from collections.abc import Callable

from ibacm.admin.protocol import SIMULATED_NETWORK
from libacm.services import parse_service

from .. import subcommands
from ..control import LOCAL_HOSTS
from ..hosts.destinations import read_node_sets


def is_simulated(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.IPv4Address(parse_service(host).address) in SIMULATED_NETWORK
    return False


def is_fleet(service: str | None) -> bool:
    """Anything but one daemon with a control socket here: a path, this node or a simulated host."""
    if not service or ("/" in service and not service.startswith("@")):
        return False
    with contextlib.suppress(ValueError):
        return not (is_simulated(service) or parse_service(service).address in LOCAL_HOSTS)
    return True


def run_on_fleet(
    arguments: argparse.Namespace, command: Callable[[list[str], argparse.Namespace], int]
) -> int:
    return subcommands.reporting_failure(
        arguments, lambda: command(read_node_sets([arguments.service], with_ports=True), arguments)
    )
