import os
import re
import subprocess
from pathlib import Path

import pytest

from ibacm.install.files import install_files
from ibacm.install.units import Programs
from ibacm.service.errors import ServiceError

UNITS = "usr/local/lib/systemd/system"
DROP_IN = "etc/systemd/system/ibacm.service.d/zz-python-ibacm.conf"
OVERRIDE = "etc/systemd/system/ibacm.service.d/override.conf"
PACKAGED = {
    "lib/systemd/system/ibacm.service": (
        "[Service]\nType=notify\nExecStart=/usr/sbin/ibacm --systemd\nProtectHome=true\n"
    ),
    "lib/systemd/system/ibacm.socket": "[Socket]\nListenStream=/run/ibacm-unix.sock\n",
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def programs(tmp_path):
    folder = tmp_path / "100% odd"
    folder.mkdir()
    for name in "ibacm", "acme":
        (folder / name).touch(0o755)
    return Programs(folder / "ibacm", folder / "acme")


@pytest.fixture
def install(root, programs):
    """Install over these files, and return all that are there afterwards."""

    def install(existing=None, programs=programs):
        for name, text in (existing or {}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        install_files(str(root), programs)
        files = (path for path in root.rglob("*") if path.is_file())
        return {str(path.relative_to(root)): path.read_text() for path in files}

    return install


def quoted(program):
    return f'"{str(program).replace("%", "%%")}"'


def run_quietly(*command, **environment):
    result = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **environment}
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def verify(root, *folders):
    run_quietly(
        *("systemd-analyze", "verify", "ibacm.service", "ibacm.socket"),
        SYSTEMD_UNIT_PATH="".join(f"{root / folder}:" for folder in folders),
        MANPATH=str(root / "usr/local/share/man"),
    )


def test_a_bare_node_gets_units_that_name_the_programs(install, root, programs):
    umask = os.umask(0o077)
    try:
        files = install()
    finally:
        os.umask(umask)
    assert all(name.startswith(("etc/", "usr/local/")) for name in files)
    assert all(path.stat().st_mode & 0o004 for path in root.rglob("*"))
    assert DROP_IN not in files
    assert "etc/rdma/ibacm_addr.cfg" not in files
    service = files[f"{UNITS}/ibacm.service"]
    assert f"\nExecStart={quoted(programs.ibacm)} --systemd\n" in service
    assert f"\nExecReload={quoted(programs.acme)} reload\n" in service

    tcp = {f"{UNITS}/ibacm.socket.d/tcp.conf": files["usr/local/share/ibacm/tcp.conf"]}
    install(tcp)
    verify(root, UNITS)


def test_packaged_units_get_one_drop_in(install, root, programs):
    files = install(PACKAGED)
    assert [name for name in files if "systemd" in name and name not in PACKAGED] == [DROP_IN]
    assert f"\nExecStart=\nExecStart={quoted(programs.ibacm)} --systemd\n" in files[DROP_IN]
    assert "\nCapabilityBoundingSet=CAP_NET_RAW CAP_NET_ADMIN CAP_IPC_LOCK\n" in files[DROP_IN]
    verify(root, "etc/systemd/system", "lib/systemd/system")


def test_systemd_is_not_left_to_make_the_kernels_socket(install, root):
    unit, ours = "lib/systemd/system/ibacm.socket", "etc/systemd/system/ibacm.socket.d"
    files = install({**PACKAGED, unit: f"{PACKAGED[unit]}ListenNetlink=rdma 4\n"})
    drop_in = files[f"{ours}/00-python-ibacm.conf"]
    assert drop_in.endswith("[Socket]\nListenNetlink=\nListenStream=/run/ibacm-unix.sock\n")
    verify(root, "etc/systemd/system", "lib/systemd/system")
    assert not any(name.startswith(ours) for name in install(PACKAGED))


@pytest.mark.parametrize("packaged", [PACKAGED, {}])
def test_a_sites_override_keeps_its_arguments_and_settings(install, programs, packaged):
    override = (
        "\ufeff[Service]\nLimitNOFILE=900\nExecStart=\n"
        "ExecStart=/usr/sbin/ibacm --systemd \\\n-O /srv/ibacm/opts\n"
    )
    files = install({**packaged, OVERRIDE: override})
    assert f"ExecStart={quoted(programs.ibacm)} --systemd -O /srv/ibacm/opts\n" in files[DROP_IN]
    assert "LimitNOFILE" not in files[DROP_IN]


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("/usr/bin/taskset 1 /usr/sbin/ibacm --systemd", "--systemd"),
        ("/bin/sh -c 'exec /usr/sbin/ibacm --systemd'", "--systemd"),
        ("""/bin/sh -c "/usr/sbin/ibacm -P -O '/a b'" """, "-P -O '/a b'"),
        ('/usr/sbin/ibacm -P -O "/a b"', '-P -O "/a b"'),
        ("/usr/bin/numactl -C 0 ibacm --systemd -O /etc/x.cfg", "--systemd -O /etc/x.cfg"),
        ("ibacm -PO/etc/ibacm $OPTIONS", "-PO/etc/ibacm $OPTIONS"),
        ('/usr/sbin/ibacm "-O" /etc/ibacm_opts.cfg "-P"', '"-O" /etc/ibacm_opts.cfg "-P"'),
        ("/usr/bin/systemd-cat -t ibacm /usr/sbin/ibacm -A ${FILE}", "-A ${FILE}"),
        ("/bin/sh -c '/usr/sbin/ibacm -O /x' 'acm'", "-O /x"),
        ("/usr/bin/flock /run/ibacm.lock /usr/sbin/ibacm -P", "-P"),
        ("@/usr/sbin/ibacm acmd --systemd", "--systemd"),
        ("/usr/sbin/ibacm --systemd\\\n  # the site's\n-O /x", "--systemd -O /x"),
    ],
)
def test_a_wrapper_is_dropped_with_its_quotes(install, programs, capsys, command, arguments):
    files = install({"etc/systemd/system/ibacm.service": f"[Service]\nExecStart={command}\n"})
    assert f"\nExecStart={quoted(programs.ibacm)} {arguments}\n" in files[DROP_IN]
    assert "old ExecStart" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "prefixes"),
    [
        ("-/usr/sbin/ibacm -P", "-"),
        ('"-/usr/sbin/ibacm" -P', "-"),
        ("+-/usr/bin/taskset 1 /usr/sbin/ibacm -P", "+-"),
        ("@-/usr/sbin/ibacm acmd -P", "-"),
    ],
)
def test_systemds_prefixes_are_kept(install, root, programs, command, prefixes):
    files = install({**PACKAGED, OVERRIDE: f"[Service]\nExecStart=\nExecStart={command}\n"})
    assert f"\nExecStart={quoted(prefixes + str(programs.ibacm))} -P\n" in files[DROP_IN]
    verify(root, "etc/systemd/system", "lib/systemd/system")


