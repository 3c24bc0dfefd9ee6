"""`acme hosts`: a hosts file from the SA's node descriptions.

Whatever is doubtful is reported and left out.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import ipaddress
from collections.abc import Iterable, Mapping, Sequence

import attrs

from ibacm.admin.protocol import Command
from ibacm.admin.schema import Adapter, to_json
from libacm.addresses import Gid, printable

from .. import subcommands
from ..control import Control, Exit, Failure, NotOurs, NotRunning, TooOld, read_reply
from ..hosts.descriptions import read_description
from ..hosts.destinations import apply_template, name_template
from ..hosts.hostnames import addresses_of
from ..hosts.name_map import read_name_map
from ..hosts.nodeset import fold
from ..hosts.rails import Rail, numbers_of
from ..sorting import natural_order
from ..terminal import Parser, complain, print_json

_HELP = subcommands.described(
    "Print a hosts file for `addr_preload acm_hosts`, from the SA's node descriptions. A host with"
    " several ports gets the daemon's default names: HOST, and HOST-1, HOST-2 and so on. Whatever"
    " is unclear is left out and reported, as is a subnet that does not answer. Each node writes"
    " its own description, so read the file before you install it. It needs root, but no daemon.",
    [
        "0  at least one host was printed",
        "1  none was, or no SA could be asked",
        subcommands.NOT_PERMITTED,
    ],
    [
        "acme hosts --name '{}-ib' > ibacm_hosts.data",
        "acme hosts --adapter mlx5_0    # one rail of multi-rail hosts",
        "acme hosts --node-name-map /etc/infiniband-diags/ib-node-name-map",
    ],
)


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
    parser.add_argument(
        "--node-name-map",
        metavar="FILE",
        help='''replace descriptions, from lines such as 0x0002c90300001234 "node1 mlx5_0"''',
    )
    return subcommands.run(subcommands.parse(parser, argv), _print_hosts)


def read_adapters(control: Control) -> list[Adapter]:
    """Those of the subnets that answer. Raises `Failure`."""
    return _read_subnets(control)[0]


def host_of(description: str) -> str | None:
    """The host that a node description names, if it names one."""
    found = read_description(description)
    return found.host if found else None


def _read_subnets(
    control: Control, *, needs_guids: bool = False
) -> tuple[list[Adapter], list[str]]:
    """The adapters and the problems: through the daemon, or directly if there is none to ask."""
    try:
        reply = control.ask(Command.ADAPTERS)
        adapters = read_reply(list[Adapter], reply.get("adapters", reply.get("some_adapters")))
        if needs_guids and not all(each.node_guid for each in adapters):
            raise TooOld("the daemon is too old for --node-name-map; run `acme restart`")
        return adapters, read_reply(list[str], reply.get("problems", []))
    except (NotRunning, NotOurs, TooOld):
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


def _renamed(adapter: Adapter, names: Mapping[int, str]) -> Adapter:
    """Such maps hold node GUIDs. A port's GUID is taken too, as `ibstat` shows both."""
    port_guid = int.from_bytes(Gid(adapter.gid).packed[8:], "big")
    name = names.get(port_guid) or names.get(int(adapter.node_guid or "0", 16))
    return attrs.evolve(adapter, description=printable(name)) if name else adapter


def _our_numbers(control: Control, hosts: Mapping[str, Sequence[Rail]]) -> dict[str, int]:
    """By label, the N of each name HOST-N that the daemon on this node has."""
    addresses: dict[str, list[str]] = collections.defaultdict(list)
    with contextlib.suppress(Failure):
        for endpoint in control.status().endpoints:
            addresses[endpoint.gid] += [each.lower() for each in endpoint.addresses]
    return {
        rail.label: int(number)
        for host, rails in hosts.items()
        for rail in rails
        for name, _, number in (each.rpartition("-") for each in addresses[rail.adapter.gid])
        if name == host.partition(".")[0] and number.isdecimal()
    }


