"""Changes that could leave a wrong path in the cache, and what one peer costs the SA."""

import json
from contextlib import ExitStack
from random import Random

import pytest

import libacm
from libacm import Gid, Lid, PathRecord
from tests import large_subnet as subnet
from tests import messages
from tests.lab_driver import OUR_ACME, OUR_IBACM, gid_of, lid_of
from tests.lab_observe import Wire, counters, outcome, resolve, wait_for_path
from tests.waiting import wait_for

# A new OpenSM ignores joins until its first sweep is over, and C tries only `retries` more times.
C_OPTIONS = "timeout 500\nretries 20\n"
# With a fixed depth the daemon never repeats a query early, so queries can be counted.
EXACT_QUERIES = "sa_depth 1\ntimeout 20000\n"
GID2, GID3 = Gid(gid_of("host2")), Gid(gid_of("host3"))


@pytest.fixture
def lab(make_lab):
    """Three hosts, in the default partition only."""
    return make_lab("--hosts", "3")


def address_lines(names):
    return "".join(f"{name} ibsim0 1 default\n" for name in names)


def ask_together(lab, names):
    """host1's replies, in the order of the names."""
    requests = [messages.lookup(name, tid=tid) for tid, name in enumerate(names)]
    with messages.connect(lab.socket("host1")) as client:
        return sorted(messages.exchange(client, *requests), key=lambda reply: reply.tid)


def lids(replies):
    """None for an error."""
    return [None if reply.status else reply.path.dlid for reply in replies]


def acme(lab, host, *arguments):
    return lab.run(host, OUR_ACME, *arguments, check=False)


def stale_answers(lab):
    return json.loads(acme(lab, "host1", "status", "--json").stdout)["stale_answers"]


def route_options(lab, service_levels):
    """Write a route file for hosts 1 to 3. `service_levels` has those pairs whose SL is not 0."""
    hosts, text = ["host1", "host2", "host3"], ""
    for source in hosts:
        guid = Gid(gid_of(source)).packed[8:].hex()
        text += f'Channel Adapter 0x{guid}, base LID {lid_of(source)}, "{source}", port 1\n'
        text += "# LID  : SL : MTU : RATE\n"
        for target in hosts:
            sl = service_levels.get(frozenset([source, target]), 0)
            text += f"0x{lid_of(target):04X} : {sl}  : 4   : 3\n"
    file = lab.folder / "routes.data"
    file.write_text(text)
    return f"route_preload opensm_full_v1\nroute_data_file {file}\n"


def ask_sa(lab, host, **fields):
    with libacm.connect(lab.socket(host), timeout=60) as acm:
        try:
            return acm.query_sa(PathRecord(**fields))
        except libacm.NoPath:
            return libacm.NoPath


# One route for each peer.


def test_a_peer_costs_one_sa_query_in_every_form_and_order(lab):
    names = [f"alias{number}" for number in range(20)]
    forms = [GID2, Lid(12), "192.0.2.2", *names]
    lab.start_c("host2", addresses=address_lines(names))
    for seed, first in enumerate(forms[:4]):
        others = [form for form in forms if form != first]
        Random(seed).shuffle(others)
        lab.start_ours("host1", EXACT_QUERIES)
        wire = Wire(lab)
        paths = {resolve(lab, "host1", form) for form in [first, *others]}
        assert len(wire.sent("host1", "path query")) == 1, first
        counted = counters(lab, "host1")
        assert (counted.route_query, counted.route_cache) == (1, len(others))
        assert paths == {ask_sa(lab, "host1", dgid=GID2)}

    lab.start_ours("host1", EXACT_QUERIES)
    wire = Wire(lab)
    assert lids(ask_together(lab, forms[2:])) == [12] * 21
    assert len(wire.sent("host1", "path query")) == 1


def test_a_route_file_serves_names_and_ips_without_a_hosts_file(lab):
    lab.start_c("host2")
    lab.start_ours("host1", route_options(lab, {}))
    lab.wait_for_log("host1", "routes")
    wire = Wire(lab)
    paths = {resolve(lab, "host1", form) for form in ("192.0.2.2", "host2", "2001:db8::2")}
    assert wire.sent("host1", "path query") == []
    assert [(path.dgid, path.dlid) for path in paths] == [(GID2, 12)]


# Names that move.


