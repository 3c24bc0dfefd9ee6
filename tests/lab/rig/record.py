"""Record what the C ibacm and ib_acme do: captures.json and ib_acme-output.txt in fixtures/."""

import json
import os
import re
import shlex
import socket
import struct
import subprocess
import time
from contextlib import contextmanager
from ipaddress import ip_address

from tests.lab_driver import PROJECT, Lab
from tests.waiting import wait_for

FIXTURES = PROJECT / "fixtures"
LAB_OPTIONS = "--hosts", "4", "--partition", "0x8002=host1,host2"
DAEMONS = "host1", "host2", "host3"  # host4 has a port, but no daemon
PACKAGES = "ibacm", "librdmacm1", "opensm", "ibsim-utils"
BASE_OPTIONS = "timeout 300\nretries 1\n"

RESOLVE, PERF_QUERY, EP_QUERY = 1, 2, 3
NAME, IPV4, IPV6, PATH = 1, 2, 3, 0x10
SOURCE_FLAG, DEST_FLAG, NODELAY, QUERY_SA = 1, 2, 1 << 30, 1 << 31
TID = bytes(range(1, 9))
GID1, GID2, UNKNOWN_GID = "fe80::200:0:0:101", "fe80::200:0:0:201", "fe80::dead"

ABOUT = [
    "Exchanges with the C ibacm on a little-endian machine, made by ./record. All bytes are hex.",
    "Within a scenario they happened in this order, so caches and counters carry over.",
    "messages: the client socket of host1. A response of null means that the daemon hung up.",
    "fabric: the datagrams and events seen meanwhile; 'to' lists the ports a datagram reached.",
    "The upper half of an SA transaction ID is set by the MAD layer, not by ibacm.",
]


def message(*entries, opcode=RESOLVE, version=1, data=(0, 0, 0), length=None):
    body = b"".join(entries)
    order = "=" if opcode == RESOLVE else ">"  # only this opcode has its length in host order
    header = struct.pack(f"{order}6BH8s", version, opcode, 0, *data, length or 16 + len(body), TID)
    return header + body


def entry(flags, kind, data):
    return struct.pack("=IH2x64s", flags, kind, data)


def address(flags, text):
    try:
        ip = ip_address(text)
    except ValueError:
        return entry(flags, NAME, text.encode())
    return entry(flags, IPV4 if ip.version == 4 else IPV6, ip.packed)


def src(text):
    return address(SOURCE_FLAG, text)


def dst(text, flags=0):
    return address(DEST_FLAG | flags, text)


def path(flags=0, dgid="::", sgid="::", dlid=0, slid=0, pkey=0):
    gids = ip_address(dgid).packed, ip_address(sgid).packed
    return entry(flags, PATH, struct.pack(">8x16s16sHH5xBH", *gids, dlid, slid, 0x81, pkey))


