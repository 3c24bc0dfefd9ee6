"""`route_prefetch` against the real OpenSM, with 1,000 ports that run nothing."""

import pytest

import libacm
from libacm import Gid, PathRecord
from tests.lab_driver import OUR_ACME, Lab, gid_of
from tests.lab_observe import Wire, resolve
from tests.waiting import wait_for

PORTS = 1000
GIDS = [Gid(f"fe80::200:1:{n >> 8:x}:{n & 0xFF:x}01") for n in range(1, PORTS + 1)]
PREFETCH = "route_prefetch yes\nprefetch_spread 0\n"
FETCHED = "fetched a table"

# SL 3 to the first passive port, and SL 5 for one QoS class.
QOS_POLICY = """\
port-groups
  port-group
    name: first
    port-guid: 0x0200000100000101
  end-port-group
end-port-groups
qos-levels
  qos-level
    name: default
    sl: 1
  end-qos-level
  qos-level
    name: near
    sl: 3
    mtu-limit: 3
  end-qos-level
  qos-level
    name: storage
    sl: 5
  end-qos-level
end-qos-levels
qos-match-rules
  qos-match-rule
    qos-class: 7
    qos-level-name: storage
  end-qos-match-rule
  qos-match-rule
    destination: first
    qos-level-name: near
  end-qos-match-rule
end-qos-match-rules
"""


@pytest.fixture(scope="module")
def shared_lab():
    with Lab("--passive", str(PORTS)) as lab:
        yield lab


@pytest.fixture
def large(shared_lab):
    """Shared, as a sweep takes seconds. A test may leave the hosts at other LIDs."""
    shared_lab("sm", "start")
    yield shared_lab
    print(shared_lab.final_log("host1"))


def restart_sm(lab, options):
    with (lab.folder / "opensm/opensm.conf").open("a") as file:
        file.write(options)
    lab("sm", "restart")


def start(lab, options="", **keywords):
    lab.start_ours("host1", PREFETCH + options, **keywords)
    return lab.wait_for_log("host1", FETCHED)


def fetch(lab):
    return lab.run("host1", OUR_ACME, "cache", "fetch", check=False)


def single_query(destination, slid, pkey):
    """As the daemon asks when it has no table."""
    wanted = {"dgid" if isinstance(destination, Gid) else "dlid": destination}
    return PathRecord(sgid=gid_of("host1"), slid=slid, pkey=pkey, **wanted)


def served_from_the_table(lab, destinations, pkey=0xFFFF):
    """Their paths, which must have cost no packet and equal the SA's own answers."""
    packets = Wire(lab)
    with libacm.connect(lab.socket("host1"), timeout=60) as acm:
        paths = [acm.resolve(each) for each in destinations]
        assert packets.sent("host1", "path query") == []
        singly = [acm.query_sa(single_query(each, paths[0].slid, pkey)) for each in destinations]
    replies = {each["payload"][56:120] for each in packets.sent("sm", "path reply")}
    assert list(map(bytes, paths)) == list(map(bytes, singly))
    assert replies == set(map(bytes, paths))
    return paths


def queries_for(lab, *destinations):
    """Their paths, and how many queries those took, retries apart."""
    packets = Wire(lab)
    with libacm.connect(lab.socket("host1"), timeout=60) as acm:
        paths = [acm.resolve(each) for each in destinations]
    return paths, len({each["payload"][56:] for each in packets.sent("host1", "path query")})


def test_one_query_gives_every_path_by_gid_and_by_lid(large):
    packets = Wire(large)
    start(large)
    paths = served_from_the_table(large, [*GIDS, *range(1001, 1001 + PORTS, 10)])
    assert [path.dlid for path in paths[:PORTS]] == list(range(1001, 1001 + PORTS))
    assert len(packets.sent("host1", "path table")) == 1


