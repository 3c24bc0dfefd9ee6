"""`acme -P HOSTS` in all its forms."""

import csv
import datetime
import io
import json
import subprocess
import sys
import threading

import pytest
import trio

from ib_acme.fleet import polling, watching
from ib_acme.fleet.polling import Sample
from ib_acme.hosts.hostlist import read_hosts
from libacm import Counters
from libacm.errors import nonsense
from tests.fake_daemons import CDaemon, Daemon, Daemon2011, Scripted, hang, refusing_port

HEADING = (
    "Destination,Error Count,Resolve Count,No Data,Addr Query Count,Addr Cache Count,"
    "Route Query Count,Route Cache Count"
)
COUNTS, EMPTY = f",1,20,3,4,5,6,{2**40}", "," * 7


def test_every_generation_in_the_order_typed(acme, start, dns):
    dns.update(node2=["127.0.0.1"], node1=["127.0.0.1"])
    old, c, ours = start(Daemon2011()), start(CDaemon()), start(Daemon())
    hosts = [f"node2:{old.port}", f"node1:{old.port}", c.service, ours.service, c.service]
    status, output, errors = acme("-P", f"node[2,1]:{old.port}," + ",".join(hosts[2:]))
    assert output.splitlines() == [HEADING, *(host + COUNTS for host in hosts)]
    assert (status, errors) == (0, "")


def test_failed_hosts_keep_their_rows_and_the_advice_comes_once(acme, start):
    good, babbler = start(Daemon()), start(Scripted(lambda request: b"SSH-2.0-\x1b[2J\r\n" * 2))
    with refusing_port() as first, refusing_port() as second:
        hosts = [first, babbler.service, good.service, "unknown", "a:b", second]
        status, output, errors = acme("-P", ",".join(hosts))
        when_none_answers = acme("-P", f"{first},{second}")[2]
    rows = [host + (COUNTS if host == good.service else EMPTY) for host in hosts]
    assert (status, output.splitlines()) == (1, [HEADING, *rows])
    *reasons, advice = errors.splitlines()
    assert [line.split(": ")[1] for line in reasons] == [*hosts[:2], *hosts[3:]]
    assert reasons[0] == f"acme: {first}: Connection refused"
    assert "not an ibacm's" in reasons[1]
    assert "probably not running" in advice and "server_mode" not in errors
    assert when_none_answers.count("server_mode open") == when_none_answers.count("drop-in") == 1
    assert "server_mode" not in acme("-P", "unknown")[2]


def test_hanging_hosts(acme, start):
    hosts = [start(Scripted(hang)).service for _ in range(2)]
    status, output, errors = acme("-P", ",".join(hosts), "--timeout", 0.1)
    assert (status, output.splitlines()[1:]) == (1, [host + EMPTY for host in hosts])
    assert errors.count("\n") == errors.count("stopped or stuck") == 2


def test_names_are_looked_up_and_hosts_asked_all_at_once(acme, start, dns):
    """No lookup ends before all have begun, and likewise no answer."""
    lookups, answers = threading.Barrier(100, timeout=60), threading.Barrier(100, timeout=60)

    class Together(Daemon):
        def perf(self, request):
            answers.wait()
            return super().perf(request)

    def together():
        lookups.wait()
        return ["127.0.0.1"]

    dns.update({f"node{number}": together for number in range(100)})
    status, output, _ = acme("-P", f"node[0-99]:{start(Together()).port}", "--timeout", 60)
    assert (status, output.count(COUNTS)) == (0, 100)


def test_a_host_does_not_spend_its_time_waiting_for_the_others_to_start(monkeypatch):
    started = []

    async def sample(host, timeout):
        started.append(host)
        before = len(started)
        for _ in "connect", "answer":
            await trio.lowlevel.checkpoint()
        return len(started) - before

    monkeypatch.setattr(polling, "_sample", sample)
    assert max(polling.poll([f"node{number}" for number in range(500)], 5)) < 250


def test_standard_input_is_read_by_a_python_without_memfd_as_condas_is(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"node[1-2]\n")))
    assert read_hosts("@-") == ["node1", "node2"]


def test_more_hosts_than_descriptors(start, run_folder):
    daemon = start(Daemon(run_folder / "daemon"))
    for number in range(200):
        (run_folder / f"s{number}").symlink_to(daemon.service)
    limited = ["sh", "-c", 'ulimit -n 40 && exec "$@"', "sh", sys.executable, "-m", "ib_acme"]
    result = subprocess.run(
        [*limited, "-P", "@-", "--timeout", "60"],
        input=f"{run_folder}/s[0-199]\n",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr, result.stdout.count(COUNTS)) == (0, "", 200)


def test_no_cell_is_a_formula(acme):
    hosts = ["=1+1", "+1", "-1", "@x", '"=1', "a;=1", "\x1b[1]2J"]
    _, output, errors = acme("-P", ",".join(hosts))
    rows = list(csv.reader(io.StringIO(output)))[1:]
    assert [row[0] for row in rows] == [*(f"'{h}" for h in hosts[:5]), r"a\x3b=1", r"\x1b12J"]
    assert {len(row) for row in rows} == {8}
    assert "\x1b" not in errors