REQUESTS = {
    "perf query, fresh daemon": message(opcode=PERF_QUERY),
    "resolve by name": message(src("host1"), dst("host2")),
    "resolve by name, cached": message(src("host1"), dst("host2")),
    "resolve by name, other case": message(src("HOST1"), dst("HOST2")),
    "resolve by name, destination first": message(dst("host3"), src("host1")),
    "resolve own name": message(src("host1"), dst("host1")),
    "resolve by name in second partition": message(src("host1-blue"), dst("host2-blue")),
    "resolve by IPv4": message(src("192.0.2.1"), dst("192.0.2.2")),
    "resolve by IPv4, daemon picks source": message(dst("192.0.2.3")),
    "resolve by IPv6": message(src("2001:db8::1"), dst("2001:db8::2")),
    "resolve by IPv6, daemon picks source": message(dst("2001:db8::3")),
    "resolve IPv4 from a name": message(src("host1"), dst("192.0.2.2")),
    "resolve by LID, no pkey": message(path(dlid=12)),
    "resolve by LID, default pkey": message(path(dlid=12, slid=11, pkey=0xFFFF)),
    "resolve by GID, no pkey": message(path(dgid=GID2)),
    "resolve by GID, default pkey": message(path(dgid=GID2, sgid=GID1, pkey=0xFFFF)),
    "resolve by LID, no pkey, peer only in default partition": message(path(dlid=13)),
    "no delay, not cached": message(path(NODELAY, dlid=14, pkey=0xFFFF)),
    "no delay, cached by the previous request": message(path(NODELAY, dlid=14, pkey=0xFFFF)),
    "SA query by LID": message(path(QUERY_SA, dlid=12, slid=11)),
    "SA query by GID": message(path(QUERY_SA, dgid=GID2, sgid=GID1, pkey=0xFFFF)),
    "error: SA query for unknown LID": message(path(QUERY_SA, dlid=99, slid=11)),
    "error: SA query from foreign LID": message(path(QUERY_SA, dlid=12, slid=13)),
    "error: SA query with two entries": message(path(QUERY_SA, dlid=12), path(dlid=12)),
    "error: unknown name": message(src("host1"), dst("nobody")),
    "error: name in another partition": message(src("host1"), dst("host2-blue")),
    "error: unknown source": message(src("nobody"), dst("host2")),
    "error: name without source": message(dst("host2")),
    "error: no IP route to destination": message(dst("198.51.100.1")),
    "error: no destination": message(src("host1")),
    "error: two sources": message(src("host1"), src("host1"), dst("host2")),
    "error: two destinations": message(src("host1"), dst("host2"), dst("host3")),
    "error: bad source type": message(entry(SOURCE_FLAG, 9, b"x"), dst("host2")),
    "error: bad destination type": message(src("host1"), entry(DEST_FLAG, 9, b"x")),
    "error: unknown LID": message(path(dlid=99, pkey=0xFFFF)),
    "error: unknown GID": message(path(dgid=UNKNOWN_GID, pkey=0xFFFF)),
    "error: unknown pkey": message(path(dlid=12, pkey=0x8009)),
    "error: path without destination": message(path(slid=11)),
    "error: unknown version": message(src("host1"), dst("host2"), version=2),
    "error: unknown opcode": message(opcode=9),
    "error: length longer than message": message(src("host1"), length=160),
    "error: two requests in one write": message(src("host1"), dst("host2")) * 2,
    "perf query, total": message(opcode=PERF_QUERY),
    "perf query, endpoint 1": message(opcode=PERF_QUERY, data=(0, 1, 0)),
    "perf query, endpoint 2": message(opcode=PERF_QUERY, data=(0, 2, 0)),
    "perf query, by name": message(src("host1"), opcode=PERF_QUERY),
    "perf query, by IPv4": message(src("192.0.2.1"), opcode=PERF_QUERY),
    "error: perf query, unknown name": message(src("nobody"), opcode=PERF_QUERY),
    "endpoint query, 1 on any port": message(opcode=EP_QUERY, data=(1, 0, 0)),
    "endpoint query, 2 on port 1": message(opcode=EP_QUERY, data=(2, 1, 0)),
    "error: endpoint query, 0": message(opcode=EP_QUERY),
    "error: endpoint query, 3": message(opcode=EP_QUERY, data=(3, 0, 0)),
    "error: endpoint query, 1 on port 2": message(opcode=EP_QUERY, data=(1, 2, 0)),
}

CLIENTS = [
    "getroute -n 192.0.2.2",
    "getroute 192.0.2.2",
    "getroute 192.0.2.3 192.0.2.1",
    "getroute 2001:db8::2",
    "ib_acme -f n -s host1 -d host2 -v",
    "ib_acme -f l -d 12",
    f"ib_acme -f g -d {GID2}",
    "ib_acme -P",
    "ib_acme -f n -s host1 -P s",
    "ib_acme -e 1",
]

ACME_ARGUMENTS = f"""
-f n -s host1 -d host2
-f n -s host1 -d host2 -v
-f n -s host1 -d host2 -V
-f n -s host1 -d host2 -C 3
-f n -s host1 -d host1 -v
-f n -s host1 -d host[2-3]
-f n -s host1-blue -d host2-blue -v
-f i -s 192.0.2.1 -d 192.0.2.2 -v
-f i -d 192.0.2.[2,3]
-f i -d 2001:db8::2
-d host2
-d 12
-f l -d 12 -v
-f l -s 11 -d 12
-f g -d {GID2} -v
-f g -s {GID1} -d {GID2}
-f n -s host1 -d host2 -c
-f n -s host1 -d uncached -c
-f n -s host1 -d nobody
-f n -s host1 -d host[9,2]
-f n -s nobody -d host2
-f n -d host2
-f i -d 198.51.100.1
-f i -d nonsense
-f l -d 13
-f l -d 99
-f g -d {UNKNOWN_GID}
-f g -d nonsense
-P
-P row
-P col
-P all
-P 1
-P 2
-P s -f n -s host1
-P s -s 192.0.2.1
-P s -f n -s nobody
-e
-e 1
-e 2
-e 3
-S /run/ibacm.sock -P
-S /run/missing.sock -P
-S 127.0.0.1 -P
-A -O -D /run/generated -V
""".strip().splitlines()


def start_daemons(lab, options="", extra_groups=0):
    for host in DAEMONS:
        blue = f"{host}-blue ibsim0 1 8002\n" if host != "host3" else ""
        groups = (2 if blue else 1) * (1 + extra_groups)
        lab.start_c(host, BASE_OPTIONS + options, blue, groups)


def configuration(lab):
    return {
        host: {
            name: lab.path(host, f"etc/{name}").read_text()
            for name in ("ibacm_opts.cfg", "ibacm_addr.cfg")
        }
        for host in DAEMONS
    }


