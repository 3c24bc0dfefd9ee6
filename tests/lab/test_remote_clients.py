"""Runs `inside_remote.py` in a network namespace that has addresses other than loopback's."""

import subprocess
import sys
from pathlib import Path

SET_UP = """
ip link set lo up
ip address add 192.0.2.1/32 dev lo
ip address add 2001:db8::1/128 dev lo nodad
exec "$@"
"""


def test_remote_clients():
    pytest = sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("inside_remote.py")
    namespace = "unshare", "--map-root-user", "--net", "sh", "-ec", SET_UP, "sh"
    subprocess.run([*namespace, *pytest], check=True, timeout=240)
