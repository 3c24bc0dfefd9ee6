"""Single calls, through both faces."""

import errno
import ipaddress
import pickle

import pytest

import libacm
from libacm import Gid, Lid, PathRecord
from tests.fake_daemons import (
    ENDPOINT,
    RESOLVE,
    CDaemon,
    Daemon,
    Daemon2011,
    Scripted,
    path_entry,
    replay,
    reply_to,
)

GID1, GID2 = Gid("fe80::200:0:0:101"), Gid("fe80::200:0:0:201")


@pytest.mark.parametrize(
    ("destination", "source", "pkey"),
    [
        ("host2", "host1", 0xFFFF),
        ("host2", None, 0xFFFF),
        ("host2-blue", "host1-blue", 0x8002),
        ("192.0.2.2", "192.0.2.1", 0xFFFF),
        ("192.0.2.2", "host1", 0xFFFF),
        (ipaddress.ip_address("192.0.2.2"), None, 0xFFFF),
        ("2001:db8::2", "2001:db8::1", 0xFFFF),
        (Lid(12), None, 0x8002),
        (12, None, 0x8002),
        (GID2, None, 0x8002),
    ],
)
def test_requests_are_those_that_the_c_daemon_was_recorded_answering(
    start, client, destination, source, pkey
):
    def replay_with_any_port(request):
        if request[1] == ENDPOINT and request[3] == 2:  # recorded for port 1 only
            request = request[:4] + b"\1" + request[5:]
        return replay(request)

    path = client(start(Scripted(replay_with_any_port))).resolve(destination, source=source)
    assert (path.dgid, path.sgid, path.dlid, path.slid, path.pkey) == (GID2, GID1, 12, 11, pkey)
    assert (path.sl, path.mtu, path.mtu_selector, path.mtu_bytes) == (0, 4, 2, 2048)
    assert (path.rate, path.rate_gbps, path.packet_lifetime) == (3, 10, 18)


def test_path_records_and_sa_queries_as_recorded(start, client):
    acm = client(start(Scripted(replay)))
    wanted = PathRecord(dlid=12, slid=11, pkey=0xFFFF, reversible=True, num_paths=1)
    assert acm.resolve_path(wanted).dgid == GID2
    assert acm.query_sa(PathRecord(dlid=12, slid=11, reversible=True, num_paths=1)).dgid == GID2
    with pytest.raises(libacm.NoPath, match="LID 99"):
        acm.query_sa(PathRecord(dlid=99, slid=11, reversible=True, num_paths=1))
    with pytest.raises(libacm.NoPath, match="not cached yet"):
        acm.resolve_path(PathRecord(dlid=14, pkey=0xFFFF, reversible=True, num_paths=1), True)
    with pytest.raises(libacm.InvalidRequest, match="no IP route"):
        acm.resolve("198.51.100.1")


@pytest.mark.parametrize(
    ("status", "kind", "number"),
    [
        (1, libacm.Overloaded, errno.ENOMEM),
        (2, libacm.InvalidRequest, errno.EINVAL),
        (3, libacm.NoPath, errno.ENODATA),
        (4, libacm.InvalidRequest, errno.EINVAL),
        (5, libacm.NotConnected, errno.ENOTCONN),
        (6, libacm.ResolveTimeout, errno.ETIMEDOUT),
        (7, libacm.BadSource, errno.EADDRNOTAVAIL),
        (8, libacm.InvalidRequest, errno.EINVAL),
        (9, libacm.BadDestination, errno.EADDRNOTAVAIL),
        (10, libacm.InvalidRequest, errno.EINVAL),
        (255, libacm.InvalidRequest, errno.EINVAL),
    ],
)
def test_each_status_has_the_errno_of_the_c_library(start, client, status, kind, number):
    acm = client(start(Scripted(lambda request: reply_to(request, status=status))))
    with pytest.raises(OSError, match="cannot resolve host2 from host1: ") as caught:
        acm.resolve("host2", source="host1")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.errno, copy.status) == (kind, number, status)
    assert isinstance(copy, libacm.AcmError)