@pytest.mark.parametrize("python", ["/opt/ibacm/bin/python", "{root}/opt/ibacm/bin/python"])
def test_an_environment_in_the_image_is_named_as_on_the_node(install, root, capsys, python):
    scripts = {
        f"opt/ibacm/bin/{name}": f"#!{python.format(root=root)}" for name in ("ibacm", "acme")
    }
    service = install(scripts, Programs(*(root / name for name in scripts)))[
        f"{UNITS}/ibacm.service"
    ]
    assert "\nExecStart=/opt/ibacm/bin/ibacm --systemd\n" in service
    assert str(root) not in service
    assert ("names its Python by this host's path" in capsys.readouterr().err) == ("{" in python)


def test_only_changes_are_printed(install, root, capsys):
    install(PACKAGED)
    capsys.readouterr()
    install()
    assert capsys.readouterr().out == "nothing to change\n"
    install({OVERRIDE: "[Service]\nLimitNOFILE=900\n"})
    assert capsys.readouterr().out.splitlines()[:-2] == [f"wrote   {root / DROP_IN}"]


@pytest.mark.parametrize(
    ("command", "arguments", "lost"),
    [
        ('/bin/sh -c "exec /usr/sbin/ibacm -P -O /x >/var/o 2>&1"', "-P -O /x", ">/var/o 2>&1"),
        ("/usr/sbin/ibacm -P --fast -O /x", "-P", "--fast -O /x"),
        ("/opt/site/start.sh -O /etc/ibacm", "--systemd", "/opt/site/start.sh -O /etc/ibacm"),
        ("/usr/local/sbin/ibacm-start.sh", "--systemd", "/usr/local/sbin/ibacm-start.sh"),
    ],
)
def test_what_cannot_be_carried_over_gets_a_warning(install, capsys, command, arguments, lost):
    files = install({"etc/systemd/system/ibacm.service": f"[Service]\nExecStart={command}\n"})
    assert f" {arguments}\nExecReload=" in files[DROP_IN]
    assert f"old ExecStart: {lost};" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "freed"),
    [("", False), ("ExecStartPre=/bin/true", True), ("ExecStartPre=/bin/true\nUser=acm", False)],
)
def test_a_sites_own_commands_stay_outside_the_sandbox(install, settings, freed):
    override = {"etc/systemd/system/ibacm.service.d/site.conf": f"[Service]\n{settings}\n"}
    assert ("PermissionsStartOnly=yes" in install({**PACKAGED, **override})[DROP_IN]) == freed


