"""Operands, arguments, systemd's variables and sysfs: any text gives a value or a clear error."""

import contextlib
import io
import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from ib_acme.control import Exit, Failure
from ib_acme.hosts.destinations import address_of
from ib_acme.hosts.operands import guess
from ibacm import cli
from ibacm.fabric.interface import FabricError
from ibacm.fabric.sysfs import Sysfs
from ibacm.kernel import ipoib
from ibacm.service import descriptors
from ibacm.service.errors import ServiceError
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


@contextlib.contextmanager
def passed_by_systemd(listening, count):
    """Yields the first descriptor. The test runner has those that systemd would use."""
    first = max(map(int, os.listdir("/proc/self/fd"))) + 10
    with contextlib.ExitStack() as stack:
        for descriptor, listens in enumerate(listening, first):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.bind("")
                if listens:
                    sock.listen()
                os.dup2(sock.fileno(), descriptor)
        stack.callback(os.closerange, first, first + len(listening))
        stack.enter_context(mock.patch.object(descriptors, "_FIRST_FROM_SYSTEMD", first))
        variables = {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": count}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        yield first


@given(
    st.lists(st.booleans(), max_size=3),
    st.integers(-1, 4).map(str) | st.text(st.characters(codec="utf-8", exclude_characters="\0")),
)
@example([True], "9" * 5000)
def test_systemds_listeners_are_all_taken_or_refused(listening, count):
    usable = {str(number): all(listening[:number]) for number in range(len(listening) + 1)}
    with passed_by_systemd(listening, count) as first:
        try:
            passed = descriptors.inherit(under_systemd=True)[descriptors.Role.UNIT]
            taken = [sock.detach() for sock in descriptors.sort_unit_sockets(passed)[0]]
        except ServiceError as error:
            assert not usable.get(count) and str(error).isprintable()
        else:
            assert taken == list(range(first, first + int(count or 0)))
            assert all(listening[: len(taken)])
        assert "LISTEN_FDS" not in os.environ  # or a child would take them for its own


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
