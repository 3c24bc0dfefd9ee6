"""Endpoints in less usual set-ups: loopback, limited membership and missing privileges."""

import pytest

import libacm
from libacm import Gid, Lid
from tests.lab_driver import WITHOUT_NET_RAW, gid_of
from tests.lab_observe import Wire, outcome, resolve

IMPATIENT = "timeout 1500\nretries 0\n"


@pytest.mark.parametrize("loopback_prot", ["local", "none"])
def test_our_own_addresses_resolve_as_they_do_in_c(lab, loopback_prot):
    paths, queries = {}, {}
    for start in lab.start_c, lab.start_ours:
        start("host1", f"loopback_prot {loopback_prot}\n")
        wire = Wire(lab)
        own = "host1", "192.0.2.1", "2001:db8::1"
        paths[start] = [resolve(lab, "host1", address, address) for address in own]
        queries[start] = len(wire.sent("host1", "path query"))
    assert paths[lab.start_ours] == paths[lab.start_c]
    assert {(path.slid, path.dlid) for path in paths[lab.start_ours]} == {(11, 11)}
    assert bool(queries[lab.start_ours]) == (loopback_prot == "none")


@pytest.mark.parametrize("transport", ["verbs", "umad"])
def test_a_limited_member_reaches_full_members_and_no_others(make_lab, transport):
    members = "0x8002=host1:limited,host2,host3:limited"
    lab = make_lab("--hosts", "3", "--partition", members, "--partition", "0x7fff=host2")
    lab.start_ours("host1", f"{IMPATIENT}sa_transport {transport}\n", "blue1 ibsim0 1 8002\n")
    lab.start_c("host2", addresses="blue2 ibsim0 1 8002\n")
    lab.start_ours("host3", addresses="blue3 ibsim0 1 0002\n")
    wire = Wire(lab)

    path = resolve(lab, "host1", "blue2", "blue1")
    assert (path.dlid, path.pkey & 0x7FFF) == (12, 2)
    assert resolve(lab, "host1", "host2", "host1").dlid == 12
    for pkey in 0x0002, 0x8002:
        assert resolve(lab, "host1", libacm.PathRecord(dlid=12, pkey=pkey)).pkey == path.pkey
    assert resolve(lab, "host2", "blue3", "blue2").dlid == 13
    assert outcome(lab, "host1", "blue3", "blue1") is libacm.ResolveTimeout
    assert outcome(lab, "host1", libacm.PathRecord(dlid=13, pkey=0x8002)) is libacm.NoPath
    assert {query["pkey"] for query in wire.sent("host1", "path query")} == {0x7FFF}


def test_without_cap_net_raw_all_but_address_lookups_work(lab):
    lab.start_c("host2")
    lab.path("host1", "etc/ibacm_hosts.data").write_text(f"listed {gid_of('host3')}\n")
    wire = Wire(lab)
    lab.start_ours("host1", "addr_preload acm_hosts\n", groups=0, wrapper=WITHOUT_NET_RAW)

    assert resolve(lab, "host1", Lid(12)).dgid == gid_of("host2")
    assert resolve(lab, "host1", Gid(gid_of("host4"))).dlid == 14
    assert resolve(lab, "host1", "listed").dlid == 13
    assert outcome(lab, "host1", "host2") is libacm.NoPath  # refused, not timed out
    assert {packet["src_qp"] for packet in wire.sent("host1")} == {1}
    assert "CAP_NET_RAW" in lab.final_log("host1")
