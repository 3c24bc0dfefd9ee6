"""Scratch root file systems, and the main job run from a package that is installed in one."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

from ib_acme.cli import SUBCOMMANDS
from ibacm import __version__
from tests.job import Job
from tests.lab_driver import lid_of

PROJECT = Path(__file__).parents[2]
LIBRARY = "/usr/lib/ibacm-python"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The mounts are made in a new namespace, so they end with the command. Package scripts run here
# as root, so they get a /dev and /run of their own, and cannot write to /sys or /proc/sys.
_ENTER = """
root=$1 shared=$2; shift 2
mount -t proc proc "$root/proc"
for path in sys sysrq-trigger; do
    [ ! -e /proc/$path ] || mount --bind -o ro "$root/proc/$path" "$root/proc/$path"
done
mount --rbind /sys "$root/sys"
findmnt -Rrno TARGET "$root/sys" | xargs -n 1 mount -o remount,bind,ro
mount -t tmpfs -o mode=755 run "$root/run"
mount -t tmpfs -o mode=755 dev "$root/dev"
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/fd /dev/std* "$root/dev"
mkdir -m 1777 "$root/dev/shm"
for path in $shared; do
    [ -e "$root$path" ] || mkdir -p "$root$path"
    mount --rbind "$path" "$root$path"
done
chroot "$root" "$@"
exit
"""
# A script that signals init or reboots reaches only the first process of these namespaces.
ISOLATED = "unshare", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child"


def run(*command, check=True, **options):
    """The command's output, with its errors."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert not (check and result.returncode), f"{command[-4:]}:\n{result.stdout[-6000:]}"
    return result.stdout


class Root:
    def __init__(self, folder):
        self.folder = folder

    def __truediv__(self, name):
        return self.folder / name.lstrip("/")

    def write(self, files):
        for name, text in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_text(text)

    def enter(self, *shared):
        """What to put before a command. It also sees these paths of ours."""
        script = "sh", "-ec", _ENTER, "enter", self.folder, " ".join(map(str, shared))
        return "unshare", "--mount", *script, "env", f"PATH={SYSTEM_PATH}", "LC_ALL=C.UTF-8"

    def enter_on_host(self, lab):
        """The same on a host of the lab."""
        return self.enter("/run", "/etc/rdma", "/etc/hosts", "/var/log", lab.folder)

    def run(self, *command, check=True):
        return run(
            *ISOLATED, *self.enter(), "DEBIAN_FRONTEND=noninteractive", *command, check=check
        )

    def copy_in(self, file):
        (self / f"/tmp/{file.name}").write_bytes(file.read_bytes())
        return f"/tmp/{file.name}"

    def install_offline(self, *debs):
        apt = "apt-get", "install", "-y", "--no-install-recommends"
        return self.run("unshare", "--net", *apt, *map(self.copy_in, debs))


@contextlib.contextmanager
def scratch_root(base="/"):
    """The files under `base`, with every change kept in memory and thrown away."""
    with contextlib.ExitStack() as undo:
        top = Path(tempfile.mkdtemp(prefix="ibacm-root-"))
        undo.callback(top.rmdir)
        run("mount", "-t", "tmpfs", "scratch", top)
        undo.callback(run, "umount", "--recursive", "--lazy", top)
        for name in "upper", "work", "root":
            (top / name).mkdir()
        layers = f"lowerdir={base},upperdir={top}/upper,workdir={top}/work"
        run("mount", "-t", "overlay", "-o", layers, "scratch", top / "root")
        root = Root(top / "root")
        for name in "/etc/hosts", "/etc/resolv.conf":  # often mounts, or links into /run
            (root / name).unlink(missing_ok=True)
            (root / name).write_bytes(Path(name).read_bytes())
        yield root


def do_the_main_job(lab, enter, daemon=("ibacm",)):
    """The packaged daemon on host1 resolves for C and Python clients, and is found by a C peer."""

    def on_host1(*command):
        return lab.run("host1", *enter, *command).stdout

    def status():
        return json.loads(on_host1("acme", "status", "--json"))

    lab.start_c("host2")
    on_host1(*daemon)
    lab.wait_for_joins(host1=1)
    pid = status()["pid"]
    assert status()["hit_loop"] == "compiled"
    assert os.path.exists(f"/proc/{pid}/root{LIBRARY}")
    assert Path(f"/proc/{pid}/comm").read_text() == "ibacm\n"  # the package's scripts look for it
    for arguments in ["ibacm"], ["-x", "/usr/sbin/ibacm"]:
        assert str(pid) in on_host1("pidof", *arguments).split()

    assert "SA verification: success" in on_host1("ib_acme", "-f", "n", "-d", "host2", "-v")
    from_c = lab.run("host2", "/usr/bin/ib_acme", "-f", "n", "-s", "host2", "-d", "host1").stdout
    assert f"dlid: {lid_of('host1')}" in from_c
    script = "import libacm, libacm.aio; print(libacm.resolve('host2').dlid)"
    assert on_host1(f"PYTHONPATH={LIBRARY}", "python3", "-c", script) == f"{lid_of('host2')}\n"

    with Job(functools.partial(lab.popen, "host1")) as job:
        assert job.ask("192.0.2.2") == lid_of("host2")
        before = status()["start_time"]
        on_host1("acme", "restart")
        assert status()["start_time"] > before
        assert job.ask("192.0.2.2") == lid_of("host2")
    assert str(status()["pid"]) in on_host1("pidof", "ibacm").split()


def run_the_other_subcommands(lab, enter):
    """After `do_the_main_job`. The lab has no kernel devices for `monitor` and `resource`."""
    expected = {
        "cache flush": "flushed",
        "cache warm -f n host2": "1",
        "cache fetch": "fetched",
        "cache list": "host2",
        "hosts": "host1",
        "reload": "reloaded",
        "check": "no problems",
        "doctor host2": f"LID {lid_of('host2')}",
        "metrics": "ibacm_",
        "usage": "acme",
        "report": __version__,
        "monitor --help": "usage: acme monitor",
        "resource --help": "usage: acme resource",
        "-P": "Resolve Count",
    }
    assert {line.split()[0] for line in expected} >= {*SUBCOMMANDS} - {"status", "restart"}
    for line, text in expected.items():
        output = lab.run("host1", *enter, "acme", *line.split()).stdout
        assert text in output, f"acme {line}:\n{output}"
