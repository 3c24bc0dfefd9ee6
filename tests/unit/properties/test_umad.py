"""The header that the kernel's MAD layer puts before each MAD."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from ibacm.fabric.umad import ENVELOPE, unwrap


@given(st.booleans(), st.binary(min_size=56, max_size=56), st.binary(max_size=256))
def test_a_read_gives_the_kernels_fields_unless_it_is_a_returned_send(failed, rest, mad):
    header = struct.pack("=II", 0, 110 * failed) + rest
    datagram = unwrap(header + mad)
    if failed:
        assert datagram is None
        return
    qpn, lid, path_bits, has_grh, gid = struct.unpack_from(">I4xHxBB3x16s", header, 20)
    assert (datagram.payload, datagram.qpn, datagram.lid) == (mad, qpn, lid)
    assert datagram.path_bits == path_bits
    assert (datagram.gid and datagram.gid.packed) == (gid if has_grh else None)


@given(st.binary(min_size=64, max_size=64))
def test_a_header_survives_a_round_trip(data):
    envelope = ENVELOPE.decode(data)
    assert ENVELOPE.decode(ENVELOPE.encode(envelope)) == envelope
