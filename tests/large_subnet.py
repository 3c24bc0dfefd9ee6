"""Preload files for a made-up subnet, far larger than the lab's, around one of its hosts."""

import functools
import ipaddress

from libacm import Gid
from tests.lab_driver import gid_of, lid_of

NETWORK = ipaddress.ip_network("198.18.0.0/15")  # set aside for benchmarks by RFC 2544
_FIRST_LID = 1000  # past the lab's own
_FIRST_GUID = 0x0002_C903_00A0_0000


def name(number):
    return f"node{number:05}"


def ip(number):
    return str(NETWORK[number + 1])


def lid(number):
    return _FIRST_LID + number


def gid(number):
    return Gid((0xFE80 << 112 | _FIRST_GUID + number).to_bytes(16, "big"))


def passive_lid(number):
    """Of a port that the lab's OpenSM really manages, counted from 0."""
    return 1001 + number


def passive_gid(number):
    return Gid((0xFE80 << 112 | 0x0200_0001_0000_0101 + (number << 8)).to_bytes(16, "big"))


def files_in(options):
    return [line.split(None, 1)[1] for line in options.splitlines() if "_data_file " in line]


def route_options(lab, host, count, all_blocks=False):
    file = lab.path(host, f"etc/routes-{count}-{all_blocks}.data")
    return write_routes(file, gid_of(host), lid_of(host), count, all_blocks)


def write_routes(file, own_gid, own_lid, count, all_blocks=False):
    """Write a route file of `count` other ports, with our own block last. Returns its options.

    Audits are off, since the SA does not know these ports and would deny their routes.
    The others' blocks are only headers unless `all_blocks`: 48,000 of them would be 58 GB.
    """
    if not file.exists():
        ports = [(_FIRST_GUID + number, lid(number)) for number in range(count)]
        own = int.from_bytes(Gid(own_gid).packed[8:], "big"), own_lid
        rows = "".join(f"0x{each:04X} : 0  : 4   : 3   \n" for _, each in [own, *ports])
        with file.open("w") as routes:
            for port in *ports, own:
                routes.write('Channel Adapter {:#018x}, base LID {}, "n", port 1\n'.format(*port))
                routes.write("# LID  : SL : MTU : RATE\n")
                routes.write(f"{rows}\n" if all_blocks or port is own else "\n")
    return f"route_preload opensm_full_v1\nroute_data_file {file}\nroute_audit 0\n"


def hosts_options(lab, host, gids):
    """Write a hosts file from a dictionary of names or IP addresses."""
    file = lab.path(host, f"etc/hosts-{hash(tuple(gids.items())):x}.data")
    file.write_text("".join(f"{address} {port}\n" for address, port in gids.items()))
    return f"addr_preload acm_hosts\naddr_data_file {file}\n"


@functools.cache
def preload_options(lab, host, count, forms=(name,)):
    """Both files, so that `count` destinations are cached by LID, by GID and in these forms."""
    gids = {form(number): gid(number) for number in range(count) for form in forms}
    return route_options(lab, host, count) + hosts_options(lab, host, gids)
