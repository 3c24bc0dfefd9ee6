"""The parts of the real back end that need no adapter."""

import subprocess
import sys

import pytest

from ibacm.fabric.interface import FabricError
from ibacm.fabric.rates import rate_code
from ibacm.fabric.sysfs import Sysfs
from ibacm.fabric.umad import MadChannel
from ibacm.fabric.umad_device import UmadDevice, _PortAttributes
from ibacm.fabric.verbs_native import ListedDevice
from libacm.path import RATE_GBPS

X1, X4, X8, X12, X2 = 1, 2, 4, 8, 16
SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR, XDR = (1 << bit for bit in range(9))


@pytest.mark.parametrize(
    ("width", "speed", "gbps"),
    [
        (X1, SDR, 2.5),
        (X4, DDR, 20),
        (X4, QDR, 40),
        (X4, FDR10, 40),
        (X2, FDR, 28),
        (X12, FDR, 168),
        (X4, EDR, 100),
        (X2, HDR, 100),
        (X4, NDR, 400),
        (X4, XDR, 800),
        (X12, XDR, 1200),  # faster than any code
    ],
)
def test_a_link_has_the_rate_of_its_lanes(width, speed, gbps):
    assert RATE_GBPS[rate_code(width, speed)] == gbps


def test_every_rate_belongs_to_some_link():
    codes = {rate_code(1 << width, 1 << speed) for width in range(5) for speed in range(9)}
    assert codes == set(RATE_GBPS)


@pytest.mark.parametrize(("width", "speed"), [(0, 0), (X4, 0), (3, EDR), (X4, 1 << 20)])
def test_an_unknown_link_has_no_rate(width, speed):
    assert rate_code(width, speed) == 0


@pytest.fixture
def sysfs(tmp_path):
    files = {
        "infiniband_verbs/uverbs0/ibdev": "ibp59s0",
        "infiniband_mad/umad0/port": "1",  # being removed
        "infiniband_mad/umad1/ibdev": "ibp59s0",
        "infiniband_mad/umad1/port": "1",
        "infiniband_mad/umad2/ibdev": "ibp59s0",
        "infiniband_mad/umad2/port": "2",
        "infiniband/ibp59s0/ports/2/pkeys/0": "0x7fff",
        "infiniband/ibp59s0/ports/2/pkeys/1": "0x0000",
        "infiniband/ibp59s0/ports/2/pkeys/2": "0x8001",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return Sysfs(tmp_path)


def test_a_device_goes_by_its_present_name(sysfs):
    assert sysfs.device_name("uverbs0", "mlx5_0") == "ibp59s0"
    assert sysfs.device_name("uverbs1", "mlx5_1") == "mlx5_1"


def test_the_pkey_table_keeps_its_holes(sysfs):
    assert sysfs.pkeys("ibp59s0", 2, 3) == (0x7FFF, 0, 0x8001)
    with pytest.raises(FabricError, match="P_Keys of ibp59s0 port 1"):
        sysfs.pkeys("ibp59s0", 1, 3)


def test_each_port_has_its_own_umad_node(sysfs):
    assert sysfs.umad_node("ibp59s0", 2) == "/dev/infiniband/umad2"
    with pytest.raises(FabricError, match="modprobe ib_umad"):
        sysfs.umad_node("mlx5_1", 1)


@pytest.mark.parametrize("exists", [False, True])
def test_a_node_that_is_no_umad_device_is_named(tmp_path, exists):
    node = tmp_path / "umad0"
    if exists:
        node.touch()
    with pytest.raises(FabricError, match=f"cannot open {node}: "):
        MadChannel(str(node), 0, 1)


def pyverbs_error(setup):
    program = f"""
import pathlib, sys, types
from ibacm.fabric import pyverbs_loader, verbs
{setup}
try:
    verbs.VerbsFabric()
except pyverbs_loader.PyverbsUnavailable as error:
    print(error)
"""
    (line,) = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "`addr_prot none`" in line
    assert "--simulate" in line
    return line


OURS = sys.version_info.minor


@pytest.mark.parametrize(
    ("folder", "tag", "advice"),
    [
        ("share", "", "install the package python3-pyverbs"),
        ("lib64/python3.6/site-packages", "36m", f"for Python 3.6, and this is 3.{OURS}: build"),
        ("lib/python3/dist-packages", "399", "run ibacm with Python 3.99"),
        ("lib/python3/dist-packages", f"3{OURS}", "--system-site-packages"),
    ],
)
def test_without_pyverbs_one_line_says_what_to_do(tmp_path, folder, tag, advice):
    module = tmp_path / folder / f"pyverbs/device.cpython-{tag}-x86_64-linux-gnu.so"
    module.parent.mkdir(parents=True)
    module.touch()
    setup = f"sys.modules['pyverbs'] = None; pyverbs_loader._SYSTEM = pathlib.Path('{tmp_path}')"
    assert advice in pyverbs_error(setup)


def test_a_pyverbs_that_is_too_old_is_named():
    setup = "sys.modules['pyverbs.device'] = types.SimpleNamespace(Context=object)"
    assert "older than version 32" in pyverbs_error(setup)


@pytest.mark.parametrize(
    ("text", "gbps"), [("400 Gb/sec (4X NDR)", 400), ("800 Gb/sec (4X XDR)", 800)]
)
def test_an_xdr_link_is_told_from_the_ndr_that_verbs_report(sysfs, tmp_path, text, gbps):
    class Adapter(UmadDevice):
        def _open(self, library):
            self._context = object()

        def _query_port(self, port):
            return _PortAttributes(state=4, link_layer=1, active_width=X4, active_speed=NDR)

    (tmp_path / "infiniband/ibp59s0/ports/2/rate").write_text(f"{text}\n")
    adapter = Adapter(None, sysfs, ListedDevice("ibp59s0", "uverbs0", 0))
    assert RATE_GBPS[adapter.read_port(2).rate] == gbps
