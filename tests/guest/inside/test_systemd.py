"""The installed units, sandbox and all, under a real systemd in a PID namespace of its own."""

import os
import re
import shutil
import socket
import struct
import subprocess
from pathlib import Path

import pytest

import libacm
from ibacm.install.files import install_files
from ibacm.install.sandbox import hidden_programs
from ibacm.install.units import Programs
from tests.guest.inside.scenarios import connect_every_job
from tests.guest_fabric import OUR_ACME, OUR_IBACM, PATIENCE, Daemon, node1, node2
from tests.waiting import wait_for

PROGRAMS = Programs(Path(OUR_IBACM), Path(OUR_ACME))
SITE, PACKAGED = "etc/systemd/system", "lib/systemd/system"


@pytest.fixture
def root(tmp_path):
    """A node with the distribution's units and an override of its own, and then ours installed."""
    (tmp_path / PACKAGED).mkdir(parents=True)
    for name in "ibacm.service", "ibacm.socket":
        shutil.copy(f"/{PACKAGED}/{name}", tmp_path / PACKAGED)
    for name in "default", "sysinit", "basic":
        (tmp_path / PACKAGED / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (tmp_path / SITE / "ibacm.service.d").mkdir(parents=True)
    (tmp_path / SITE / "ibacm.service.d/override.conf").write_text(f"""\
[Service]
ExecStart=
ExecStart=/usr/sbin/ibacm --systemd -O {tmp_path}/opts
StandardOutput=append:{tmp_path}/journal
TimeoutSec={2 * PATIENCE}
ProtectHome={"read-only" if hidden_programs(PROGRAMS) else "yes"}
""")
    install_files(str(tmp_path), PROGRAMS)
    return tmp_path


@pytest.fixture
def systemctl(root):
    environment = {
        "PATH": os.environ["PATH"],
        "container": "other",
        "SYSTEMD_UNIT_PATH": f"{root / SITE}:{root / PACKAGED}",
        "SYSTEMD_GENERATOR_PATH": "/nonexistent",
    }
    command = "unshare --pid --mount-proc --cgroup --uts --kill-child /lib/systemd/systemd --system"
    with subprocess.Popen(command.split(), env=environment) as unshare:

        def run(*words):
            namespaces = f"/proc/{unshare.pid}/ns"
            enter = "nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"
            return subprocess.run([*enter, "systemctl", *words], stdout=subprocess.PIPE, text=True)

        try:
            wait_for(Path("/run/systemd/private").exists, PATIENCE)
            yield run
        finally:
            unshare.kill()
            shutil.rmtree("/run/systemd", ignore_errors=True)
            node1.remove_daemons_files()
            for name in "journal", "log":
                print((root / name).read_text() if (root / name).exists() else f"no {name}")


def daemons_status():
    """The PID in its lock file is that of another namespace."""
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("/run/ibacm-control.sock")
        (pid,) = struct.unpack("i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    return dict(re.findall(r"(\w+):\s+(.*)", Path(f"/proc/{pid}/status").read_text()))


def test_the_service_starts_reloads_and_stops_in_its_sandbox(root, systemctl):
    options, log = root / "opts", root / "log"
    options.write_text(f"log_file {log}\n")
    assert systemctl("start", "ibacm.service").returncode == 0
    with libacm.connect("/run/ibacm.sock", PATIENCE) as client:
        status = daemons_status()
        assert (status["CapEff"], status["Seccomp"]) == ("0000000000007000", "2")
        sockets = systemctl("show", "-P", "Listen", "ibacm.socket").stdout
        assert sockets == "/run/ibacm-unix.sock (Stream)\n"

        options.write_text(f"log_file {log}\nretries 7\n")
        assert systemctl("reload", "ibacm.service").returncode == 0
        assert "now in force: retries 7" in (root / "journal").read_text()

        options.unlink()
        assert systemctl("reload", "ibacm.service").returncode != 0
        assert "nothing has changed" in (root / "journal").read_text()
        connect_every_job(Daemon(node1, int(status["Pid"]), log), node2)
        assert client.resolve(node2.ip()).dlid == node2.port().lid

    assert systemctl("stop", "ibacm.service").returncode == 0
    assert systemctl("show", "-P", "ExecMainStatus", "ibacm.service").stdout == "0\n"
    assert sorted(Path("/run").glob("ibacm*.sock")) == [
        Path("/run/ibacm-unix.sock"),
        Path("/run/ibacm.sock"),
    ]
    assert systemctl("stop", "ibacm.socket").returncode == 0
    # The adapter was opened and the kernel's socket taken without complaint.
    complaints = re.findall(r"(?m)^\S+ (?:warning|error): (\w+ \w+)", log.read_text())
    assert complaints == ["not reloaded"]


def test_usage_names_another_users_program_in_spite_of_the_sandbox(root, systemctl):
    options, program = root / "opts", Path("/run/solver")
    options.write_text(f"log_file {root}/log\n")
    # A unit, because the daemon sees only the processes in systemd's PID namespace.
    command = f"ExecStart={program} -f i -d {node2.ip()}"
    (root / SITE / "solver.service").write_text(
        f"[Service]\nType=oneshot\nUser=nobody\n{command}\n"
    )
    shutil.copy("/usr/bin/ib_acme", program)
    try:
        assert systemctl("start", "ibacm.service").returncode == 0
        assert systemctl("start", "solver.service").returncode == 0
    finally:
        program.unlink()
    rows = Daemon(node1, 0, root / "log").control("usage")["callers"]
    assert [(row["name"], row["uid"]) for row in rows if row["kind"] == "program"] == [
        ("solver", 65534)
    ]


def test_a_sites_own_command_runs_and_a_lost_socket_file_is_made_again(root, systemctl):
    (root / "opts").write_text(f"log_file {root}/log\n")
    command = f"ExecStartPre=/bin/chown nobody {root}/opts"  # which the sandbox would forbid
    (root / SITE / "ibacm.service.d/pre.conf").write_text(f"[Service]\n{command}\n")
    install_files(str(root), PROGRAMS)
    assert systemctl("daemon-reload").returncode == 0
    assert systemctl("start", "ibacm.socket").returncode == 0
    for name in "ibacm-unix.sock", "ibacm.sock":  # as a daemon that was run by hand leaves it
        Path("/run", name).unlink()

    assert systemctl("start", "ibacm.service").returncode == 0
    assert daemons_status()["CapEff"] == "0000000000007000"
    with libacm.connect("/run/ibacm.sock", PATIENCE) as client:
        assert client.resolve(node2.ip()).dlid == node2.port().lid
    assert systemctl("stop", "ibacm.socket", "ibacm.service").returncode == 0
