"""Old rows and changes of the SM's configuration, against the real OpenSM: no wrong path lasts."""

import os
import signal

import pytest

import libacm
from libacm import Gid, PathRecord
from libacm.wire import Status
from tests.lab.operate.node import acme, acme_json
from tests.lab_driver import Lab, gid_of, show_logs
from tests.lab_observe import Wire, resolve, wait_for_path
from tests.waiting import wait_for

PASSIVE = [Gid(f"fe80::200:1:0:{number:x}01") for number in range(1, 41)]  # a sample is 32
HOSTS = "host1", "host2", "host3"
GID2, GID3 = Gid(gid_of("host2")), Gid(gid_of("host3"))
# The table comes by `acme cache fetch`. The next is always due, and never comes during a test.
TABLE = "route_prefetch yes\nprefetch_spread 100000000\n"
NO_AUDITS = "route_audit 0\n"
# A loaded machine must not make the SA seem silent, where the test is not about stale answers.
NO_STALE = "serve_stale no\n"


def write_policy(lab, sl):
    levels = (
        f"qos-levels\n qos-level\n  name: default\n  sl: {sl}\n end-qos-level\nend-qos-levels\n"
    )
    (lab.folder / "opensm/qos-policy.conf").write_text(levels)


@pytest.fixture(scope="module")
def subnet():
    with Lab("--hosts", "3", "--passive", str(len(PASSIVE)), "--leaf-size", "10") as lab:
        write_policy(lab, sl=0)
        with (lab.folder / "opensm/opensm.conf").open("a") as file:
            file.write(f"qos TRUE\nqos_policy_file {lab.folder}/opensm/qos-policy.conf\n")
        lab("sm", "restart")
        yield lab


@pytest.fixture
def lab(subnet):
    """With no daemons. Earlier tests may have left other LIDs and another SL."""
    yield subnet
    for host in HOSTS:
        subnet("stop", host)
    show_logs(subnet)
    subnet("sa-ignores", "nothing")


def lids(lab):
    ports = lab.status()
    return {host: ports[host]["lid"] for host in HOSTS}


def move(lab, host, lid=None):
    """With a new SM, which host1's daemon has noticed on return. By default, to an unused LID."""
    lid, packets = lid or max(100, *lids(lab).values()) + 1, Wire(lab)
    lab("lid", host, lid)
    packets.wait("host1", "join")
    return lid


def run(lab, *arguments):
    result = acme(lab, *arguments)
    assert result.returncode == 0, result
    return result


def start_with_table(lab, options=""):
    lab.start_ours("host1", TABLE + options)
    run(lab, "cache", "fetch")


def paths(lab, destinations):
    with libacm.connect(lab.socket("host1"), timeout=60) as acm:
        return [acm.resolve(each) for each in destinations]


def fill_the_sample(lab):
    paths(lab, PASSIVE[:-1])
    packets = Wire(lab)
    paths(lab, PASSIVE[-1:])
    assert packets.sent("host1", "path query") == [], "a route outside the sample was checked"


def hosts_options(lab, **gids):
    file = lab.folder / "hosts.data"
    file.write_text("".join(f"{name} {gid}\n" for name, gid in gids.items()))
    return f"addr_preload acm_hosts\naddr_data_file {file}\n"


def apply(lab, command, options):
    lab.configure("host1", options + "announce no\n")
    run(lab, command)


# Rows from before an event, or from other options.


def test_a_refusal_of_a_lid_with_another_ports_gid_ends_the_stale_answer(lab):
    lab.start_ours("host1")
    both = PathRecord(dlid=lids(lab)["host2"], dgid=GID2)
    assert resolve(lab, "host1", both).dgid == GID2
    move(lab, "host2")
    move(lab, "host3", both.dlid)

    def is_refused():
        try:
            return not resolve(lab, "host1", both)
        except libacm.AcmError as error:
            return error.status == Status.EINVAL  # OpenSM's "invalid request"

    wait_for(is_refused)
    assert is_refused()


@pytest.mark.parametrize("client", ["acme -v", "libacm"])
def test_a_query_that_shows_one_route_to_have_moved_fails_the_sample(lab, client):
    """`acme -v` names the old LID too, so OpenSM only says that its request is invalid."""
    start_with_table(lab)
    lid = lids(lab)["host2"]
    move(lab, "host2")
    move(lab, "host3", lid)
    fill_the_sample(lab)
    if client == "libacm":
        with libacm.connect(lab.socket("host1"), timeout=60) as acm:
            assert acm.query_sa(PathRecord(dgid=GID2)).dlid != lid
    else:
        assert acme(lab, "-f", "g", "-d", str(GID2), "-v").returncode != 0
    wait_for_path(lab, "host1", GID3, dlid=lid)


def test_after_a_failed_fetch_each_route_is_checked(lab):
    start_with_table(lab, "timeout 100\nretries 20\n")
    lab("sa-ignores", "tables")
    lid = move(lab, "host2")
    fill_the_sample(lab)
    assert "no reply" in acme(lab, "cache", "fetch").stderr + lab.log("host1")
    wait_for_path(lab, "host1", GID2, dlid=lid)


