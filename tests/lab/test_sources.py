"""The source of a request by IP address is the one that a socket would get, from a real kernel."""

import ipaddress
import logging
import socket
import subprocess
import sys
from pathlib import Path
from random import Random

import trio

from ibacm.kernel import sources
from ibacm.kernel.host import open_linux_host
from libacm.addresses import Address

NETWORK = """
    ip link set lo up
    for n in 0 1 2; do
        ip link add rail$n up type veth peer name far$n
        ip link set far$n up
        ip address add 10.$n.0.1/16 dev rail$n
    done
    ip address add 2001:db8::1/64 dev rail0 nodad
    ip route add 10.0.5.0/24 dev rail1 src 10.1.0.1
    ip route add prohibit 10.0.6.0/25
    ip route add local 10.0.7.0/24 dev lo
    ip route add 10.0.0.0/16 dev rail2 src 10.2.0.1 table 7
    ip rule add to 10.0.8.77/26 table 7
    ip route add 10.3.0.0/16 nexthop via 10.1.0.2 nexthop via 10.2.0.2
"""
CHANGE = "ip route add 10.0.1.128/25 dev rail2 src 10.2.0.1"
IPS = [str(ip) for ip in ipaddress.ip_network("10.0.0.0/20")][1:]
IPS += ["10.1.0.9", "10.2.0.1", "192.0.2.9", "2001:db8::9", "2001:db9::9", "fe80::9"]
MULTIPATH = [f"10.3.0.{number}" for number in range(1, 200)]


def source_of_a_socket(ip):
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        return "None" if sock.connect_ex((ip, 9)) else sock.getsockname()[0]


async def compare():
    questions, ask = [], sources.Sources._ask
    sources.Sources._ask = lambda self, ip: questions.append(ip) or ask(self, ip)
    async with open_linux_host(logging.getLogger()) as host:
        for script in NETWORK, CHANGE:
            subprocess.run(["sh", "-ec", script], check=True)
            while host.take_network_change():
                pass
            questions.clear()
            for ip in Random(0).sample(IPS, len(IPS)):
                assert str(host.source_for(Address.of(ip))) == source_of_a_socket(ip), ip
            assert len(questions) < len(IPS) / 5
            found = {str(host.source_for(Address.of(ip))) for ip in MULTIPATH}
            assert found == {"10.1.0.1", "10.2.0.1"}


def test_the_source_is_a_sockets_though_the_kernel_is_seldom_asked():
    command = "unshare", "--net", sys.executable, "-m", "tests.lab.test_sources"
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)


if __name__ == "__main__":
    trio.run(compare)
