"""A table is used only if all of it is sound."""

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibacm.mad.tables import (
    NODE_RECORD,
    NodeRecord,
    node_table_query,
    path_table_query,
    read_nodes,
    read_paths,
    table_reply,
)
from libacm.addresses import Gid
from libacm.path import PathRecord

GID = Gid("fe80::1")
QUERY = path_table_query(GID, 0xFFFF)
PATHS = [PathRecord(dgid=f"fe80::{n}", sgid=GID, dlid=n, pkey=0xFFFF) for n in range(1, 10)]
REPLY = table_reply(QUERY, list(map(bytes, PATHS)))


def with_row(**changes):
    paths = [*PATHS[:4], attrs.evolve(PATHS[4], **changes), *PATHS[5:]]
    return table_reply(QUERY, list(map(bytes, paths)))


def with_byte(offset, value):
    return REPLY[:offset] + bytes([value]) + REPLY[offset + 1 :]


def test_the_path_query_names_its_source_and_asks_for_one_path_to_each_port():
    assert (QUERY.method, QUERY.attribute, QUERY.mask, QUERY.sm_key) == (0x12, 0x35, 0x3808, 0)
    assert QUERY.record == bytes(24) + GID.packed + bytes(9) + b"\x81\xff\xff" + bytes(12)


@pytest.mark.parametrize("changes", [{}, {"pkey": 0x7FFF}, {"dlid": 0x100}, {"dlid": 0xBFFF}])
def test_a_sound_table_gives_its_records(changes):
    reply = with_row(**changes)
    assert read_paths(reply, GID, 0xFFFF) == reply[56:]


def test_a_table_cut_anywhere_is_refused():
    for length in range(len(REPLY)):
        with pytest.raises(ValueError, match=r"cut short|empty"):
            read_paths(REPLY[:length], GID, 0xFFFF)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (table_reply(QUERY, []), "is empty"),
        (table_reply(QUERY, [], 0x0100), 'refused with "no resources"'),
        (table_reply(QUERY, [], 1), 'refused with "busy"'),
        (table_reply(QUERY, [], 0x0C), "refused with status 0x000c"),
        (with_byte(2, 1), "unknown class or version"),
        (with_byte(3, 0x81), "another query"),
        (with_byte(17, 0x11), "another query"),
        (with_byte(26, 0), "without RMPP"),
        (with_byte(45, 9), "records of 72 bytes"),
        (with_row(sgid="fe80::2"), "from another port"),
        (with_row(sgid="fe81::1"), "from another port"),
        (with_row(pkey=0xFFFE), "another partition"),
        (with_row(pkey=0x80FF), "another partition"),
        (with_row(dlid=0), "not a unicast LID"),
        (with_row(dlid=0xC000), "not a unicast LID"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_cause(reply, cause):
    with pytest.raises(ValueError, match=cause):
        read_paths(reply, GID, 0xFFFF)


@pytest.mark.parametrize("node", [NodeRecord(node_type=2, port_guid=1), NodeRecord(port_guid=0)])
def test_a_table_of_adapters_has_nothing_else(node):
    with pytest.raises(ValueError, match="not an adapter's port"):
        read_nodes(table_reply(node_table_query(), [NODE_RECORD.encode(node)]))


@given(st.integers(0, len(REPLY) - 1), st.integers(0, 255))
def test_whatever_is_accepted_has_only_paths_from_our_port(offset, value):
    try:
        records = read_paths(with_byte(offset, value), GID, 0xFFFF)
    except ValueError:
        return
    paths = [PathRecord.from_bytes(records[at : at + 64]) for at in range(0, len(records), 64)]
    assert len(paths) == len(PATHS)
    assert all(path.sgid == GID and 0 < path.dlid < 0xC000 for path in paths)