@pytest.mark.parametrize(
    "call",
    [
        *(
            lambda acm, bad=bad: acm.resolve(bad)
            for bad in ("", "x" * 65, "a\0b", "\ud800", None, b"host2", 1.5, True, -1, 65536)
        ),
        lambda acm: acm.resolve("host2", source=""),
        lambda acm: acm.resolve(PathRecord(dlid=12), source="host1"),
        lambda acm: acm.resolve_path("host2"),
        lambda acm: acm.resolve_path(PathRecord(dlid=1 << 16)),
        lambda acm: acm.query_sa(PathRecord(dlid=12, sl=16)),
        lambda acm: acm.resolve_many("host2"),
        lambda acm: acm.resolve_many(None),
        lambda acm: acm.perf(256),
        lambda acm: acm.perf(-1),
        lambda acm: acm.perf(1.0),
        lambda acm: acm.perf(True),
        lambda acm: acm.resolve("fe80::1%ib0"),
        lambda acm: acm.resolve(ipaddress.ip_address("fe80::1%ib0")),
    ],
)
def test_bad_arguments_are_acm_errors_and_send_nothing(start, client, call):
    daemon = start(Daemon())
    with pytest.raises(libacm.InvalidRequest) as caught:
        call(client(daemon))
    assert caught.value.errno == errno.EINVAL
    assert "Errno" not in caught.value.strerror
    assert daemon.requests == []


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_bad_time_out(timeout):
    with pytest.raises(libacm.InvalidRequest, match="time-out"):
        libacm.connect(timeout=timeout)


@pytest.mark.parametrize("timeout", [None, float("inf"), 1e30])
def test_no_time_out(start, client, timeout):
    assert client(start(Daemon()), timeout).resolve("host2").dlid == 12


@pytest.mark.parametrize("kind", [Daemon, CDaemon, Daemon2011])
def test_counters_of_every_generation(start, client, kind):
    daemon = start(kind())
    acm = client(daemon)
    assert tuple(acm.perf()) == daemon.counters
    connections = len(daemon.connections)
    assert acm.perf().route_cache == 2**40
    assert len(daemon.connections) == connections  # the byte order was remembered


def test_totals_of_2011_do_not_pass_for_an_endpoints(start, client):
    acm = client(start(Daemon2011()))
    acm.perf()
    with pytest.raises(libacm.ConnectionLost):
        acm.perf(1)


@pytest.mark.parametrize("kind", [Daemon, CDaemon])
def test_endpoints_and_their_counters(start, client, kind):
    acm = client(start(kind()))
    assert acm.endpoints() == [
        libacm.Endpoint(1, 0x0200000000000100, 1, 0x8002, "ibacmp", ("host1-blue",)),
        libacm.Endpoint(2, 0x0200000000000100, 1, 0xFFFF, "ibacmp", ("192.0.2.1", "host1")),
    ]
    assert [acm.perf(which).resolve for which in (1, 2, "host1-blue", "192.0.2.1")] == [1, 2, 1, 2]
    for missing in 3, "nobody":
        with pytest.raises(libacm.BadSource, match=f"endpoint {missing}"):
            acm.perf(missing)


def test_a_lid_is_not_an_endpoints_number(start, client):
    with pytest.raises(libacm.BadSource):
        client(start(Daemon())).perf(Lid(1))


def test_an_interface_stands_for_its_address(start, client):
    assert client(start(Daemon())).resolve(ipaddress.ip_interface("192.0.2.3/24")).dlid == 13


def test_an_endpoint_of_a_thousand_addresses(start, client):
    daemon = start(Daemon())
    daemon.endpoints = [(1, 0xFFFF, [f"name{number}" for number in range(1000)])]
    assert list(client(daemon).endpoints()[0].addresses) == daemon.endpoints[0][2]


@pytest.mark.parametrize(
    ("endpoints", "source"),
    [
        (Daemon.endpoints, b"host1"),
        ([(1, 0x8002, ["a"]), (2, 0x8003, ["b"]), (2, 0x7FFF, ["c"])], b"c"),
        ([(1, 0x7FFF, ["limited"]), (1, 0x8001, ["index0"])], b"index0"),
        ([(1, 0x8002, ["a"]), (1, 0xFFFF, [])], b"a"),
        ([(1, 0xFFFF, ["192.0.2.1/24", "2001:db8::1/64", "rack/1"])], b"rack/1"),
        ([(1, 0xFFFF, ["first"]), (2, 0xFFFF, ["second"])], b"first"),
    ],
)
def test_a_name_borrows_a_source_from_the_c_daemon_once(start, client, endpoints, source):
    daemon = start(CDaemon())
    daemon.endpoints = endpoints
    acm = client(daemon)
    assert acm.resolve("host2").dlid == 12
    daemon.requests.clear()
    assert acm.resolve("host3").dlid == 13
    assert [request[24:88].rstrip(b"\0") for request in daemon.requests] == [source]


