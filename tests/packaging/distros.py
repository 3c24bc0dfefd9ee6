"""`make distros`: the deb on the oldest and the newest Debian, each with its own pyverbs.

Also, in the guest: the swap from C, the upgrade from the last release, and reloading the driver.
Too slow for `make test`. The bootstrapped systems are kept in build/distros.
"""

import re
import shutil
import sys

import pytest

from ibacm import __version__
from tests.lab_driver import RIG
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

NEEDED = "python3,python3-pyverbs,systemd,ibacm,gcc,libc6-dev,libibverbs-dev,iproute2"
PYTHONS = {"bullseye": "3.9", "trixie": "3.13"}
LAST_RELEASE = "a085791"  # 0.2.0

pytestmark = pytest.mark.timeout(3600)


def bootstrap(release):
    folder = PROJECT / "build/distros" / release
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
        options = "--variant=minbase", f"--include={NEEDED}", f"--cache-dir={folder.parent}"
        run(*ISOLATED, "debootstrap", *options, release, folder, mirrors.split()[0])
        (folder / "complete").touch()
    return folder


@pytest.fixture(scope="module", params=PYTHONS)
def root(request, packages):
    """With the deb installed over the C package, the tests in /suite, and a soft HCA."""
    python = PYTHONS[request.param]
    with scratch_root(bootstrap(request.param)) as root:
        assert root.run("python3", "--version").startswith(f"Python {python}.")
        print(root.run("dpkg-query", "--show", "python3", "python3-pyverbs", "systemd"))
        root.install_offline(packages["deb"], packages["loop.deb"])

        shutil.copytree(PROJECT / "tests", root / "/suite/tests")
        tools = ["pytest", "pytest-trio", "pytest-timeout", "hypothesis", "tomli", "exceptiongroup"]
        portable = f"--python-version={python}", "--only-binary=:all:"
        run(sys.executable, "-m", "pip", "download", "--dest", root / "/wheels", *portable, *tools)
        for wheel in (root / "/wheels").iterdir():
            shutil.unpack_archive(wheel, root / "/suite", "zip")
        sources = (f"/suite/{RIG.relative_to(PROJECT)}/{name}" for name in ("verbs.c", "umad.c"))
        libraries = "-Wl,--no-as-needed", "-libverbs", "-ldl", "-pthread"
        root.run("gcc", "-O2", "-shared", "-fPIC", "-o", "/suite/hca.so", *sources, *libraries)
        yield root


def enter(root, lab):
    """The lab's own soft HCA is built for another libibverbs."""
    return "env", "-u", "LD_PRELOAD", *root.enter_on_host(lab), "LD_PRELOAD=/suite/hca.so"


def test_the_units_suit_this_systemd(root):
    assert root.run("systemctl", "is-enabled", "ibacm.service", "ibacm.socket") == "enabled\n" * 2
    assert root.run("systemd-analyze", "verify", "--man=no", "ibacm.service", "ibacm.socket") == ""


@pytest.mark.parametrize("suite", ["inside_fabric.py", "inside_umad_fabric.py"])
def test_the_fabric_contract(root, make_lab, suite):
    lab = make_lab("--hosts", "4", "--partition", "0x8002=host1,host2")
    # The package's library comes first, so that its trio is the one tested.
    pytest = f"PYTHONPATH={LIBRARY}:/suite", "python3", "-m", "pytest", "-o", "trio_mode=true"
    options = "-q", "--tb=short", "-W", "error", f"/suite/tests/lab/{suite}"
    print(lab.run("host1", *enter(root, lab), *pytest, *options, timeout=900).stdout)


def test_the_main_job(root, make_lab):
    lab = make_lab("--hosts", "2")
    do_the_main_job(lab, enter(root, lab))
    run_the_other_subcommands(lab, enter(root, lab))


def test_the_subcommands_that_need_a_kernel(root):
    script = """
        "$@" acme resource show qp
        "$@" acme monitor >/run/events &
        until grep UNREGISTER /run/events; do
            kill -0 $!
            rdma link delete rxe0
            rdma link add rxe0 type rxe netdev dummy0
            sleep 1
        done
    """
    guest = PROJECT / "tests/guest/guest", "-t", "900", "-e", f"PATH={SYSTEM_PATH}", "--"
    output = run(*guest, "sh", "-ec", script, "sh", *root.enter("/dev"))
    assert re.search(r"link rxe0/1 .*type GSI", output)
    assert re.search(r"\[UNREGISTER\]\s+dev \d+ rxe0", output)