@pytest.mark.parametrize("serve_stale", ["yes", "no"])
@pytest.mark.parametrize(("moved", "absent"), [(20, 3000), (300, 0)], ids=["flood", "many"])
def test_a_check_that_waits_in_the_queue_confirms_nothing(lab, moved, absent, serve_stale):
    """The owners are C daemons, which announce nothing."""
    names = [f"moved{number}" for number in range(moved)]
    lab.start_c("host2", C_OPTIONS, address_lines(names))
    lab.start_ours("host1", f"serve_stale {serve_stale}\nnegative_timeout 1\nretries 1\n")
    wait_for(lambda: lids(ask_together(lab, names)) == [12] * moved)
    lab.start_c("host2", C_OPTIONS)
    lab.start_c("host3", C_OPTIONS, address_lines(names))
    lab("sm", "restart")
    lab.wait_for_joins(host1=2, host2=2, host3=2)

    answers = []

    def all_lead_to_host3():
        answers.extend(lids(ask_together(lab, names)))
        return answers[-moved:] == [13] * moved

    flood = [messages.lookup(f"absent{number}") for number in range(absent)]
    with ExitStack() as clients:

        def send(requests):
            client = clients.enter_context(messages.connect(lab.socket("host1")))
            expected = counters(lab, "host1").resolve + len(requests)
            client.sendall(b"".join(requests))
            wait_for(lambda: counters(lab, "host1").resolve == expected)
            return client

        # Nobody reads the flood's replies, so each connection gets few enough to hold them.
        batches = [flood[start : start + 100] for start in range(0, absent, 100)]
        for batch in batches[:10]:
            send(batch)
        client = send(list(map(messages.lookup, names)))
        for batch in batches[10:]:
            send(batch)
        answers += lids(read_replies(client, moved))
    assert answers.count(12) <= stale_answers(lab)
    wait_for(all_lead_to_host3, timeout=60)
    assert answers.count(12) <= stale_answers(lab)
    assert serve_stale == "yes" or 12 not in answers


def read_replies(client, count):
    unread, replies = bytearray(), []
    while len(replies) < count:
        received = client.recv(65536)
        assert received, "the daemon hung up"
        unread += received
        replies += messages.take_replies(unread)
    return replies


def test_peers_that_restart_with_their_names_swapped_announce_it(lab):
    lab.start_ours("host1")
    for owners in {"left": "host2", "right": "host3"}, {"left": "host3", "right": "host2"}:
        lab("stop", "host3")
        for name, host in sorted(owners.items(), key=lambda item: item[1]):
            lab.start_ours(host, addresses=address_lines([name]), announce=True)
        for name, host in owners.items():
            wait_for_path(lab, "host1", name, dgid=gid_of(host), dlid=lid_of(host))


def test_two_owners_of_a_name_both_warn_and_fail_the_doctor(lab):
    for host in "host2", "host3":
        lab.start_ours(host, addresses=address_lines(["twice"]), announce=True)
    for host, other in ("host2", GID3), ("host3", GID2):
        assert "twice" in lab.wait_for_log(host, str(other))
        doctor = acme(lab, host, "doctor")
        assert doctor.returncode == 1
        assert "twice" in doctor.stdout and str(other) in doctor.stdout


def test_a_c_daemon_that_asks_under_our_name_is_reported(lab):
    """C does not answer an announcement of its own name, so it shows only when it asks."""
    lab.start_c("host2", addresses=address_lines(["twice"]))
    lab.start_ours("host1", addresses=address_lines(["twice"]))
    assert resolve(lab, "host2", "host1", "twice").dlid == 11
    assert "twice" in lab.wait_for_log("host1", str(GID2))


# Routes that the fabric contradicts.


def test_a_route_to_a_lid_that_another_port_has_taken_is_not_served_stale(lab):
    for host in "host2", "host3":
        lab.start_c(host, C_OPTIONS)
    lab.start_ours("host1", "timeout 400\nretries 1\nnegative_timeout 0\n")
    for form, lid in ("host2", 12), ("host3", 13), (GID3, 13), (Lid(12), 12), (Lid(13), 13):
        wait_for_path(lab, "host1", form, dlid=lid)
    for host, lid in ("host2", 40), ("host3", 12), ("host2", 13):
        lab("lid", host, lid)
    wait_for_path(lab, "host1", "host2", dlid=13)
    lab("sm", "stop")
    for form in "host3", GID3, Lid(12), Lid(13):
        answer = outcome(lab, "host1", form)
        if isinstance(answer, PathRecord):
            assert (answer.dgid, answer.dlid) in [(GID2, 13), (GID3, 12)], form
    lab("sm", "start")
    wait_for_path(lab, "host1", "host3", dgid=GID3, dlid=12)