def test_an_address_that_c_lists_with_its_prefix_length_is_an_ip_address():
    for ip, length in ("192.0.2.1", 24), ("2001:db8::1", 64):
        assert libacm.reports.listed_address(f"{ip}/{length}") == libacm.addresses.Address.of(ip)


def test_a_borrowed_source_that_is_withdrawn_is_replaced(start, client):
    daemon = start(CDaemon())
    acm = client(daemon)
    assert acm.resolve("host2").pkey == 0xFFFF
    daemon.endpoints = daemon.endpoints[:1]
    assert acm.resolve("host2").pkey == 0x8002
    daemon.endpoints = ()
    with pytest.raises(libacm.BadSource):
        acm.resolve("host2")


def test_2011_has_no_source_to_lend(start, client):
    acm = client(start(Daemon2011()))
    with pytest.raises(libacm.InvalidRequest, match="needs a source"):
        acm.resolve("host2")
    assert acm.resolve("host2", source="host1").dlid == 12


@pytest.mark.parametrize(
    "script",
    [
        lambda request: b"HTTP/1.1 400 Bad Request\r\n\r\n",
        lambda request: bytes(16),
        lambda request: request[:6] + b"\0\0" + request[8:16],
        lambda request: request[:6] + b"\xff\xff" + request[8:16],
        lambda request: reply_to(request),
        lambda request: reply_to(request, bytes(72)),
        lambda request: reply_to(request[:8] + b"stranger", path_entry(12), count=7),
        lambda request: reply_to(bytes([1, request[1] % 3 + 1]) + request[2:], path_entry(12)),
    ],
)
def test_nonsense_is_a_protocol_error(start, client, script):
    acm = client(start(Scripted(script)))
    for call in lambda: acm.resolve("host2"), acm.perf:
        with pytest.raises(libacm.ProtocolError) as caught:
            call()
        assert caught.value.errno == errno.EPROTO


@pytest.mark.parametrize("body", [bytes(79), bytes(14) + b"\0\2" + bytes(128)])
def test_an_endpoint_that_is_cut_short(start, client, body):
    with pytest.raises(libacm.ProtocolError):
        client(start(Scripted(lambda request: reply_to(request, body)))).endpoints()


def test_bytes_after_a_reply_do_not_spoil_the_next_call(start, client):
    acm = client(start(Scripted(lambda request: reply_to(request, path_entry(12)) + b"\1\x81")))
    assert [acm.resolve("host2").dlid for _ in range(2)] == [12, 12]


def test_a_daemon_that_always_hangs_up_is_asked_once(start, client):
    daemon = start(Scripted(lambda request: None))
    with pytest.raises(libacm.ConnectionLost):
        client(daemon).resolve("host2")
    assert [request[1] for request in daemon.requests] == [RESOLVE]


@pytest.mark.parametrize(
    ("destination", "source", "status", "is_hinted"),
    [
        (str(GID2), None, 7, True),
        (str(GID2), "host1", 6, True),
        ("host2", str(GID1), 7, True),
        ("2001:db8::2", None, 7, True),
        ("2001:db8::2", None, 6, False),
        (GID2, None, 7, False),
    ],
)
def test_a_gid_given_as_text_gets_a_hint(start, client, destination, source, status, is_hinted):
    acm = client(start(Scripted(lambda request: reply_to(request, status=status))))
    with pytest.raises(libacm.AcmError) as caught:
        acm.resolve(destination, source)
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert ("taken for an IPv6 address; if it is a GID, pass libacm.Gid(" in message) == is_hinted


def test_lid_0_is_not_called_a_gid(start, client):
    with pytest.raises(libacm.BadDestination, match="cannot resolve destination 0: "):
        client(start(Scripted(lambda request: reply_to(request, status=9)))).resolve(0)


def test_omni_path_mtus():
    assert [PathRecord(mtu=code).mtu_bytes for code in range(5, 9)] == [4096, 8192, 10240, None]