def test_a_qos_policy_and_an_lmc_hold(make_lab):
    large = make_lab("--passive", str(PORTS), "--leaf-size", "12")
    policy = large.folder / "opensm/qos-policy.conf"
    policy.write_text(QOS_POLICY)
    restart_sm(large, f"lmc 2\nqos TRUE\nqos_policy_file {policy}\n")
    start(large)
    near, far, *_ = served_from_the_table(large, GIDS[:100])
    assert [(path.sl, path.mtu, path.dlid % 4) for path in (near, far)] == [(3, 3, 0), (1, 4, 0)]
    served_from_the_table(large, [near.dlid, far.dlid])
    (other_lid, storage), queries = queries_for(
        large, far.dlid + 1, PathRecord(dgid=GIDS[200], qos_class=7)
    )
    assert (other_lid.dlid, other_lid.dgid, storage.sl, queries) == (far.dlid + 1, far.dgid, 5, 2)


def test_a_limited_member_gets_the_full_members_and_no_path_to_the_others(make_lab):
    lab = make_lab("--passive", str(PORTS), "--partition", "0x7fff=host2")
    assert "2 routes" in start(lab, groups=0)
    served_from_the_table(lab, [Gid(gid_of("host2")), 1], pkey=0x7FFF)
    with pytest.raises(libacm.NoPath):
        resolve(lab, "host1", GIDS[0])


def test_a_new_sm_is_asked_for_32_routes_and_later_for_a_table(large):
    large.start_ours("host1", "route_prefetch yes\nprefetch_spread 100000000\nserve_stale yes\n")
    assert fetch(large).returncode == 0
    packets = Wire(large)
    large("sm", "restart")
    packets.wait("host1", "join")
    paths, queries = queries_for(large, *GIDS)
    assert [path.dgid for path in paths] == GIDS
    assert queries == 32
    assert packets.sent("host1", "path table") == []

    large.configure("host1", PREFETCH)
    large.run("host1", OUR_ACME, "reload")
    wait_for(lambda: large.log("host1").count(FETCHED) == 2)
    served_from_the_table(large, GIDS[::10])


def test_an_sm_that_is_away_leaves_the_old_table_in(large):
    start(large, "timeout 100\nretries 0\n")
    large("sm", "stop")
    assert fetch(large).returncode != 0
    line = large.wait_for_log("host1", "could not fetch")
    assert "down or overloaded" in line and "sa_enhanced_trust_model" in line
    assert queries_for(large, *GIDS)[1] == 0

    large("lid", "host2", 50)  # with a new SM
    wait_for(lambda: large.log("host1").count(FETCHED) >= 2)
    assert queries_for(large, Gid(gid_of("host2")))[0][0].dlid == 50


def test_auto_reads_the_subnets_size_from_the_sa(large):
    large.start_ours("host1", "route_prefetch yes\n")
    large.wait_for_log("host1", "the subnet has up to 2000 ports")


def test_with_addr_prot_none_it_needs_no_pyverbs_and_sends_no_multicast(large, tmp_path):
    (tmp_path / "pyverbs.py").write_text("raise ImportError('hidden')")
    hosts = tmp_path / "hosts"
    hosts.write_text(f"node0007 {GIDS[6]}\n")
    options = f"addr_prot none\naddr_preload acm_hosts\naddr_data_file {hosts}\n"
    packets = Wire(large)
    start(large, options, groups=0, wrapper=("env", f"PYTHONPATH={tmp_path}"))
    assert resolve(large, "host1", "node0007", "host1").dlid == 1007
    (query,) = packets.sent("host1")
    assert (query["src_qp"], query["payload"][3]) == (1, 0x12)
    served_from_the_table(large, GIDS[::10])

    large("lid", "host1", 60)
    wait_for(lambda: large.log("host1").count(FETCHED) >= 2)
    assert resolve(large, "host1", "node0007", "host1").slid == 60
    assert all(each["dlid"] == 1 and each["src_qp"] == 1 for each in packets.sent("host1"))
