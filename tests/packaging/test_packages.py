"""The deb and the rpm of `make dist`, installed in scratch roots and in the guest."""

import json
import os
import re
import shutil
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ib_acme.cli import SUBCOMMANDS
from ibacm import __version__
from ibacm.install.files import install_files
from ibacm.install.shipped import SHIPPED
from ibacm.install.units import Programs
from tests.packaging.roots import (
    ISOLATED,
    LIBRARY,
    PROJECT,
    SYSTEM_PATH,
    do_the_main_job,
    run,
    run_the_other_subcommands,
    scratch_root,
)

pytestmark = pytest.mark.timeout(2000)

SITE = {
    "/etc/rdma/ibacm_opts.cfg": "retries 7\n",
    "/etc/rdma/ibacm_addr.cfg": "node1 mlx5_0 1 default\n",
    "/etc/logrotate.d/ibacm": "/var/log/ibacm.log {\n    missingok\n}\n",
    "/etc/systemd/system/ibacm.service.d/override.conf": "[Service]\nNice=-5\n",
}
# Its warnings that are meant. It finds no error.
ACCEPTED_BY_LINTIAN = {
    "command-with-path-in-maintainer-script",  # a pip installation may come first in PATH
    "copyright-without-copyright-notice",  # no licence has been chosen
    "script-not-executable",  # this and the next: the bundled libraries stay unchanged
    "unusual-interpreter",
    "initial-upload-closes-no-bugs",  # it is not in Debian
    "systemd-service-file-refers-to-unusual-wantedby-target",  # rdma-hw.target, as in C's unit
}
# Its errors that are meant.
ACCEPTED_BY_RPMLINT = {
    "no-signature",  # a site signs with its own key
    "explicit-lib-dependency",  # libibverbs, which is loaded through ctypes
    "no-changelogname-tag",  # an entry needs a person's address
    "non-executable-script",  # first lines of the bundled libraries, which stay unchanged
    "incoherent-logrotate-file",  # named for the daemon, not for the package
    "logrotate-log-dir-not-packaged",  # /var/log
    "missing-dependency-to-logrotate",  # it is recommended
}


@pytest.fixture
def root():
    """This machine, which has the C package, with a site's configuration."""
    with scratch_root() as root:
        root.write(SITE)
        (root / "/var/lib/man-db/auto-update").unlink(missing_ok=True)  # seconds for each dpkg
        yield root


def site_files(root):
    return {name: (root / name).read_text() for name in SITE}


def enabled(root):
    return root.run("systemctl", "is-enabled", "ibacm.service", "ibacm.socket", check=False).split()


def test_a_scratch_root_has_none_of_this_machines_processes_devices_or_sockets(root):
    assert root.run("readlink", "/proc/1/ns/pid").strip() != os.readlink("/proc/self/ns/pid")
    assert root.run("find", "/run", "-mindepth", "1") == ""
    devices = root.run("find", "/dev", "-type", "b,c,p,s", "-printf", "%f ").split()
    assert sorted(devices) == ["full", "null", "random", "urandom", "zero"]
    settings = "/sys", "/proc/sys/kernel/hostname"
    assert root.run("find", *settings, "-maxdepth", "0", "-writable") == ""


def test_the_deb_and_the_rpm_hold_the_same_files(packages, unpacked):
    files = {
        f"/{path.relative_to(unpacked)}" for path in unpacked.glob("[eu]*/**/*") if path.is_file()
    }
    listing = run("rpm", "-qp", "--qf", "[%{FILEMODES:perms} %{FILENAMES}\n]", packages["rpm"])
    assert set(re.findall(r"(?m)^[-l]\S+ (.*)", listing)) ^ files == {
        "/etc/rdma/ibacm_opts.cfg",  # these two are the rpm's, but have no content there
        "/etc/logrotate.d/ibacm",
        "/usr/share/doc/ibacm-python/changelog.Debian.gz",
    }
    wanted = [*SHIPPED.glob("man/*"), *SHIPPED.glob("*/*.yml"), *SHIPPED.glob("*/*.json")]
    shared = {Path(name).name.removesuffix(".gz") for name in files if "/usr/share/" in name}
    assert {path.name for path in wanted} <= shared
    assert (unpacked / "usr/sbin/ibacm").is_symlink()  # SELinux confines a plain file there