def test_a_route_file_is_not_trusted_on_a_port_with_two_partitions(make_lab):
    """The file has no P_Keys. For two ports it has the SL of one partition that they share."""
    lab = make_lab("--hosts", "3", "--partition", "0x8002=host1,host2")
    partitions, settings = (lab.folder / "opensm" / f"{n}.conf" for n in ("partitions", "opensm"))
    partitions.write_text(partitions.read_text().replace("=0x0002 :", "=0x0002, sl=3 :"))
    settings.write_text(settings.read_text() + "qos TRUE\n")
    lab("sm", "restart")
    options = route_options(lab, {frozenset(["host1", "host2"]): 3})

    def service_level(host, gid, pkey):
        """The cached answer comes first, since a question to the SA may correct it."""
        answer = outcome(lab, host, PathRecord(dgid=gid, pkey=pkey))
        cached, true = (
            getattr(each, "sl", each) for each in (answer, ask_sa(lab, host, dgid=gid, pkey=pkey))
        )
        assert cached == true
        return true

    # The second partition counts even if the daemon has no address in it.
    lab.start_ours("host1", options)
    lab.wait_for_log("host1", "route")
    assert service_level("host1", GID2, 0xFFFF) == 0

    lab.start_ours("host1", options, "host1-blue ibsim0 1 8002\n")
    lab.wait_for_log("host1", "route")
    assert service_level("host1", GID3, 0x8002) is libacm.NoPath
    assert service_level("host1", GID2, 0xFFFF) == 0
    assert service_level("host1", GID2, 0x8002) == 3

    lab.start_ours("host3", options)
    lab.wait_for_log("host3", "routes")
    wire = Wire(lab)
    assert resolve(lab, "host3", GID2).sl == 0
    assert wire.sent("host3", "path query") == []


@pytest.mark.parametrize(
    "command", [("-f", "n", "-d", "host2", "-v"), ("doctor", "host2")], ids=["verify", "doctor"]
)
def test_a_path_that_the_sa_denies_to_acme_is_dropped(lab, command):
    forms = "host2", "192.0.2.2", GID2, Lid(12)
    for host in "host2", "host3":
        lab.start_c(host)
    lab.start_ours("host1", "timeout 500\nretries 1\n")
    for form in forms:
        wait_for_path(lab, "host1", form, dlid=12)
    lab("link", "host2", "down")

    def the_sa_has_noticed():
        with libacm.connect(lab.socket("host3")) as acm:
            try:
                return not acm.query_sa(PathRecord(dlid=12, slid=13))
            except libacm.AcmError:
                return True

    wait_for(the_sa_has_noticed)
    assert resolve(lab, "host1", "host2").dlid == 12, "nothing has told host1 yet"
    assert acme(lab, "host1", *command).returncode != 0
    for form in forms:
        assert not isinstance(outcome(lab, "host1", form), PathRecord), form


# Large files.


def test_a_hosts_file_of_480_000_lines_loads_beside_the_routes(lab):
    ports, aliases = 48_000, 10
    gids = [str(subnet.gid(number)) for number in range(ports)]
    hosts = {f"n{number}-{n}": gids[number] for number in range(ports) for n in range(aliases)}
    options = subnet.route_options(lab, "host1", ports) + subnet.hosts_options(lab, "host1", hosts)
    lab.configure("host1", options)
    lab.start("host1", OUR_IBACM, "-P")
    wait_for(lambda: "serving on" in lab.log("host1"), timeout=180)

    def is_cached(form, lid):
        with libacm.connect(lab.socket("host1"), timeout=60) as acm:
            try:
                return acm.resolve(form, nodelay=True).dlid == lid
            except libacm.NoPath:
                return False

    sample = [
        (form, subnet.lid(number))
        for number in range(0, ports, 997)
        for form in (f"n{number}-{number % aliases}", subnet.gid(number), Lid(subnet.lid(number)))
    ]
    assert [form for form, lid in sample if not is_cached(form, lid)] == []
