"""Installing the packages on the guest's node1, under systemd, with jobs connected.

The fixture `in_the_guest` runs this with a folder of packages and the name of a function. It is a
script because importing pytest in the guest would take longer than most of these steps.
"""

import concurrent.futures
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from ibacm import __version__
from ibacm.kernel import ls_messages, netlink
from ibacm.serve.shares import credentials
from libacm.path import PathRecord
from tests.guest_fabric import PATIENCE, WIRE, Daemon, ask_the_kernel, fabric, node1, node2
from tests.job import Job
from tests.waiting import wait_for

UNITS = Path("/usr/lib/systemd/system")
OPTIONS = Path("/etc/rdma/ibacm_opts.cfg")
LOG = Path("/var/log/ibacm.log")
RULE = Path("/etc/logrotate.d/ibacm")
SITE_OPTIONS = "retries 7\nlog_level 1\n"
# A database of their own, since the emulated machine would take long to read the real one.
DPKG = "dpkg --admindir=/run/dpkg --force-depends"
RPM = "rpm --dbpath=/run/rpm --nodeps --noplugins"
DGID = 1 << 2


def boot():
    """systemd with no units, in a PID namespace. Returns what runs a command beside it."""
    for folder in UNITS, "/etc/systemd/system", "/var/lib/systemd":
        subprocess.run(["mount", "-t", "tmpfs", "empty", folder], check=True)
    for name in "default", "sysinit", "basic":
        (UNITS / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    Path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)
    command = "unshare --pid --mount-proc --cgroup --uts --kill-child /lib/systemd/systemd --system"
    environment = {**os.environ, "container": "other", "SYSTEMD_GENERATOR_PATH": "/nonexistent"}
    namespaces = f"/proc/{subprocess.Popen(command.split(), env=environment).pid}/ns"
    wait_for(Path("/run/systemd/private").exists, PATIENCE)
    return "nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"


def shell(script):
    began = time.monotonic()
    command = [*ENTER, "sh", "-ec", f"cd '{sys.argv[1]}'; {script}"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"$ {script}  # {time.monotonic() - began:.0f} s\n{result.stdout[-600:]}", flush=True)
    assert result.returncode == 0, LOG.read_text()[-1500:]
    return result.stdout


def daemon():
    """Ours, once it can answer for node1's port."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("/run/ibacm-control.sock")
        running = Daemon(node1, credentials(sock)[0], LOG)

    def has_joined():
        endpoints = running.control("status")["endpoints"]
        return endpoints and not any(each["joining"] for each in endpoints)

    wait_for(has_joined, PATIENCE)
    return running


def check_serving(job, version):
    """The job that is connected gets its path, and a new one connects. Returns the status."""
    running = daemon()
    before = running.counters().resolve
    wait_for(lambda: job.ask(node2.ip()) == node2.port().lid, PATIENCE)
    node1.connect("rdma_client", node2)
    status = running.control("status")
    assert status["counters"]["resolve"] >= before + 2
    assert (status["version"], "retries 7" in status["options"]) == (version, True)
    return status


def c_daemon_serves(job):
    wait_for(lambda: job.ask(node1.ip()) == node1.port().lid, PATIENCE)
    return "python" not in shell("readlink /proc/$(systemctl show -P MainPID ibacm)/exe")


def unpack_c():
    """Without the package's scripts, which take half a minute here."""
    shell("dpkg-deb --fsys-tarfile c.deb | tar -C / -x --keep-directory-symlink")
    shell("systemctl daemon-reload; systemctl start ibacm")
    wait_for(lambda: "join successful" in LOG.read_text(), PATIENCE)


def kernels_sockets():
    """The rows of /proc/net/netlink for those that get the kernel's path requests."""
    rows = [line.split() for line in Path("/proc/net/netlink").read_text().splitlines()[1:]]
    group = 1 << (ls_messages.GROUP - 1)
    return [row for row in rows if int(row[1]) == netlink.RDMA and int(row[3], 16) & group]


def holders(*files):
    """The names of the programs that have a descriptor whose link starts with one of these."""
    names = set()
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(files):
                names.add((link.parents[1] / "comm").read_text().strip())
    return names


def holders_of_the_kernels_socket():
    return holders(*(f"socket:[{row[9]}]" for row in kernels_sockets()))


def check_that_a_restart_leaves_no_kernel_request_waiting():
    assert holders_of_the_kernels_socket() == {"ibacm"}  # SELinux would not let systemd have it
    with netlink.open_socket(netlink.RDMA) as sock:  # SET_TIMEOUT, to the kernel's longest
        netlink.Requester(sock).ask(ls_messages.RESOLVE + 1, netlink.u32(2, 200_000))
    running, wanted = daemon(), bytes(PathRecord(dgid=node2.gid()))
    running.control("flush")
    fabric("lose", node1, 0, 1)  # so that the daemon cannot find the path before it stops
    os.kill(running.pid, signal.SIGSTOP)  # systemd sends SIGCONT after SIGTERM
    asked = node1.kernel_queries()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(ask_the_kernel, "node1_0", DGID, wanted)
        wait_for(lambda: any(int(row[4]) for row in kernels_sockets()), PATIENCE)  # unread bytes
        assert node1.kernel_queries() == asked
        shell("systemctl restart ibacm")
        wait_for(lambda: node1.kernel_queries() > asked, PATIENCE)
        fabric("lose", node1, 0, 0)


