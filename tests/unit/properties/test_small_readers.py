"""Operands, the daemon's arguments and sysfs: any text gives a value or that reader's own error."""

import contextlib
import io
import socket
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from ib_acme.control import Exit, Failure
from ib_acme.destinations import address_of
from ib_acme.operands import guess
from ibacm import cli
from ibacm.fabric.interface import FabricError
from ibacm.fabric.sysfs import Sysfs
from ibacm.kernel import ipoib
from libacm.addresses import Address, Gid

words = st.integers(0, 0xFFFF)


def write_files(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / str(name)).write_bytes(content)


@given(st.integers(0, 0xFFFF) | st.ip_addresses().map(str).filter(lambda ip: ip[:5] != "fe80:"))
def test_a_bare_number_is_a_lid_and_an_ip_address_is_itself(value):
    assert address_of(guess(str(value))) == Address.of(value)


@given(st.text())
def test_any_operand_is_an_address_or_a_usage_error(text):
    try:
        address = address_of(guess(text))
    except Failure as failure:
        assert failure.status == Exit.USAGE
    else:
        assert address.data and str(address).isprintable()


FLAGS = ["-P", "-D", "-A", "-O", "--systemd", "--simulate", "--port", "--install-files", "3", "0"]


@given(
    st.lists(st.sampled_from(FLAGS) | st.text(st.characters(exclude_characters="-")), max_size=5)
)
def test_the_daemons_arguments_are_consistent_or_refused(argv):
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            arguments = cli._parse(argv)
        except SystemExit as stop:
            assert stop.code == 1 and "usage:" in complaint.getvalue()
            return
    assert arguments.port is None or (arguments.simulate and 0 < arguments.port <= 0xFFFF)
    assert not (arguments.simulate and (arguments.systemd or arguments.options))


@given(st.lists(words, max_size=4), st.none() | st.binary(max_size=8))
def test_a_pkey_table_is_read_or_refused(pkeys, junk):
    files = [b"0x%04x\n" % pkey for pkey in pkeys] + [junk] * (junk is not None)
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root, "infiniband/d/ports/1/pkeys"), dict(enumerate(files)))
        try:
            assert list(Sysfs(root).pkeys("d", 1, len(files)))[: len(pkeys)] == pkeys
        except FabricError:
            assert junk is not None


@given(
    st.binary(min_size=20, max_size=20),
    words,
    st.dictionaries(st.sampled_from(["type", "address", "pkey"]), st.binary(max_size=70)),
)
def test_an_ipoib_interface_is_read_or_left_out(link_address, pkey, damage):
    files = {"type": b"32\n", "address": link_address.hex(":").encode(), "pkey": b"%#x" % pkey}
    with tempfile.TemporaryDirectory() as root, mock.patch.object(ipoib, "SYSFS", Path(root)):
        write_files(Path(root, "lo"), {**files, **damage})
        interface = ipoib.read_interface(socket.if_nametoindex("lo"))
    if not damage and link_address[4] not in (0, 0xFF):
        assert (interface.gid, interface.pkey & 0x7FFF) == (Gid(link_address[4:]), pkey & 0x7FFF)
    elif interface:
        assert len(interface.gid.packed) == 16