def test_the_wheel_holds_every_source_file_and_no_other(packages):
    folders = {"libacm": "libacm", "ibacm": "ibacm", "acme": "ib_acme", "etc": "ibacm/etc"}
    listed = "git", "ls-files", "--cached", "--others", "--exclude-standard"
    names = run(*listed, *folders, ":!etc/packaging", ":!*.c", cwd=PROJECT).splitlines()
    expected = {"/".join([folders[top], *rest]) for top, *rest in (n.split("/") for n in names)}
    with zipfile.ZipFile(packages["whl"]) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_python_39_needs_nothing_but_the_bundle(unpacked):
    script = f"""if True:
        import importlib, pkgutil, sys
        assert sys.version_info[:2] == (3, 9)
        sys.path.insert(0, "{unpacked}{LIBRARY}")
        for package in "libacm", "ibacm", "ib_acme":
            folders = importlib.import_module(package).__path__
            for _, name, _ in pkgutil.walk_packages(folders, package + "."):
                if not name.endswith(("__main__", "build_backend")) and ".verbs_" not in name:
                    importlib.import_module(name)
        # These are imported only when they are used.
        import anyio, ib_acme.hosts.nodeset, tqdm
        for backend in "asyncio", "trio":
            anyio.run(anyio.sleep, 0, backend=backend)
        print(ib_acme.hosts.nodeset.fold(["n1", "n2"]))
    """
    assert run(PROJECT / ".venv39/bin/python", "-I", "-S", "-B", "-c", script) == "n[1-2]\n"


@pytest.mark.parametrize("python", ["3.9", "3.11", "3.14"])
def test_the_bundle_meets_every_requirement_and_has_the_licences(unpacked, python):
    found = metadata.distributions(path=[f"{unpacked}{LIBRARY}"])
    bundle = {canonicalize_name(each.name): each for each in found}
    environment = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    for name, library in bundle.items():
        for needed in map(Requirement, library.requires or ()):
            if needed.name != "PyYAML" and (
                not needed.marker or needed.marker.evaluate(environment)
            ):
                assert bundle[canonicalize_name(needed.name)].version in needed.specifier
        licences = unpacked / "usr/share/doc/ibacm-python/licenses" / library.name
        assert name == "ibacm" or any(licences.iterdir())
    assert not list(unpacked.rglob("*.so"))


def test_one_hit_loop_suits_python_from_39_and_glibc_from_228(packages, unpacked, tmp_path):
    run("dpkg-deb", "--extract", packages["loop.deb"], tmp_path)
    (binary,) = tmp_path.rglob("*.so")
    headers = run("objdump", "--private-headers", binary)
    assert re.findall(r"NEEDED +(\S+)", headers) == ["libc.so.6"]
    versions = [tuple(map(int, each.split("."))) for each in re.findall(r"GLIBC_(\S+)", headers)]
    assert max(versions) <= (2, 28)
    # Every symbol is bound as it loads, so one that Python 3.9 lacks would fail here.
    script = "import _hit_loop; print(_hit_loop.VERSION)"
    environment = {"PYTHONPATH": f"{binary.parent}:{unpacked}{LIBRARY}"}
    for python in PROJECT / ".venv39/bin/python", "/usr/bin/python3":
        assert run(python, "-SBc", script, env=environment, cwd=tmp_path) == f"{__version__}\n"
    script = f"import ibacm; ibacm.__version__ = '9.9'; {script}"
    refusal = run(python, "-SBc", script, env=environment, cwd=tmp_path, check=False)
    assert f"ImportError: this hit loop is for ibacm {__version__}" in refusal
    digest = run("sha256sum", binary).split()[0]
    assert digest in run("rpm", "-qp", "--qf", "[%{FILEDIGESTS} ]", packages["loop.rpm"])


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("acme ", {*SUBCOMMANDS, "-d", "--json"}),
        ("ib_acme --wa", {"--watch"}),
        ("acme cache ", {"list", "flush", "warm"}),
        ("acme -S /x cache warm -", {"-s", "--timeout"}),
        ("ibacm --s", {"--systemd", "--simulate"}),
        ("ibacm -O ", set()),
    ],
)
def test_completion(unpacked, line, offered):
    program, *_, word = words = line.split(" ")
    script = f"""
        source {unpacked}/usr/share/bash-completion/completions/{program}
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p {program} | grep -o ' _[a-z]*') {program} '{word}' '{words[-2]}'
        echo "${{COMPREPLY[@]}}"
    """
    found = set(run("bash", "-c", script, "bash", *words).split())
    assert found >= offered and bool(found) == bool(offered)
    assert all(each.startswith(word) for each in found)