class Scenario:
    def __init__(self, lab):
        self.lab = lab
        self.exchanges = []

    @contextmanager
    def step(self, name):
        seen, record = len(self.lab.trace()), {"name": name}
        yield record
        time.sleep(0.1)  # for the packets that follow a response
        record["fabric"] = self.lab.trace()[seen:]
        for line in record["fabric"]:
            del line["time"]
        self.exchanges.append(record)

    def send(self, name, request=None):
        request = request or REQUESTS[name]
        with self.step(name) as record, socket.socket(socket.AF_UNIX) as client:
            client.settimeout(30)
            client.connect(str(self.lab.path("host1", "run/ibacm.sock")))
            started = time.monotonic()
            client.sendall(request)
            response = client.recv(1 << 16)
            record["seconds"] = round(time.monotonic() - started, 1)
            record["messages"] = [{"request": request.hex(), "response": response.hex() or None}]

    def observe(self, command):
        """Run a real client and take its messages from strace."""
        log = self.lab.folder / "strace"
        strace = ["strace", "-xx", "-s", "4096", "-e", "sendto,recvfrom", "-o", log]
        with self.step(command) as record:
            self.lab.run("host1", *strace, *command.split(), check=False)
            record["messages"] = messages = []
            calls = re.findall(r'^(\w+)\(\d+, "(.*)", \d+, 0, NULL, \w+\)', log.read_text(), re.M)
            for call, data in calls:
                if call == "sendto":
                    messages.append({"request": data.replace("\\x", ""), "response": ""})
                else:
                    messages[-1]["response"] += data.replace("\\x", "")


def hand_made_requests(scenario):
    with scenario.step("start: multicast joins"):
        start_daemons(scenario.lab)
    for name in REQUESTS:
        scenario.send(name)


def real_clients(scenario):
    start_daemons(scenario.lab)
    for command in CLIENTS:
        scenario.observe(command)


def routes_without_the_sa(scenario):
    with scenario.step("start: multicast joins"):
        start_daemons(scenario.lab, "route_prot acm\nmin_mtu 1024\n", extra_groups=1)
    for name in "resolve by name", "resolve by LID, default pkey", "perf query, total":
        scenario.send(name)


def subnet_manager_restart(scenario):
    lab = scenario.lab
    start_daemons(lab)
    scenario.send("resolve by name")
    lab("sm", "stop")
    scenario.send("no SM: resolve by name, cached", REQUESTS["resolve by name"])
    scenario.send("no SM: resolve by IPv4", REQUESTS["resolve by IPv4"])
    scenario.send("no SM: resolve by LID", REQUESTS["resolve by LID, default pkey"])
    scenario.send("no SM: SA query", REQUESTS["SA query by LID"])
    with scenario.step("SM returns: joins are repeated"):
        lab("sm", "start")
        wait_for(lambda: lab.joins("host1") == lab.joins("host2") == 4)
    scenario.send("resolve by IPv4")


def record_captures(versions):
    scenarios = {}
    for script in hand_made_requests, real_clients, routes_without_the_sa, subnet_manager_restart:
        with Lab(*LAB_OPTIONS) as lab:
            scenario = Scenario(lab)
            script(scenario)
            hosts = lab.status()
            config = configuration(lab)
        scenarios[script.__name__] = {"config": config, "exchanges": scenario.exchanges}
    captures = {
        "about": ABOUT,
        "versions": versions,
        "lab": shlex.join(["lab", "up", *LAB_OPTIONS]),
        "hosts": hosts,
        "scenarios": scenarios,
    }
    (FIXTURES / "captures.json").write_text(json.dumps(captures, indent=1) + "\n")


def record_acme(versions):
    lines = [
        f"# ib_acme {versions['ibacm']} on host1, made by ./record. The subnet and configuration",
        "# are those of the scenario real_clients in captures.json.",
    ]

    def show(*command):
        result = lab.run("host1", *command, check=False)
        lines.append(f"\n$ {shlex.join(command)}\n{result.stdout}[exit {result.returncode}]")

    with Lab(*LAB_OPTIONS) as lab:
        start_daemons(lab)
        for arguments in ACME_ARGUMENTS:
            show("ib_acme", *arguments.split())
        for name in "ibacm_addr.cfg", "ibacm_opts.cfg":
            show("grep", "^[^#]", f"/run/generated/{name}")
        lines.append("\n# With `server_mode loop`.")
        lab.start_c("host1", BASE_OPTIONS + "server_mode loop\n")
        show("ib_acme", "-P")
        show("ib_acme", "-S", "127.0.0.1", "-P")
        lines.append("\n# With one partition only.")
        lab.start_c("host1", BASE_OPTIONS)
        show("ib_acme", "-f", "l", "-d", "13", "-v")
        lines.append("\n# With the daemon stopped.")
        lab("stop", "host1")
        show("ib_acme", "-f", "n", "-s", "host1", "-d", "host2")
    (FIXTURES / "ib_acme-output.txt").write_text("\n".join(lines) + "\n")


def main():
    os.environ["PATH"] = "/usr/bin:/bin"  # a virtual environment has an ib_acme too: ours
    query = ["dpkg-query", "--show", "--showformat=${Package} ${Version}\n", *PACKAGES]
    versions = dict(map(str.split, subprocess.check_output(query, text=True).splitlines()))
    record_captures(versions)
    record_acme(versions)


if __name__ == "__main__":
    main()