def test_going_back(root):
    root.run("apt-get", "install", "-y", "ibacm")
    assert (root / "/usr/sbin/ibacm").read_bytes().startswith(b"\x7fELF")
    assert root.run("dpkg", "--verify", "ibacm") == ""
    assert root.run("systemctl", "is-enabled", "ibacm.service", "ibacm.socket") == "enabled\n" * 2
    assert not (root / LIBRARY).exists()


def test_dpkg_alone_replaces_the_c_package(root, packages):
    """Unlike apt, it removes the C package after it has unpacked ours."""
    root.run("apt-get", "install", "-y", "ibacm")
    root.run("dpkg", "--purge", "ibacm-python")
    assert "error" not in root.run("dpkg", "--install", root.copy_in(packages["deb"]))
    assert root.run("dpkg", "--verify", "ibacm-python") == ""
    assert root.run("systemctl", "is-enabled", "ibacm.service", "ibacm.socket") == "enabled\n" * 2


@pytest.mark.parametrize("steps", ["swap_debs", "swap_rpms"])
def test_under_systemd_the_c_daemon_keeps_its_client_until_a_restart(in_the_guest, steps):
    in_the_guest(steps)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The packages of the last release, built by its own scripts."""
    folder = tmp_path_factory.mktemp("released")
    run("git", "archive", f"--output={folder}/source.tar", LAST_RELEASE, cwd=PROJECT)
    run("tar", "-xf", "source.tar", cwd=folder)
    (folder / "ib_acme").symlink_to("acme")
    run("env", f"PYTHONPATH={folder}", sys.executable, "etc/packaging", "dist", cwd=folder)
    return {path.suffix[1:]: path for path in (folder / "dist").iterdir()}


def test_a_job_outlives_an_upgrade_from_the_last_release_and_a_roll_back(
    in_the_guest, released, tmp_path
):
    shutil.copy(released["deb"], tmp_path / "released.deb")
    in_the_guest("upgrade_from_the_last_release_and_roll_back")


def test_the_logrotate_rule_outlives_an_upgrade_of_the_rpm_and_a_roll_back(packages, released):
    with scratch_root() as root:
        rule, upgrade = root / "/etc/logrotate.d/ibacm", ("rpm", "--nodeps", "-U", "--oldpackage")
        root.run(*upgrade, root.copy_in(released["rpm"]))
        rule.write_text(text := rule.read_text().replace("weekly", "daily"))
        for rpm, version in (packages["rpm"], __version__), (released["rpm"], "0.2.0"):
            root.run(*upgrade, root.copy_in(rpm))
            assert (root.run("ibacm", "--version"), rule.read_text()) == (
                f"ibacm {version}\n",
                text,
            )


def test_apt_rolls_back_a_first_installation_and_keeps_a_sites_rule(packages, released):
    with scratch_root() as root:
        root.write({"/etc/logrotate.d/ibacm": "# the site's\n"})
        root.install_offline(packages["deb"], packages["loop.deb"])
        options = "--allow-downgrades", "-o", "Dpkg::Options::=--force-confold"
        root.run("apt-get", "install", "-y", *options, root.copy_in(released["deb"]))
        assert root.run("ibacm", "--version") == "ibacm 0.2.0\n"
        assert (root / "/etc/logrotate.d/ibacm").read_text() == "# the site's\n"


def test_the_manuals_command_keeps_the_dependencies_of_a_meta_package(packages):
    manual = (PROJECT / "docs/migrating.md").read_text()
    (command,) = re.findall(r"(?m)^apt-cache depends .*", manual)
    fields = "Version: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    with scratch_root() as root:
        version = root.run("dpkg-query", "--show", "--showformat=${Version}", "ibacm")
        needs = {"driver": "", "doca-ofed": f"Depends: driver, ibacm (= {version})\n"}
        for name, line in needs.items():
            root.write({f"/{name}/DEBIAN/control": f"Package: {name}\n{fields}{line}"})
            root.run("sh", "-ec", f"dpkg-deb --build /{name}; dpkg --install /{name}.deb")
        root.run("apt-mark", "auto", "driver")
        root.run("sh", "-ec", command)
        assert "Removing doca-ofed" in root.install_offline(packages["deb"])
        assert root.run("apt-mark", "showmanual", "driver") == "driver\n"


def test_the_steps_for_reloading_the_driver(in_the_guest):
    in_the_guest("reload_the_driver")
