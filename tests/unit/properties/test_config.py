"""Whatever a configuration file holds, reading it gives values in range and printable problems."""

import tempfile
from contextlib import contextmanager

import attrs
from hypothesis import given
from hypothesis import strategies as st

from ibacm.config.addresses import read_addresses
from ibacm.config.hosts import read_hosts
from ibacm.config.lines import Report
from ibacm.config.options import Options, read_options
from ibacm.config.routes import check_routes, read_routes
from libacm.addresses import Address, Gid
from libacm.path import MTU_BYTES, RATE_GBPS
from tests.unit.config.rows import RouteRow, rows_of

WORDS = [
    *attrs.fields_dict(Options),
    *["0", "1", "-1", "2.5", "4096", "0x8002", "yes", "auto", "default", "acm", "[::1]:1", "a"],
    *["192.0.2.1", "fe80::1", "Switch 0x1, base LID 1,", "0x0001 : 0 : 4 : 3", ":", "UNREACHABLE"],
    *["#", "=", '"', ",", "\0", "\r", "\ufeff"],
]
LINES = st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=5).map(" ".join)
FILES = st.binary(max_size=200) | st.builds(
    str.encode, st.lists(LINES, max_size=8).map("\n".join), st.sampled_from(["utf-8", "utf-16"])
)
ROUTES = st.tuples(st.integers(0, 15), st.sampled_from([*MTU_BYTES]), st.sampled_from([*RATE_GBPS]))


@contextmanager
def saved(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield file.name


def read(reader, data):
    with saved(data) as path:
        report = Report(path)
        found = reader(report)
    assert all(str(problem).isprintable() for problem in report.problems)
    return found, report.problems


@given(FILES)
def test_options_spell_what_reads_back_the_same(data):
    options, _ = read(read_options, data)
    assert options.min_mtu_code in MTU_BYTES and options.min_rate_code in RATE_GBPS
    # A path may need quotes, which `line` does not add.
    names = [name for name in attrs.fields_dict(Options) if not name.endswith(("file", "path"))]
    again, problems = read(read_options, "\n".join(map(options.line, names)).encode())
    assert problems == ()
    assert [getattr(again, name) for name in names] == [getattr(options, name) for name in names]


@given(FILES)
def test_address_lines_are_in_range(data):
    for line in read(lambda report: read_addresses(report, False), data)[0]:
        assert 0 < len(line.address.data) <= 64 and not line.address.is_ip
        assert 1 <= line.port <= 254
        assert line.pkey is None or 0 < line.pkey <= 0xFFFF


def marked(lines):
    """A zero-width space means nothing, but keeps its line off the readers' bulk paths."""
    return [line and f"{line}\u200b" for line in lines]


NAMES = ["a", "A", "b.c", "9a", "12345678", "192.0.2.1", "192.0.2.256", "2001:DB8::1", "a:b", "#"]
GIDS = ["fe80::1", "FE80::2", "fe80::", "ff12::1", "abc", "fe80::3 # x", "fe80::4#x", "", "::1 x"]


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(GIDS)).map(" ".join)))
def test_hosts_read_in_bulk_as_line_by_line(lines):
    def outcome(lines):
        hosts, problems = read(read_hosts, "".join(f"{line}\n" for line in lines).encode())
        return hosts, [(problem.line, problem.message) for problem in problems]

    assert outcome(lines) == outcome(marked(lines))


ROUTE_LINES = [
    *[
        f'Channel Adapter {guid:#018x}, base LID {lid}, "x"'
        for guid, lid in [(1, 1), (2, 2), (3, 2)]
    ],
    *[f'Switch {4:#018x}, base LID {lid}, "s"' for lid in (0, 3, 50000)],
    *[f"0x000{lid} : {rest}" for lid in range(4) for rest in ("0  : 4   : 3   ", "1 : 5 : 16")],
    *["0x0002 : UNREACHABLE", "0x0003 : 16 : 4 : 3", "# LID  : SL : MTU : RATE", ""],
]


@given(st.lists(st.sampled_from(ROUTE_LINES)))
def test_routes_read_in_bulk_as_line_by_line(lines):
    def outcome(lines):
        with saved("".join(f"{line}\n" for line in lines).encode()) as path:
            block = read_routes(path, 1, 1)
            problems = block.problems + check_routes(path)
        return rows_of(block), [(problem.line, problem.message) for problem in problems]

    assert outcome(lines) == outcome(marked(lines))


HOSTS = st.from_regex(r"[A-Za-z]{1,64}", fullmatch=True) | st.ip_addresses().map(str)


@given(st.lists(HOSTS, unique_by=str.lower))
def test_hosts_come_back_as_they_were_spelt(texts):
    lines = [(text, f"fe80::{number:x}") for number, text in enumerate(texts, 1)]
    hosts, _ = read(read_hosts, "".join(f"{text} {gid}\n" for text, gid in lines).encode())
    expected = [(Address.of(text).key, Gid(gid).packed) for text, gid in lines]
    assert list(hosts.items()) == expected


@given(FILES)
def test_any_route_file_gives_rows_in_range(data):
    with saved(data) as path:
        block = read_routes(path, 1, 1)
        problems = block.problems + check_routes(path)
    assert all(str(problem).isprintable() for problem in problems)
    assert all(
        row.sl < 16 and row.mtu in MTU_BYTES and row.rate in RATE_GBPS for row in rows_of(block)
    )


@given(st.dictionaries(st.integers(1, 40) | st.integers(1, 0xBFFF), ROUTES, min_size=1), st.data())
def test_no_prefix_of_a_route_file_gives_a_wrong_row(routes, data):
    ours = data.draw(st.sampled_from([*routes]))
    text = ""
    for source in routes:
        text += f'Channel Adapter {source + 99:#018x}, base LID {source}, "x", port 1\n'
        for lid in sorted(routes):
            sl, mtu, rate = routes[lid] if source == ours else (0, 1, 2)
            text += f"0x{lid:04X} : {sl:<2} : {mtu:<3} : {rate:<4}\n"
        text += "\n"
    truth = {RouteRow(lid, lid + 99, *route) for lid, route in routes.items()}
    with saved(text.encode()) as path:
        assert set(rows_of(read_routes(path, ours + 99, ours))) == truth
    with saved(text[: data.draw(st.integers(0, len(text)))].encode()) as path:
        block = read_routes(path, ours + 99, ours)
    assert set(rows_of(block)) <= truth
    assert rows_of(block) or block.problems
