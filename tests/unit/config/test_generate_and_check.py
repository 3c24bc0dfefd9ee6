"""`acme -A`, `acme -O` and `acme check`."""

import json
import socket

import pytest

from ib_acme import cli
from ib_acme.classic import generate
from ibacm.fabric import slots


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(generate, "SYSFS_DEVICES", tmp_path / "sys")
    monkeypatch.setattr(slots, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(socket, "gethostname", lambda: "n7.example.org")


def add_port(tmp_path, device, port, state, link_layer="InfiniBand"):
    folder = tmp_path / "sys" / device / "ports" / str(port)
    folder.mkdir(parents=True)
    (folder / "state").write_text(f"{state}\n")
    (folder / "link_layer").write_text(f"{link_layer}\n")


def test_generated_files_name_infiniband_ports_and_pass_the_check(tmp_path, capsys):
    add_port(tmp_path, "mlx5_10", 1, "4: ACTIVE")
    add_port(tmp_path, "mlx5_2", 1, "4: ACTIVE", "Ethernet")
    add_port(tmp_path, "mlx5_2", 2, "1: DOWN")
    assert generate.generate("addr", "opts", "new/folder", verbose=True) == 0
    lines = "n7-2 mlx5_2 2 default\nn7 mlx5_10 1 default\nn7-3 mlx5_10 1 default\n"
    assert capsys.readouterr().out == (
        f"Generating new/folder/addr\n{lines}Generating new/folder/opts\n"
    )
    assert (tmp_path / "new/folder/addr").read_text().endswith(f"\n{lines}")
    assert cli.main(["check", "-O", "new/folder/opts", "-A", "new/folder/addr"]) == 0
    assert capsys.readouterr().out == "no problems in new/folder/opts, new/folder/addr\n"


def test_ports_are_numbered_by_pci_slot_whichever_adapters_are_present(tmp_path, capsys):
    # The kernel's order is that of the inode numbers, which a test cannot choose.
    folders = [tmp_path / f"pci/{number}" for number in range(7)]
    for folder in folders:
        folder.mkdir(parents=True)
    functions = [
        ("0000:c1:00.0", "0x020000", "0x15b3", "rocep193s0"),
        ("0000:c2:00.0", "0x020000", "0x8086", "irdma0"),  # another vendor's counts last
        ("0000:c3:00.0", "0x010802", "0x15b3", None),  # not an adapter
        ("0000:81:00.0", "0x020700", "0x15b3", "mlx5_2"),
        ("0000:81:00.1", "0x020700", "0x15b3", "mlx5_3"),  # a virtual function
        ("0000:41:00.0", "0x020700", "0x15b3", None),  # its driver has not got to it
        ("0000:01:00.0", "0x020700", "0x15b3", "mlx5_1"),
    ]
    folders.sort(key=lambda folder: folder.stat().st_ino)
    for folder, (slot, kind, vendor, device) in zip(folders, functions):
        function = folder.rename(folder.with_name(slot))
        (function / "class").write_text(f"{kind}\n")
        (function / "vendor").write_text(f"{vendor}\n")
        if device:
            layer = "Ethernet" if kind == "0x020000" else "InfiniBand"
            add_port(tmp_path, device, 1, "1: DOWN", layer)
            (tmp_path / "sys" / device / "device").symlink_to(function)
    (tmp_path / "pci/0000:81:00.1/physfn").mkdir()
    assert generate.generate("addr", None, ".", verbose=True) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "n7 mlx5_2 1 default",
        "n7-2 mlx5_2 1 default",
        "n7-4 mlx5_1 1 default",
        "n7-6 mlx5_3 1 default",
    ]


def test_no_address_file_is_made_for_localhost(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost.localdomain")
    add_port(tmp_path, "mlx5_0", 1, "4: ACTIVE")
    assert generate.generate("addr", None, ".", verbose=False) == -1
    assert "no host name yet" in capsys.readouterr().err


def test_with_no_adapter_only_the_options_can_be_written(tmp_path, capsys):
    (tmp_path / "addr").write_text("mine")
    assert generate.generate("addr", None, ".", verbose=False) == -1
    assert "no InfiniBand port" in capsys.readouterr().err
    assert (tmp_path / "addr").read_text() == "mine"
    assert generate.generate(None, "opts", ".", verbose=False) == 0
    assert "\nlog_level 0\n" in (tmp_path / "opts").read_text()
    assert capsys.readouterr().out == ""


def test_a_file_that_cannot_be_written(capsys):
    assert generate.generate(None, "sub/opts", ".", verbose=False) == -1
    assert capsys.readouterr().out == (
        "Failed to open option configuration file: No such file or directory\n"
    )


def test_check_finds_problems_in_all_four_files(tmp_path, capsys):
    (tmp_path / "opts").write_text(
        "route_preload opensm_full_v1\nroute_data_file routes\n"
        "addr_preload acm_hosts\naddr_data_file hosts\ntimeout 2s\n"
    )
    (tmp_path / "addr").write_text("a mlx5_0 1\n")
    (tmp_path / "hosts").write_text("\nb nonsense\n")
    (tmp_path / "routes").write_text("Switch 0x1, base LID 1, port 0\n\n0x1 : 99 : 4 : 3\n")
    places = ["opts:5", "addr:1", "hosts:2", "routes:3"]

    assert cli.main(["check", "-Oopts", "-A", "addr"]) == 1
    assert [line.split(": ")[0] for line in capsys.readouterr().out.splitlines()] == places

    assert cli.main(["--json", "check", "-O", "opts", "-A", "addr"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["files"]) == (False, ["opts", "addr", "hosts", "routes"])
    assert [f"{each['file']}:{each['line']}" for each in report["problems"]] == places


def test_check_misses_a_file_that_was_named(capsys):
    assert cli.main(["check", "-O", "absent", "-A", "/dev/null"]) == 1
    assert capsys.readouterr().out == "absent:0: cannot be read: No such file or directory\n"


def test_check_misses_the_folder_of_the_log_and_of_the_lock(tmp_path, capsys):
    (tmp_path / "opts").write_text("log_file absent/log\nlock_file opts/pid\n")
    assert cli.main(["check", "-O", "opts", "-A", "/dev/null"]) == 1
    assert capsys.readouterr().out == (
        "opts:0: the folder of log_file absent/log does not exist\n"
        "opts:0: the folder of lock_file opts/pid does not exist\n"
    )


def test_check_has_help_with_an_example(capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", "--help"])
    assert "example:\n  acme check" in capsys.readouterr().out
