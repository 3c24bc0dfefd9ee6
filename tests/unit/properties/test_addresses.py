"""LIDs, GIDs and addresses, from any text or bytes."""

import contextlib
import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libacm.addresses import Address, AddressType, Gid, Lid, printable

fields = st.binary(min_size=64, max_size=64)


@given(st.integers(-10, 0x10010), st.sampled_from([int, str, hex]))
def test_a_lid_has_16_bits_however_it_is_spelt(number, spell):
    if 0 <= number <= 0xFFFF:
        assert Lid(spell(number)) == number
    else:
        with pytest.raises(ValueError):
            Lid(spell(number))


@given(st.text() | st.text("0123456789abcdefxX:._- "), st.sampled_from([Lid, Gid]))
def test_any_text_is_refused_or_reads_back_from_its_spelling(text, kind):
    with contextlib.suppress(ValueError):
        value = kind(text)
        assert kind(str(value)) == value


@given(st.binary(min_size=16, max_size=16))
def test_a_gid_is_the_same_from_bytes_and_from_longhand(packed):
    gid = Gid(packed)
    assert gid == Gid(ipaddress.IPv6Address(packed).exploded.upper())
    assert bytes(gid) == packed


@given(st.integers(0, 7), fields, fields)
def test_only_the_significant_bytes_of_a_field_count(kind, field, junk):
    if kind not in range(1, 6):
        with pytest.raises(ValueError):
            Address.from_wire(kind, field)
        return
    size = {1: (field + b"\0").index(0), 2: 4, 3: 16, 4: 16, 5: 2}[kind]
    address = Address.from_wire(kind, field)
    assert address.data == field[:size]
    assert address == Address.from_wire(kind, (field[:size] + b"\0" + junk)[:64])
    assert (address == Address.from_wire(kind, field.swapcase())) == (
        kind == AddressType.NAME or field[:size] == field[:size].swapcase()
    )
    assert str(address).isprintable()


@given(st.text() | st.ip_addresses().map(str))
def test_any_text_is_refused_or_survives_the_wire(text):
    try:
        address = Address.of(text)
    except ValueError:
        assert "\0" in text or not 0 < len(text.encode()) <= 64
    else:
        assert Address.from_wire(address.type, address.data.ljust(64, b"\0")) == address
        if address.is_ip:
            assert address.data == ipaddress.ip_address(text).packed


@given(st.text() | st.binary())
def test_anything_can_be_made_printable(text):
    shown = printable(text)
    assert shown.isprintable()
    assert printable(shown) == shown
