"""`Routes` against a dict of routes: packed or not, a route reads as it was put."""

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from ibacm.cache import routes as routes_module
from ibacm.cache.keys import PLAIN, PathParameters
from ibacm.cache.routes import LINK_LOCAL, ORIGINS, Route, Routes, split_path
from ibacm.cache.state import NEVER, VALID, Origin, State
from libacm.addresses import Gid
from libacm.path import PathRecord

PREFIX, BEHIND_ROUTER = bytes.fromhex("fec0000000000001"), bytes.fromhex("fec0000000000002")
# Their order differs by byte order, and one GUID is in both subnets.
GUIDS = [number.to_bytes(8, "big") for number in (1, 1 << 56, 0x0100, (1 << 64) - 1)]
GIDS = [PREFIX + guid for guid in GUIDS] + [BEHIND_ROUTER + GUIDS[0]]
LIDS = [2, 3, 4, 5, 300]
PARAMETERS = [PLAIN, PathParameters(qos_class=3)]
TEMPLATES = [b"", *(split_path(bytes(PathRecord(sl=sl)))[2] for sl in (0, 1))]

any_route = st.builds(
    Route,
    gid=st.sampled_from(GIDS),
    lid=st.sampled_from(LIDS),
    template=st.sampled_from(TEMPLATES),
    origin=st.sampled_from(ORIGINS),
    state=st.sampled_from(list(State)),
    sequence=st.sampled_from([0, 7, 2**63 - 1]),
    heard=st.sampled_from([0, 9]),
    learnt=st.just(1.5),
    expires=st.sampled_from([60.25, NEVER]),
    parameters=st.sampled_from([PLAIN, *PARAMETERS]),
    is_for_lid=st.sampled_from([False, False, False, True]),
)


def values(found):
    """Routes compare by identity, and a packed one is made anew at each read."""
    return sorted(repr(each) for each in found if each)


def plain(number, **fields):
    gid = PREFIX + number.to_bytes(8, "big")
    route = Route(gid, number, TEMPLATES[1], Origin.SA, VALID, 1, 1, 0.0, NEVER)
    return attrs.evolve(route, **fields)


def compare(table, model):
    everything = list(model.values())
    assert len(table) == len(model) and values(table) == values(everything)
    for gid in GIDS:
        to_port = [each for each in everything if each.gid == gid]
        spellings = [gid, LINK_LOCAL + gid[8:]] if gid[:8] == PREFIX else [gid]
        for spelling in spellings:
            assert values(table.to_port(spelling)) == values(to_port)
            for parameters in PARAMETERS:
                wanted = [r for r in to_port if r.parameters == parameters and not r.is_for_lid]
                assert values([table.by_gid(spelling, parameters)]) == values(wanted)
    for lid in LIDS:
        compare_lid(table, everything, lid)


def compare_lid(table, everything, lid):
    ours = [each for each in everything if each.gid[:8] == PREFIX or each.is_for_lid]
    here = [each for each in ours if table.base(each.lid) == table.base(lid)]
    ports = [each for each in here if each.parameters == PLAIN and not each.is_for_lid]
    assert values(table.at_lid(lid)) == values(here)
    assert values(table.ports_at(lid)) == values(ports)
    owners = [each.gid for each in ports if each.lid == lid]
    for parameters in PARAMETERS:
        fitting = [each for each in here if (each.lid, each.parameters) == (lid, parameters)]
        for_lid = [each for each in fitting if each.is_for_lid]
        of_only_owner = [each for each in fitting if [each.gid] == owners]
        assert values([table.by_lid(lid, parameters)]) == values(for_lid or of_only_owner)


@settings(max_examples=60)
@given(
    lmc=st.sampled_from([0, 1]),
    clock_offset=st.sampled_from([0.0, 1000.5]),
    steps=st.lists(st.tuples(st.sampled_from(["put", "put", "remove"]), any_route), max_size=25),
)
def test_every_way_of_reading_agrees_with_a_dict(lmc, clock_offset, steps):
    table, model = Routes(PREFIX, lmc, limit=100), {}
    table.clock_offset = clock_offset
    for action, route in steps:
        if action == "put":
            assert not table.put(route)
            model[route.key] = attrs.evolve(route)
        else:
            table.remove(route)
            model.pop(route.key, None)
        compare(table, model)


@given(lids=st.permutations(LIDS))
def test_packed_rows_are_taken_whole(lids):
    table, copy = Routes(PREFIX, 0, limit=0), Routes(PREFIX, 0, limit=0)
    model = {}
    for guid, lid, template in zip(GUIDS, lids, TEMPLATES * 2):
        route = plain(lid, gid=PREFIX + guid, template=template)
        table.put(route)
        model[route.key] = route
    copy.fill(table.rows.copy(), list(table.templates))
    compare(copy, model)


def test_a_route_gives_back_the_record_that_it_was_made_from():
    record = bytes(PathRecord(dgid=Gid(GIDS[1]), sgid=Gid(GIDS[0]), dlid=300, slid=2, sl=5, mtu=4))
    gid, lid, template = split_path(record)
    assert plain(lid, gid=gid, template=template).path == record


def test_the_limit_evicts_no_packed_route_nor_one_that_a_client_uses():
    table = Routes(PREFIX, 0, limit=2)
    packed = [plain(number) for number in range(1, 9)]
    classed = [plain(number, parameters=PARAMETERS[1]) for number in range(1, 6)]
    assert not any(table.put(each) for each in [*packed, classed[0]])
    table.keep(classed[0])
    assert [table.put(each) for each in classed[1:]] == [False, False, True, True]
    assert values(table) == values([*packed, classed[0], *classed[3:]])
    assert values(table.at_lid(2)) == values(table.to_port(packed[1].gid)) == values([packed[1]])


def test_routes_beyond_the_last_template_are_kept_as_objects(monkeypatch):
    monkeypatch.setattr(routes_module, "_MOST_TEMPLATES", 2)
    table = Routes(PREFIX, 0, limit=10)
    wanted = [plain(1, template=TEMPLATES[2]), plain(2, template=TEMPLATES[2])]
    for route in plain(1), *wanted:
        table.put(route)
    assert len(table.templates) == 2
    assert values(table) == values(map(table.by_lid, (1, 2))) == values(wanted)


def test_the_table_may_change_while_it_is_read():
    table = Routes(PREFIX, 0, limit=10)
    for number in range(1, 5):
        table.put(plain(number))
    seen = []
    for route in table:
        seen.append(route.lid)
        table.remove(plain(route.lid + 1))
    assert seen == [1, 3]