@pytest.mark.parametrize("name", ["etc/rdma/ibacm_opts.cfg", "srv/opts"])
def test_a_configured_file_that_the_sandbox_keeps_away_gets_a_warning(install, capsys, name):
    options = (
        "route_preload opensm_full_v1\nroute_data_file /home/fabric/routes\n"
        "addr_data_file /home/unused\nlog_file /usr/local/var/ibacm.log\n"
    )
    command = "/usr/sbin/ibacm --systemd" + " -O /srv/opts" * (name == "srv/opts")
    install({name: options, "lib/systemd/system/ibacm.service": f"[Service]\nExecStart={command}"})
    assert re.findall("ibacm: warning: (Protect.*?);", capsys.readouterr().err) == [
        "ProtectHome= hides /home/fabric/routes",
        "ProtectSystem= forbids writing /usr/local/var/ibacm.log",
    ]


def test_no_configuration_or_packaged_file_is_replaced(install, root):
    theirs = {
        **PACKAGED,
        DROP_IN: "[Service]\n",
        "etc/rdma/ibacm_opts.cfg": "log_level 2\n",
        "etc/logrotate.d/rdma": "/var/log/ibacm.log {\n}\n",
        "usr/local/share/man/man8/ibacm.8": "built from source\n",
    }
    files = install(theirs)
    assert {name: files[name] for name in theirs} == theirs
    assert "etc/logrotate.d/ibacm" not in files


def test_a_second_run_follows_the_programs_and_the_packages(install):
    moved = Programs(Path("/opt/new/ibacm"), Path("/opt/new/acme"))
    install()
    assert "=/opt/new/ibacm " in install(programs=moved)[f"{UNITS}/ibacm.service"]
    files = install(PACKAGED)
    assert DROP_IN in files and not any(name.startswith(UNITS) for name in files)


def test_a_link_out_of_the_root_is_not_followed(install, root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    root.mkdir()
    (root / "etc").symlink_to(outside)
    with pytest.raises(ServiceError, match="a link leads out"):
        install()
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("folder", ["/home/ann/.local/bin", "/root/venv/bin"])
def test_a_program_that_the_sandbox_hides_gets_a_warning(install, capsys, folder):
    install(programs=Programs(Path(folder, "ibacm"), Path(folder, "acme")))
    assert f"ProtectHome= hides {folder}/ibacm;" in capsys.readouterr().err


def test_the_man_pages_and_the_logrotate_rule_are_sound(install, root):
    files = install()
    pages = [name.removeprefix("usr/local/share/man/") for name in files if "/man/" in name]
    assert len(pages) == 7
    for page in pages:
        folder = root / "usr/local/share/man"
        assert "NAME" in run_quietly(
            "groff", "-man", "-ww", "-Tascii", "-P-cbu", "-s", "-I", folder, folder / page
        )
    assert "copytruncate" in files["etc/logrotate.d/ibacm"]
    rule = root / "etc/logrotate.d/ibacm"
    rule.write_text(rule.read_text().replace("/var/log", str(root)))
    (root / "ibacm.log").write_text("line\n")
    run_quietly("/usr/sbin/logrotate", "--force", "--state", root / "state", rule)
    assert (root / "ibacm.log").read_text() == ""
    assert (root / "ibacm.log.1.gz").exists()
