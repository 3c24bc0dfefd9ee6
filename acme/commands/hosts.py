"""`acme hosts`: a hosts file from the SA's node descriptions.

A description is whatever that node's root wrote. So only a plain host name is taken from it, and
whatever is doubtful is reported and left out.
"""

from __future__ import annotations

import argparse
import collections
import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ibacm.admin.protocol import Command
from ibacm.admin.schema import Adapter, to_json
from libacm.addresses import printable

from .. import subcommands
from ..control import Control, Failure, NoControlSocket, NotOurs, NotRunning, TooOld, read_reply
from ..hosts.destinations import apply_template, name_template
from ..hosts.hostnames import addresses_of
from ..hosts.nodeset import fold
from ..hosts.operands import guess
from ..sorting import natural_order
from ..terminal import Parser, complain, print_json

# rdma-ndd writes "HOST DEVICE", and NVIDIA's openibd "HOST HCA-1". Vendors' defaults, such as
# "MT4123 ConnectX6 Mellanox Technologies", do not match.
_DESCRIPTION = re.compile(r"([A-Za-z0-9][\w.-]*)(?: +([a-z]+[0-9_]\w*|HCA-[0-9]+))?", re.ASCII)
_NUMERIC = re.compile(r"[0-9.]+")

_HELP = subcommands.described(
    "Print a hosts file for `addr_preload acm_hosts`, from the SA's node descriptions. Adapters"
    " that name no host, and hosts with several ports, are left out and reported. Each node writes"
    " its own description, so read the file before you install it. It needs root, but no daemon.",
    [
        "0  at least one host was printed",
        "1  none was, or the SA could not be asked",
        subcommands.NOT_PERMITTED,
    ],
    [
        "acme hosts --name '{}-ib' > ibacm_hosts.data",
        "acme hosts --adapter mlx5_0    # one rail of multi-rail hosts",
    ],
)


class Skipped(NamedTuple):
    adapter: Adapter
    reason: str


def main(argv: list[str]) -> int:
    parser = subcommands.add_options(Parser("acme hosts", **_HELP))
    parser.add_argument(
        "--name",
        metavar="TEMPLATE",
        type=name_template,
        help="also print the IP address of this name, in which {} is the host",
    )
    parser.add_argument(
        "--adapter", metavar="DEVICE[/PORT]", help="take only the ports that are described so"
    )
    return subcommands.run(subcommands.parse(parser, argv), _print_hosts)


def read_adapters(control: Control) -> list[Adapter]:
    """Through the daemon, or directly if this node has none that can ask. Raises `Failure`."""
    try:
        return read_reply(list[Adapter], control.ask(Command.ADAPTERS).get("adapters"))
    except (NotRunning, NotOurs, NoControlSocket, TooOld):
        if control.service:
            raise
    import trio

    from ibacm.admin.adapters import fetch_adapters
    from ibacm.fabric.interface import FabricError
    from ibacm.fabric.verbs import UmadFabric
    from ibacm.sa.tables import TableError

    try:
        return trio.run(fetch_adapters, UmadFabric())
    except (FabricError, TableError) as error:
        raise Failure(f"cannot list the adapters: {error}") from None


def host_of(description: str) -> str | None:
    """The host that a node description names, if it names one."""
    match = _DESCRIPTION.fullmatch(description.strip())
    if not match or _NUMERIC.fullmatch(match[1]) or guess(match[1]).format != "n":
        return None
    return None if match[1].lower().partition(".")[0] == "localhost" else match[1]


def choose_ports(
    adapters: Iterable[Adapter], wanted: str | None
) -> tuple[dict[str, Adapter], list[Skipped]]:
    """Each host's one port, in the order of the names, and the ports that are left out."""
    by_host = collections.defaultdict(list)
    skipped = []
    for adapter in sorted(adapters, key=lambda each: natural_order(each.description.encode())):
        if host := host_of(adapter.description):
            by_host[host.lower()].append(adapter)  # the daemon ignores case too
        else:
            skipped.append(Skipped(adapter, "its description names no host"))
    chosen = {}
    for host, ports in by_host.items():
        matching = [each for each in ports if not wanted or wanted in _spellings(each)]
        if len(matching) == 1:
            chosen[host] = matching[0]
        elif not matching:
            skipped += [Skipped(each, f"{host} has no active {wanted}") for each in ports]
        else:
            reason = f"{host} has {len(matching)} ports"
            if len({_spellings(each)[1] for each in matching}) > 1:
                reason += "; choose one with --adapter"
            skipped += [Skipped(each, reason) for each in matching]
    return chosen, skipped


def _spellings(adapter: Adapter) -> tuple[str, str]:
    """What `--adapter` may call this port."""
    device = "".join(adapter.description.split()[1:])
    return device, f"{device}/{adapter.port}"


def _ip_addresses(names: Mapping[str, str], timeout: float) -> dict[str, str]:
    """By host. A loopback address, or one that several hosts share, belongs to no one port."""
    known = addresses_of(names.values(), timeout)
    found = {host: known[name] for host, name in names.items() if name in known}
    owners = collections.Counter(found.values())
    return {
        host: ip
        for host, ip in found.items()
        if owners[ip] == 1 and "%" not in ip and not ipaddress.ip_address(ip).is_loopback
    }


def _print_hosts(control: Control, arguments: argparse.Namespace) -> int:
    hosts, skipped = choose_ports(read_adapters(control), arguments.adapter)
    names = {host: apply_template(arguments.name, host) for host in hosts if arguments.name}
    ips = _ip_addresses(names, control.timeout)
    unresolved = [name for host, name in names.items() if host not in ips]
    if arguments.json:
        print_json(
            {
                "ok": bool(hosts),
                "hosts": [
                    {"name": host, "ip": ips.get(host), **to_json(adapter)}
                    for host, adapter in hosts.items()
                ],
                "skipped": [{**to_json(adapter), "reason": reason} for adapter, reason in skipped],
                "unresolved": unresolved,
            }
        )
        return 0 if hosts else 1
    for host, adapter in hosts.items():
        for address in filter(None, [host, ips.get(host)]):
            print(address, printable(adapter.gid))
    for adapter, reason in skipped:
        where = f"LID {adapter.lid}, port {adapter.port}"
        complain(f'left out {adapter.gid} ({where}, "{adapter.description}"): {reason}')
    if unresolved:
        complain(f"no IP address of its own for {fold(unresolved)}")
    return 0 if hosts else 1