def test_the_deb_replaces_the_c_package_does_the_job_and_goes_back(
    packages, next_deb, root, make_lab
):
    root.run("systemctl", "enable", "ibacm.service")
    assert "would not start" not in root.install_offline(packages["deb"], packages["loop.deb"])
    root.run("dpkg", "--purge", "ibacm")
    assert (site_files(root), enabled(root)) == (SITE, ["enabled", "enabled"])
    assert (root / f"{LIBRARY}/trio/__pycache__").is_dir()
    assert root.run("systemd-analyze", "verify", "ibacm.service", "ibacm.socket") == ""
    assert "has installed these files" in root.run("ibacm", "--install-files", "/", check=False)

    lab = make_lab("--hosts", "2")
    enter = root.enter_on_host(lab)
    do_the_main_job(lab, enter)
    run_the_other_subcommands(lab, enter)

    # An image that is being built may see its host's /run, with a daemon and systemd.
    def start_time():
        return json.loads(lab.run("host1", *enter, "acme", "status", "-j").stdout)["start_time"]

    before = start_time()
    lab.path("host1", "run/systemd/system").mkdir(parents=True)
    root.write({"/usr/local/bin/systemctl": '#!/bin/sh\necho "$@" >>/calls\n', "/calls": ""})
    (root / "/usr/local/bin/systemctl").chmod(0o755)
    (root / "/usr/sbin/policy-rc.d").unlink(missing_ok=True)
    # The lab's daemon is outside the PID namespace, so another process shows its name there.
    script = f"cp /bin/sleep /tmp/ibacm; /tmp/ibacm 1d & dpkg --install {root.copy_in(next_deb)}"
    lab.run("host1", *ISOLATED, *enter, "sh", "-ec", script)
    assert (start_time(), (root / "/calls").read_text()) == (before, "")
    (root / "/usr/local/bin/systemctl").unlink()
    lab.run("host1", *enter, "acme", "restart")
    status = json.loads(lab.run("host1", *enter, "acme", "status", "-j").stdout)
    assert (status["version"], status["hit_loop"]) == (f"{__version__}.1.next", "python")
    lab("stop", "host1")

    root.write({f"{LIBRARY}/ibacm/dropped/__pycache__/old.cpython-311.pyc": ""})
    root.run("apt-get", "install", "-y", "ibacm")
    assert (site_files(root), enabled(root)) == (SITE, ["enabled", "enabled"])
    root.run("dpkg", "--purge", "ibacm-python")
    assert (site_files(root), enabled(root)) == (SITE, ["enabled", "enabled"])
    assert (root / "/usr/sbin/ibacm").read_bytes() == Path("/usr/sbin/ibacm").read_bytes()
    assert not (root / LIBRARY).exists()


@pytest.mark.parametrize("with_c", [True, False])
def test_the_deb_takes_over_from_install_files(packages, root, with_c):
    root.write({"/etc/logrotate.d/rdma": SITE["/etc/logrotate.d/ibacm"]})
    (root / "/etc/logrotate.d/ibacm").unlink()
    if not with_c:
        root.run("dpkg", "--purge", "ibacm")
    install_files(str(root.folder), Programs(Path("/opt/bin/ibacm"), Path("/opt/bin/acme")))
    root.run("systemctl", "disable" if with_c else "enable", "ibacm.service")
    before = enabled(root)
    assert root.run("grep", "-rl", "/opt/bin/ibacm", "/etc/systemd", "/usr/local/lib", check=False)

    shutil.rmtree(root / "/usr/lib/python3/dist-packages/pyverbs")  # not needed with no adapter
    root.write({"/etc/rdma/ibacm_opts.cfg": "retrys 7" if with_c else "lock_file /absent/pid"})
    output = root.run("dpkg", "--install", root.copy_in(packages["deb"]))
    assert ("'retrys'" in output, "would not start" in output) == (with_c, not with_c)
    assert "pyverbs" not in output
    assert root.run("systemd-analyze", "verify", "ibacm.service", "ibacm.socket") == ""
    units = root.run("systemd-analyze", "cat-config", "systemd/system/ibacm.service")
    assert re.findall(r"(?m)^ExecStart=(\S*)", units) == ["/usr/sbin/ibacm"]
    assert enabled(root) == before
    assert root.run("find", "/etc/systemd", "-name", "ibacm*", "-xtype", "l") == ""
    assert root.run("man", "-w", "ibacm") == "/usr/share/man/man8/ibacm.8.gz\n"
    assert not (root / "/etc/logrotate.d/ibacm").exists()