def test_json(acme, start):
    status, output, _ = acme("-P", f"{start(CDaemon()).service},unknown", "--json")
    good, bad = json.loads(output)
    assert (status, tuple(good["counters"].values()), good["error"]) == (1, Daemon.counters, None)
    assert (bad["service"], bad["counters"]) == ("unknown", None)
    assert bad["error"]["type"] == "ServiceUnavailable"


def test_prometheus(acme, start):
    host = start(CDaemon()).service
    status, output, _ = acme("-P", f'{host},un"known,{host}', "--prometheus")
    series = [line for line in output.splitlines() if not line.startswith("#")]
    assert series[:2] == [f'ibacm_up{{host="{host}"}} 1.0', r'ibacm_up{host="un\"known"} 0.0']
    assert f'ibacm_resolve_total{{host="{host}"}} 20.0' in series
    assert (status, len(series)) == (1, 2 + 7)
    check = subprocess.run(["promtool", "check", "metrics"], input=output.encode())
    assert check.returncode == 0


def test_the_local_daemon_is_a_fleet_of_one(acme, start, run_folder):
    start(Daemon(run_folder / "ibacm-unix.sock"))
    assert 'ibacm_up{host="localhost"} 1.0' in acme("-P", "--prometheus")[1]


@pytest.mark.parametrize(
    "content",
    [
        b"n1\nn2\nn3:7",
        b"\xef\xbb\xbf# r\xe4ck 1\r\n n[1-2] # two\r\n\r\n\tn3:7\r\n",
        "n1\r\nn2\r\nn3:7\r\n".encode("utf-16"),
        b"n1,n2 n3:7\r",
        b'"n1";\n"n2",,\n;;\n,\nn3:7#last\n',
        b"n1 slots=4 max-slots = 8\nn2\tslots=4\nn3:7\n",
    ],
)
def test_host_files_as_saved(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert read_hosts(f"@{tmp_path}/hosts") == ["n1", "n2", "n3:7"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, " cannot be read: No such file"),
        (b"# nobody\n", " names no host"),
        (b"n1\nn[3-2]\n", ":2: the range '3-2' runs backwards"),
        (b"n1\n\nn2:http\n", ":3: 'n2:http' is not a service"),
        (b"n" * 5000, ":1: the line is longer"),
    ],
)
def test_a_bad_host_file_asks_nobody(acme, tmp_path, content, problem):
    if content:
        (tmp_path / "hosts").write_bytes(content)
    status, output, errors = acme("-P", f"@{tmp_path}/hosts")
    assert (status, output) == (1, "")
    assert errors.startswith(f"acme: {tmp_path}/hosts{problem}")


@pytest.fixture
def rounds(monkeypatch):
    """Scripts --watch: each item is a round's (resolves, hits), or None for a failure."""

    def script(*readings):
        remaining = iter(enumerate(readings))

        def poll(hosts, timeout):
            number, reading = next(remaining, (None, None))
            if number is None:
                raise KeyboardInterrupt
            if reading is None:
                return [Sample("node", None, nonsense("noise"), 2 * number)]
            return [
                Sample("node", Counters(0, reading[0], 0, 0, 0, 0, reading[1]), None, 2 * number)
            ]

        monkeypatch.setattr(watching, "poll", poll)

    return script


def test_watch_in_a_pipe_over_a_restart(acme, rounds):
    rounds((1000, 900), (1200, 1050), (1200, 1050), None, None, (60, 30), (80, 50))
    status, output, errors = acme("-P", "node", "--watch", 0.001)
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [(row["Resolve/s"], row["Hit Ratio"]) for row in rows] == [
        *[("100.00", "0.750"), ("0.00", ""), ("", ""), ("", "")],
        *[("10.00", "0.500"), ("10.00", "1.000")],
    ]
    assert datetime.datetime.fromisoformat(rows[0]["Time"]).tzinfo
    assert (status, errors.count("not an ibacm's")) == (130, 1)


def test_watch_as_json_lines(acme, rounds):
    rounds((0, 0), (10, 5), None)
    good, bad = map(json.loads, acme("-P", "node", "--watch", 0.001, "--json")[1].splitlines())
    assert (good["rates"]["resolve"], good["hit_ratio"]) == (5, 0.5)
    assert (bad["rates"], bad["error"]["type"]) == (None, "ProtocolError")


def test_a_screen_too_small_shows_the_failed_and_the_busiest():
    idle = Counters(*[0] * 7)
    rows = [
        watching.Row(Sample(f"n{n}", idle, None, 0), {**idle._asdict(), "resolve": n})
        for n in range(100)
    ]
    rows.append(watching.Row(Sample("broken", None, nonsense("noise"), 0), None))
    lines = watching.screen(rows, "title", 80, 9)
    assert [line.split()[:2] for line in lines[2:]] == [
        *(["broken", "the"], ["n99", "99.0"], ["n98", "98.0"], ["n97", "97.0"]),
        *(["total", "(100"], ["and", "97"]),
    ]
    assert lines[-2].split()[5] == "4950.0"