class _HostsFile:
    """The port for each name, in the order of the hosts, and the ports that are left out."""

    def __init__(self, adapters: Iterable[Adapter]) -> None:
        self.names: dict[str, Adapter] = {}
        self.skipped: list[tuple[Adapter, str]] = []
        self.on_one_port: list[str] = []  # the hosts whose IP address has only one port to be on
        self.hosts: dict[str, list[Rail]] = collections.defaultdict(list)
        for adapter in sorted(adapters, key=lambda each: natural_order(each.description.encode())):
            if found := read_description(adapter.description):
                # The daemon ignores case too.
                self.hosts[found.host.lower()].append(Rail(adapter, found.devices))
            else:
                reason = "its description names no host; name it with --node-name-map"
                self.skipped.append((adapter, reason))

    def add_one_rail(self, wanted: str) -> None:
        for host, rails in self.hosts.items():
            matching = [rail for rail in rails if rail.is_called(wanted)]
            if len(matching) == 1:
                self._add_only_port(host, matching[0])
            elif matching:
                self._skip(matching, _count_ports(host, matching))
            else:
                self._skip(rails, f"{host} has no active {wanted}")

    def add_every_rail(self, our_numbers: Mapping[str, int], *, is_complete: bool) -> None:
        """Unless the list `is_complete`, a host may have more ports, and an earlier one."""
        numbered = {
            host: dict(sorted(zip(numbers_of(rails, our_numbers) or (), rails)))
            for host, rails in self.hosts.items()
        }
        # A daemon never moves the host name to another subnet, such as a storage port's.
        secondary = {
            (rail.label, rail.adapter.listed_by)
            for rails in numbered.values()
            for rail in rails.values()
            if rail.adapter.listed_by != rails[min(rails)].adapter.listed_by
        }
        for host, rails in self.hosts.items():
            if is_complete and all((r.label, r.adapter.listed_by) in secondary for r in rails):
                self._skip(rails[:1], f"the name {host} probably belongs to a port that is down")
                self._add_numbered(host, numbered[host], is_complete=False)
            elif len(rails) == 1 and is_complete:
                self._add_only_port(host, rails[0])
            elif numbered[host]:
                self._add_numbered(host, numbered[host], is_complete)
            elif len(rails) == 1:
                self._skip(rails, f"{host} may have a port on the missing subnet too")
            else:
                self._skip(rails, _count_ports(host, rails, is_numbering=True))

    def _add_only_port(self, host: str, rail: Rail) -> None:
        self.names[host] = rail.adapter
        self.on_one_port.append(host)

    def _add_numbered(self, host: str, rails: Mapping[int, Rail], is_complete: bool) -> None:
        if is_complete or 1 in rails:
            self.names[host] = rails[min(rails)].adapter
        for number, rail in rails.items():
            name = f"{host.partition('.')[0]}-{number}"
            if name in self.hosts or name in self.names:
                self._skip([rail], f"{name} is another host's name too")
            else:
                self.names[name] = rail.adapter

    def _skip(self, rails: Iterable[Rail], reason: str) -> None:
        self.skipped += [(rail.adapter, reason) for rail in rails]


def _count_ports(host: str, rails: Sequence[Rail], *, is_numbering: bool = False) -> str:
    reason = f"{host} has {len(rails)} ports"
    if len({rail.label for rail in rails}) == 1:
        return reason
    if is_numbering:
        reason += ", and only a node like it knows their numbers; run this on one with ibacm, or"
    return f"{reason}{'' if is_numbering else ';'} choose one with --adapter"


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
    try:
        name_map = {} if arguments.node_name_map is None else read_name_map(arguments.node_name_map)
    except ValueError as error:
        raise Failure(error, Exit.USAGE) from None
    adapters, problems = _read_subnets(control, needs_guids=bool(name_map))
    file = _HostsFile(_renamed(each, name_map) for each in adapters)
    if arguments.adapter:
        file.add_one_rail(arguments.adapter)
    else:
        file.add_every_rail(_our_numbers(control, file.hosts), is_complete=not problems)
    wanted = [host for host in file.hosts if host in file.names and arguments.name]
    names = {host: apply_template(arguments.name, host) for host in wanted}
    # Nothing says which of several ports has the address.
    several = [names.pop(host) for host in sorted(names.keys() - file.on_one_port)]
    ips = _ip_addresses(names, control.timeout)
    unresolved = [name for host, name in names.items() if host not in ips]
    if arguments.json:
        print_json(
            {
                "ok": bool(file.names),
                "hosts": [
                    {"name": name, "ip": ips.get(name), **to_json(adapter)}
                    for name, adapter in file.names.items()
                ],
                "skipped": [{**to_json(each), "reason": reason} for each, reason in file.skipped],
                "unresolved": unresolved + several,
                "problems": problems,
            }
        )
        return 0 if file.names else 1
    for name, adapter in file.names.items():
        for address in filter(None, [name, ips.get(name)]):
            print(address, printable(adapter.gid))
    for problem in problems:
        complain(f"a subnet is missing: {problem}")
    for adapter, reason in file.skipped:
        where = f"LID {adapter.lid}, port {adapter.port}"
        complain(f'left out {adapter.gid} ({where}, "{adapter.description}"): {reason}')
    if unresolved:
        complain(f"no IP address of its own for {fold(unresolved)}")
    if several:
        complain(f"left out the IP address of {fold(several)}; name its port with --adapter")
    return 0 if file.names else 1