def test_the_deb_is_refused_beside_debians_acme_and_a_purge_leaves_nothing(packages, root):
    """That package, an assembler, has /usr/bin/acme too."""
    rule = root / "/etc/logrotate.d/ibacm"
    rule.unlink()
    root.run("sh", "-ec", "cd /tmp; apt-get download acme; dpkg --install acme_*.deb")
    install = "dpkg", "--install", root.copy_in(packages["deb"])
    refusal = root.run(*install, check=False)
    assert "ibacm-python conflicts with acme" in refusal and not (root / LIBRARY).exists()

    root.run("dpkg", "--purge", "acme")
    root.run(*install)
    assert rule.read_text() == (SHIPPED / "logrotate/ibacm").read_text()
    assert root.run("dpkg", "--verify", "ibacm-python") == ""
    root.run("dpkg", "--purge", "ibacm-python")
    assert not rule.exists() and not (root / LIBRARY).exists()


def test_the_debs_pass_lintian(packages):
    command = "lintian", "--allow-root", "--fail-on=none", packages["deb"], packages["loop.deb"]
    report = run(*command, env={"PATH": SYSTEM_PATH})
    assert set(re.findall(r"(?m)^[EW]: \S+ (\S+)", report)) == ACCEPTED_BY_LINTIAN


def test_the_rpms_pass_rpmlint(packages):
    rpms = packages["rpm"], packages["loop.rpm"]
    report = run("rpmlint", *rpms, check=False, env={"PATH": SYSTEM_PATH})
    assert "2 packages and 0 specfiles checked" in report
    assert set(re.findall(r": E: (\S+)", report)) <= ACCEPTED_BY_RPMLINT


def test_the_rpm_replaces_the_c_package_and_does_the_job(packages, c_rpm, root, make_lab):
    rpm = "rpm", "--nodeps"  # Debian's packages are not in its database
    root.run(*rpm, "--install", root.copy_in(c_rpm))
    root.run("systemctl", "enable", "ibacm.service")
    ours = root.copy_in(packages["rpm"])
    # First with only a Python that is too old.
    pythons = sorted((root / "/usr/bin").glob("python3.[0-9]*"))
    for python in pythons:
        python.rename(python.with_name(f"hidden-{python.name}"))
    assert "not installed: it needs" in root.run(*rpm, "--upgrade", ours, check=False)
    assert root.run("rpm", "--query", "--all") == "ibacm-2410mlnx54-1.noarch\n"
    for python in pythons:
        python.with_name(f"hidden-{python.name}").rename(python)

    root.run(*rpm, "--upgrade", ours)
    assert root.run("rpm", "--query", "--all") == f"ibacm-python-{__version__}-1.noarch\n"
    assert (site_files(root), enabled(root)) == (SITE, ["enabled", "enabled"])
    assert (root / f"{LIBRARY}/trio/__pycache__").is_dir()
    # RHEL 8 and SLES 15 have Python 3.6 as python3, and a later one beside it.
    old = "import runpy, sys; sys.version_info = 3, 6; del sys.argv[0]; runpy.run_path(sys.argv[0])"
    root.run(*rpm, "--install", root.copy_in(packages["loop.rpm"]))
    lab = make_lab("--hosts", "2")
    do_the_main_job(lab, root.enter_on_host(lab), ("python3", "-c", old, "/usr/sbin/ibacm"))
    lab("stop", "host1")

    root.run(*rpm, "--erase", "ibacm-python", "ibacm-python-hitloop")
    assert not (root / LIBRARY).exists()
    root.run(*rpm, "--install", root.copy_in(c_rpm))
    assert site_files(root) == SITE


def test_under_systemd_an_upgrade_keeps_a_client_and_c_can_come_back(in_the_guest):
    in_the_guest("upgrade_and_go_back_to_c")
