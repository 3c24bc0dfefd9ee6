"""Like nldev.py, for a device with a QP and attributes of its driver's own."""

import subprocess

from tests.guest.probes import netlink as nl
from tests.guest.probes.nldev import dumps

subprocess.run(["modprobe", "dummy_ib", "driver_details=1"], check=True)
states, _ = dumps()
nl.print_capture(dumps=[state for state in states if "resource" in state["command"]])