@pytest.mark.parametrize("command", ["reload", "restart"])
def test_a_route_file_that_is_older_than_the_event_is_not_trusted(lab, command):
    file = lab.folder / "routes.data"

    def write_routes():
        now = lids(lab)
        rows = "".join(f"{lid:#06x} : 0 : 4 : 3\n" for lid in sorted(now.values()))
        header = 'Channel Adapter 0x{}, base LID {}, "h", port 1\n'
        guids = {host: Gid(gid_of(host)).packed[8:].hex() for host in HOSTS}
        file.write_text("".join(header.format(guids[host], now[host]) + rows for host in HOSTS))

    options = f"{NO_STALE}route_preload opensm_full_v1\nroute_data_file {file}\n"
    write_routes()
    lab.start_ours("host1", options)
    lab.wait_for_log("host1", "preloading 3 routes")
    write_routes()
    lid = move(lab, "host2")
    apply(lab, command, options)
    assert resolve(lab, "host1", GID2).dlid == lid


@pytest.mark.parametrize("command", ["reload", "restart"])
def test_route_timeout_0_ends_the_rows_of_a_table(lab, command):
    start_with_table(lab)
    apply(lab, command, TABLE + NO_AUDITS + "route_timeout 0\n")
    sl = change_the_policy(lab)
    wait_for_path(lab, "host1", GID2, sl=sl)


def test_with_addr_prot_none_the_hosts_file_replaces_what_peers_have_said(lab):
    lab.start_ours("host2", addresses="store ibsim0 1 default\n")
    options = hosts_options(lab, store=GID3)
    lab.start_ours("host1", options)
    resolve(lab, "host2", "host1", "store")
    assert resolve(lab, "host1", "store").dgid == GID2
    apply(lab, "restart", options + "addr_prot none\n")
    assert resolve(lab, "host1", "store").dgid == GID3


@pytest.mark.parametrize("command", ["reload", "restart"])
def test_a_refuted_hosts_line_stays_refuted_when_the_peers_row_has_expired(lab, command):
    options = hosts_options(lab, store=GID3)
    lab.start_ours("host1", options + "addr_timeout 0\n")
    packets = Wire(lab)
    lab.start_ours("host2", addresses="store ibsim0 1 default\n", announce=True)
    packets.wait("host2", "address request", 4)  # it announces each of its addresses

    def has_expired():
        (entry,) = acme_json(lab, "cache", "list", "store")
        return (entry["state"], entry["gid"]) == ("EXPIRED", str(GID2))

    wait_for(has_expired)
    apply(lab, command, options)
    assert resolve(lab, "host1", "store").dgid == GID2


# Changes that raise no event.


def change_the_policy(lab):
    """Have OpenSM read a policy with another SL, which is returned. host1 is told nothing."""

    def true_sl():
        answer = lab.run("host3", "saquery", "-p", "--src-to-dst", f"{lids(lab)['host3']}:1001")
        return int(answer.stdout.partition("sl......")[2].lstrip(".").split()[0], 16)

    sl, joins = true_sl() % 7 + 1, lab.joins("host1")
    write_policy(lab, sl)
    os.kill(int((lab.folder / "pids/opensm").read_text().split()[0]), signal.SIGHUP)
    wait_for(lambda: true_sl() == sl)
    assert lab.joins("host1") == joins
    return sl


def service_levels(lab, destinations=PASSIVE):
    return {path.sl for path in paths(lab, destinations)}


def test_an_audit_of_one_route_finds_a_new_qos_policy_for_all(lab):
    start_with_table(lab, NO_STALE + "route_audit 1\n")
    sl = change_the_policy(lab)
    wait_for_path(lab, "host1", PASSIVE[0], sl=sl)
    assert service_levels(lab) == {sl}
    assert lab.final_log("host1").count("configuration has probably changed") == 1


def test_acme_v_on_one_route_finds_a_new_qos_policy_for_all(lab):
    start_with_table(lab, NO_STALE + NO_AUDITS)
    sl = change_the_policy(lab)
    assert sl not in service_levels(lab)
    assert acme(lab, "-f", "g", "-d", str(PASSIVE[0]), "-v").returncode != 0
    assert service_levels(lab) == {sl}


def test_a_recheck_renews_the_routes_and_keeps_the_hosts_files_entries(lab):
    names = {f"node{number}": gid for number, gid in enumerate(PASSIVE)}
    start_with_table(lab, NO_STALE + NO_AUDITS + hosts_options(lab, **names))
    sl = change_the_policy(lab)
    assert sl not in service_levels(lab, names)
    packets = Wire(lab)
    run(lab, "cache", "recheck")
    assert packets.sent("host1") == [], "under clush, all nodes would send that at once"
    assert service_levels(lab, names) == {sl}
    assert packets.sent("host1", "address request") == []
