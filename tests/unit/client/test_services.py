"""Naming and finding a daemon; the shared connection and the C names."""

import errno
import sys
import threading

import pytest

import libacm
from libacm import PathRecord, dialling
from libacm.services import parse_service
from tests.fake_daemons import CDaemon, Daemon, refusing_port


@pytest.mark.parametrize(
    ("text", "address", "port"),
    [
        ("node1", "node1", 6125),
        ("node1:7", "node1", 7),
        ("192.0.2.1:65535", "192.0.2.1", 65535),
        ("::1", "::1", 6125),
        ("[::1]", "::1", 6125),
        ("[fe80::1%ib0]:7", "fe80::1%ib0", 7),
        ("/run/a:7", "/run/a:7", None),
        ("./a b", "./a b", None),
    ],
)
def test_service_forms(text, address, port):
    assert parse_service(text) == (text, address, port)


@pytest.mark.parametrize(
    "service",
    ["", ":7", "a:", "a:0", "a:65536", "a:http", "[::1", "[::1]7", "a b", "/a\0", "/\ud800", 6125],
)
def test_bad_service(service):
    with pytest.raises(libacm.InvalidRequest, match="service"):
        libacm.connect(service)


@pytest.mark.parametrize("name", ["ibacm-unix.sock", "ibacm.sock"])
def test_the_local_socket(start, run_folder, name):
    start(Daemon(run_folder / name))
    assert libacm.resolve("host2").dlid == 12


@pytest.mark.parametrize("name", ["ibacm-tcp.port", "ibacm.port"])
def test_the_port_file_beside_a_dead_socket(start, run_folder, name):
    Daemon(run_folder / "ibacm-unix.sock").stop()
    with pytest.raises(libacm.ServiceUnavailable, match=r"ibacm-unix\.sock") as caught:
        libacm.resolve("host2")
    assert caught.value.errno == errno.ECONNREFUSED
    (run_folder / name).write_text(f"{start(CDaemon()).port}\n")
    assert libacm.resolve("host2").dlid == 12
    with libacm.connect("127.0.0.1") as acm:  # as in C, it is also the default port
        assert acm.perf().resolve == 20


@pytest.mark.parametrize("content", [b"", b"0", b"99999", b"\xff\xfe"])
def test_a_damaged_port_file_is_ignored(run_folder, content):
    (run_folder / "ibacm-tcp.port").write_bytes(content)
    with pytest.raises(libacm.ServiceUnavailable, match="is ibacm running") as caught:
        libacm.connect()
    assert caught.value.errno == errno.ENOENT


def test_the_environment_comes_first(start, run_folder, monkeypatch):
    local, named = start(Daemon(run_folder / "ibacm-unix.sock")), start(Daemon())
    monkeypatch.setenv("IBACM_SERVICE", named.service)
    assert libacm.resolve("host2").dlid == libacm.resolve_many(["host2"])[0].dlid == 12
    assert (len(local.connections), len(named.connections)) == (0, 1)


def test_each_address_of_a_name_in_turn(start, client, dns):
    daemon = start(Daemon())
    dns["node"] = ["127.0.0.2", "::ffff:127.0.0.3", "127.0.0.1"]
    assert client(f"node:{daemon.port}").perf().resolve == 20


def test_failures_to_connect_say_what_to_try(client):
    with refusing_port() as service, pytest.raises(ConnectionError, match="server_mode open"):
        client(service).perf()
    with pytest.raises(libacm.ServiceUnavailable, match="spelling"):
        client("unknown").perf()
    with pytest.raises(libacm.ServiceUnavailable) as caught:
        client("/" + "x" * 200).perf()
    assert caught.value.errno == errno.ENAMETOOLONG


def test_slow_dns_is_within_the_time_out(client, dns):
    never = threading.Event()
    dns["slow"] = lambda: never.wait() and []
    with pytest.raises(libacm.ServiceTimeout, match="lookup of its name"):
        client("slow", 0.05).perf()
    never.set()


def test_the_c_names(start):
    daemon = start(CDaemon())
    libacm.ib_acm_connect(daemon.service)
    (path,) = libacm.ib_acm_resolve_name("host1", "host2", 0)
    assert path.dlid == 12
    assert libacm.ib_acm_resolve_ip(None, ("192.0.2.2", 0)) == [path]
    assert libacm.ib_acm_resolve_path(PathRecord(dlid=12), libacm.ACM_FLAGS_NODELAY) == path
    assert libacm.ib_acm_resolve_path(path, libacm.ACM_FLAGS_QUERY_SA) == path
    flags = [int.from_bytes(request[16:20], sys.byteorder) for request in daemon.requests]
    assert flags[-2:] == [1 << 30, 1 << 31]
    assert libacm.ib_acm_query_perf(0) == daemon.counters
    assert libacm.ib_acm_query_perf_ep_addr("host1").error == 2
    assert libacm.ib_acm_enum_ep(2, 1).pkey == 0xFFFF
    assert [libacm.ib_acm_cntr_name(n) for n in (-1, 2, 7)] == ["Unknown", "No Data", "Unknown"]
    assert libacm.resolve("host3").dlid == 13
    assert len(daemon.connections) == 1

    with pytest.raises(libacm.ResolveTimeout):  # it was sent as a name
        libacm.ib_acm_resolve_name("host1", "192.0.2.2")
    for bad in (
        lambda: libacm.ib_acm_resolve_ip(None, "host2"),
        lambda: libacm.ib_acm_resolve_name(None, 12),
        lambda: libacm.ib_acm_resolve_name(None, "host2", 1),
        lambda: libacm.ib_acm_enum_ep(1, 2),
    ):
        with pytest.raises(libacm.InvalidRequest):
            bad()
    libacm.ib_acm_disconnect()
    with pytest.raises(libacm.ServiceUnavailable):
        libacm.ib_acm_query_perf()


def test_to_ah_attr_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs.addr", None)
    with pytest.raises(libacm.AcmError, match="python3-pyverbs"):
        PathRecord(dlid=12).to_ah_attr(1)


@pytest.mark.parametrize(
    ("number", "advice"), [(errno.EMFILE, "ulimit -n"), (errno.EACCES, "permissions")]
)
def test_trouble_at_our_end_is_not_blamed_on_the_daemon(monkeypatch, run_folder, number, advice):
    def refuse(family):
        raise OSError(number, "refused")

    monkeypatch.setattr(dialling.socket, "socket", refuse)
    with pytest.raises(libacm.ServiceUnavailable, match=advice):
        libacm.connect(run_folder / "s")
