"""A daemon takes in the table in a file while a client hits its cache. Prints one line of JSON.

It runs on the simulated subnet, in real time: OpenSM takes many minutes over 48,000 ports.
"""

import gc
import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import trio

from ibacm.daemon import Sockets
from tests.cluster import open_cluster
from tests.load import load_command
from tests.processes import megabytes

_LOAD_SECONDS = 0.25


async def hit(service):
    command = load_command(service, 1, _LOAD_SECONDS, "lid:12")
    return json.loads((await trio.run_process(command, capture_stdout=True)).stdout)


def resident():
    gc.collect()
    return megabytes(os.getpid(), "VmRSS") * 1e6


async def measure(reply, listener):
    service = listener.getsockname()
    async with open_cluster() as cluster:
        cluster.subnet.tap = lambda packet: True
        cluster.subnet.sa.table = lambda port, query: b"".join(
            (reply[:8], query.tid.to_bytes(8, "big"), memoryview(reply)[16:])
        )
        node, _ = cluster.add(), cluster.add()
        await node.start(sockets=Sockets([listener]), announce=False)
        gc.freeze()  # as the real daemon does
        await hit(service)
        before, memory = await hit(service), resident()
        (port,), fetches, reports = node.daemon.resolver.devices.ports, [], []

        async def fetch():
            await trio.sleep(_LOAD_SECONDS / 3)
            fetches.extend(await port.prefetcher.fetch_now())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(fetch)
            while not fetches:
                reports.append(await hit(service))
        return {
            "rows": fetches[0].rows,
            "is_sound": all(each["answered"] and not each["failed"] for each in reports),
            "slowest": max(each["max_us"] for each in reports) / 1e6,
            "slowest_before": before["max_us"] / 1e6,
            "memory": resident() - memory,
        }


def main():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        listener.setblocking(False)
        print(json.dumps(trio.run(measure, Path(sys.argv[1]).read_bytes(), listener)))


if __name__ == "__main__":
    main()
