"""The real back end, under real pyverbs and against a real OpenSM."""

import os
import signal
import sys
import threading
from pathlib import Path

from tests.lab_driver import WITHOUT_NET_RAW

OPEN_A_CHANNEL = """
from ibacm.fabric.interface import NotPermitted
from ibacm.fabric.verbs import VerbsFabric
fabric = VerbsFabric()
device = fabric.open(*fabric.devices())
print(device.open_mad_channel(1, 0, 1).qpn)
try:
    device.open_channel(1, 0, 1)
except NotPermitted as error:
    print(error)
"""
SEND_A_BURST = """
import trio
from ibacm.fabric.interface import Target
from ibacm.fabric.verbs import VerbsFabric
fabric = VerbsFabric()
channel = fabric.open(*fabric.devices()).open_channel(1, 0, 1)
async def burst():
    for _ in range(50):
        await channel.send(Target(12, 99), b"burst")
trio.run(burst)
"""


def test_the_contract_and_what_is_particular_to_verbs_and_umad(lab):
    inside = Path(__file__).with_name("inside_fabric.py")
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-W", "error"]
    lab.run("host1", *pytest, inside, timeout=280)


def test_the_contract_without_pyverbs(lab):
    inside = Path(__file__).with_name("inside_umad_fabric.py")
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-W", "error"]
    lab.run("host1", *pytest, inside, timeout=280)


def test_the_trace_has_all_that_was_sent_while_the_switch_lagged(lab):
    switch = int((lab.folder / "pids/fabric").read_text().split()[0])
    resume = threading.Timer(0.2, os.kill, [switch, signal.SIGCONT])
    os.kill(switch, signal.SIGSTOP)
    try:
        lab.run("host1", sys.executable, "-c", SEND_A_BURST)
    finally:
        resume.start()
    assert sum(line.get("payload") == b"burst".hex() for line in lab.trace()) == 50
    resume.join()


def test_without_cap_net_raw_only_umad_opens(lab):
    result = lab.run("host1", *WITHOUT_NET_RAW, sys.executable, "-c", OPEN_A_CHANNEL)
    assert result.stdout == "1\nthe Q_Key 0x80010000 needs CAP_NET_RAW\n"


def test_without_rdma_support_there_are_no_devices(lab):
    program = "from ibacm.fabric.verbs import VerbsFabric; print(VerbsFabric().devices())"
    result = lab.run("host1", "env", "-u", "LD_PRELOAD", sys.executable, "-c", program)
    assert result.stdout == "[]\n"