def upgrade_and_go_back_to_c():
    shell(f"{DPKG} --install ours.deb loop.deb")
    with Job() as job:
        assert check_serving(job, __version__)["hit_loop"] == "compiled"
        shell(f"{DPKG} --install next.deb")
        status = check_serving(job, f"{__version__}.1.next")
        assert status["hit_loop"] == "python"
        assert shell("pidof ibacm; systemctl show -P MainPID ibacm") == f"{status['pid']}\n" * 2
        check_that_a_restart_leaves_no_kernel_request_waiting()

    shell(f"{DPKG} --remove ibacm-python ibacm-python-hitloop")
    unpack_c()
    with Job() as job:
        assert c_daemon_serves(job)


def upgrade_from_the_last_release_and_roll_back():
    shell(f"{DPKG} --install released.deb")
    RULE.write_text(rule := RULE.read_text().replace("weekly", "daily"))
    with Job() as job:
        pid = check_serving(job, "0.2.0")["pid"]
        assert "(was 0.2.0)" in shell(f"{DPKG} --install ours.deb loop.deb")
        status = check_serving(job, __version__)
        assert (status["pid"], status["restarts"], status["hit_loop"]) == (pid, 1, "compiled")
        assert holders_of_the_kernels_socket() == {"ibacm"}

        assert f"(was {__version__})" in shell(f"{DPKG} --force-confold --install released.deb")
        status = check_serving(job, "0.2.0")
        assert (status["pid"], status["restarts"]) == (pid, 2)

        # Both ways again, through systemd's descriptor store instead of `acme restart`.
        Path("/usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
        Path("/usr/sbin/policy-rc.d").chmod(0o755)
        for package, version in ("ours.deb", __version__), ("released.deb", "0.2.0"):
            shell(f"{DPKG} --force-confold --install {package}; systemctl restart ibacm")
            check_serving(job, version)
    assert RULE.read_text() == rule
    assert "cold cache" not in LOG.read_text()


def reload_the_driver():
    def reload_adapter():
        fabric("remove", node1, 0)
        fabric("add", node1, 0)
        fabric("wait")

    shell(f"{DPKG} --install ours.deb")
    with Job() as job:
        check_serving(job, __version__)
    pid = daemon().pid
    reload_adapter()
    with Job() as job:
        check_serving(job, __version__)
    assert daemon().pid == pid and "ibacm" in holders("/dev/infiniband/")

    shell("systemctl stop ibacm.socket ibacm.service")
    assert "ibacm" not in holders("/dev/infiniband/") and not kernels_sockets()
    node1.connect("rdma_client", node2)
    shell("! pidof ibacm")
    reload_adapter()
    shell("systemctl start ibacm")
    with Job() as job:
        check_serving(job, __version__)


def swap_from_c(install):
    shell("systemctl enable ibacm; systemctl start ibacm")
    with Job() as job:
        assert c_daemon_serves(job)
        assert "On a drained node, run: systemctl restart ibacm" in shell(install)
        assert c_daemon_serves(job)
    shell("systemctl is-enabled ibacm.service; systemctl is-enabled ibacm.socket")
    shell("systemctl restart ibacm; systemctl is-active ibacm.socket")
    with Job() as job:
        check_serving(job, __version__)


def swap_debs():
    shell(f"{DPKG} --install c.deb")
    # In apt's order, and with the mask that the C package of Debian 11 leaves behind.
    mask = "DPKG_MAINTSCRIPT_PACKAGE=ibacm deb-systemd-helper mask ibacm.service ibacm.socket"
    swap_from_c(f"{DPKG} --remove ibacm; {mask}; {DPKG} --install ours.deb")


def swap_rpms():
    shell(f"{RPM} --install c.rpm")
    unpack_c()
    swap_from_c(f"{RPM} --upgrade ours.rpm")
    with Job() as job:
        check_serving(job, __version__)
        assert "restarted ibacm" in shell(f"{RPM} --reinstall ours.rpm")
        check_serving(job, __version__)
    shell(f"{RPM} --erase ibacm-python; ! pidof ibacm")

    # As on RHEL 8 and SLES 15, which have no pyverbs for Python 3.9.
    shell("mount -t tmpfs empty /usr/lib/python3/dist-packages/pyverbs; tar -C / -xf byte-code.tar")
    assert "every request will be declined" in shell(f"{RPM} --install ours.rpm")
    shell("systemctl start ibacm")
    node1.connect("rdma_client", node2)
    assert shell("systemctl is-active ibacm.socket; systemctl is-active ibacm") == "active\n" * 2


if __name__ == "__main__":
    if not WIRE.is_dir():
        sys.exit("this starts systemd and replaces ibacm, so it runs only in the guest")
    ENTER = boot()
    shell("mkdir /run/dpkg; tar -C / -xf byte-code.tar")
    OPTIONS.write_text(SITE_OPTIONS)
    assert node1.pings(node2.ip())  # the daemon then finds node2 in the neighbour table
    globals()[sys.argv[2]]()
    assert OPTIONS.read_text() == SITE_OPTIONS
