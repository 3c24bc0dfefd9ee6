"""Installing the packages under systemd, with a client connected.

The fixture `in_the_guest` runs this with a folder of packages and the name of a function. It is a
script because importing pytest in the guest would take longer than most of these steps.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.waiting import wait_for

UNITS = Path("/usr/lib/systemd/system")
# A database of their own, since the emulated machine would take long to read the real one.
DPKG = "dpkg --admindir=/run/dpkg --force-depends"
RPM = "rpm --dbpath=/run/rpm --nodeps --noplugins"
PERF_QUERY = bytes([1, 2, 0, 0, 0, 0, 0, 16]) + bytes(8)


def boot():
    """systemd with no units, in a PID namespace. Returns what runs a command beside it."""
    for folder in UNITS, "/etc/systemd/system", "/var/lib/systemd":
        subprocess.run(["mount", "-t", "tmpfs", "empty", folder], check=True)
    for name in "default", "sysinit", "basic":
        (UNITS / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    Path("/etc/systemd/system/ibacm.service.d").mkdir()
    site = "[Service]\nTimeoutSec=300\nWatchdogSec=300\n"
    site += f"Environment=LD_PRELOAD={sys.argv[1]}/down_port.so\n"
    Path("/etc/systemd/system/ibacm.service.d/site.conf").write_text(site)
    Path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)
    command = "unshare --pid --mount-proc --cgroup --uts --kill-child /lib/systemd/systemd --system"
    environment = {**os.environ, "container": "other", "SYSTEMD_GENERATOR_PATH": "/nonexistent"}
    namespaces = f"/proc/{subprocess.Popen(command.split(), env=environment).pid}/ns"
    wait_for(Path("/run/systemd/private").exists, 120)
    return "nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"


def shell(script):
    began = time.monotonic()
    command = [*ENTER, "sh", "-ec", f"cd '{sys.argv[1]}'; {script}"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"$ {script}  # {time.monotonic() - began:.0f} s\n{result.stdout[-600:]}", flush=True)
    assert result.returncode == 0, Path("/var/log/ibacm.log").read_text()[-1500:]
    return result.stdout


class Job:
    """Like librdmacm, it connects once."""

    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(120)
        self.socket.connect("/run/ibacm.sock")
        assert self.is_served()

    def is_served(self):
        self.socket.sendall(PERF_QUERY)
        return self.socket.recv(4096)[:3] == bytes([1, 0x82, 0])


def c_daemon_serves():
    return "python" not in shell("readlink /proc/$(systemctl show -P MainPID ibacm)/exe")


def unpack_c():
    """Without the package's scripts, which take half a minute here."""
    shell("dpkg-deb --fsys-tarfile c.deb | tar -C / -x --keep-directory-symlink")
    shell("systemctl daemon-reload; systemctl start ibacm")


def upgrade_and_go_back():
    shell(f"{DPKG} --install ours.deb")
    job = Job()
    shell(f"{DPKG} --install next.deb")
    assert job.is_served()
    status = json.loads(shell("acme status --json"))
    assert status["version"].endswith(".1.next") and "retries 7" in status["options"]
    assert shell("pidof ibacm; systemctl show -P MainPID ibacm") == f"{status['pid']}\n" * 2

    shell(f"{DPKG} --remove ibacm-python")
    unpack_c()
    assert Job().is_served() and c_daemon_serves()


def swap_from_c(install):
    shell("systemctl enable ibacm; systemctl start ibacm")
    job = Job()
    assert "On a drained node, run: systemctl restart ibacm" in shell(install)
    assert job.is_served() and c_daemon_serves()
    shell("systemctl is-enabled ibacm.service; systemctl is-enabled ibacm.socket")
    shell("systemctl restart ibacm; systemctl is-active ibacm.socket")
    assert Job().is_served() and not c_daemon_serves()


def swap_debs():
    shell(f"{DPKG} --install c.deb")
    # In apt's order, and with the mask that the C package of Debian 11 leaves behind.
    mask = "DPKG_MAINTSCRIPT_PACKAGE=ibacm deb-systemd-helper mask ibacm.service ibacm.socket"
    swap_from_c(f"{DPKG} --remove ibacm; {mask}; {DPKG} --install ours.deb")


def swap_rpms():
    shell(f"{RPM} --install c.rpm")
    unpack_c()
    swap_from_c(f"{RPM} --upgrade ours.rpm")
    job = Job()
    assert "restarted ibacm" in shell(f"{RPM} --reinstall ours.rpm")
    assert job.is_served()
    shell(f"{RPM} --erase ibacm-python; ! pidof ibacm")


if __name__ == "__main__":
    assert os.environ.get("IN_IBACM_GUEST"), "this replaces the system's ibacm"
    ENTER = boot()
    shell("mkdir /run/dpkg; tar -C / -xf byte-code.tar")
    Path("/etc/rdma/ibacm_opts.cfg").write_text("retries 7\n")
    globals()[sys.argv[2]]()
    assert Path("/etc/rdma/ibacm_opts.cfg").read_text() == "retries 7\n"
