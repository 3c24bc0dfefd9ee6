import tracemalloc
from pathlib import Path

import pytest

from ibacm.config import routes
from ibacm.config.routes import check_routes, read_routes
from tests.unit.config.rows import RouteRow, rows_of

FIXTURES = Path(__file__).parents[3] / "fixtures/config"
DUMP = (FIXTURES / "dump_pr.data").read_text()
SWITCH, SM = 0x200000, 0x020000000000FE01
HOST1, HOST2, HOST3 = 0x0200000000000101, 0x0200000000000201, 0x0200000000000301
HOST1_ROWS = (
    RouteRow(1, SM, 0, 4, 3),
    RouteRow(2, SWITCH, 0, 3, 3),
    RouteRow(11, HOST1, 0, 4, 3),
    RouteRow(12, HOST2, 0, 4, 3),
    RouteRow(13, HOST3, 0, 4, 3),
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "routes"


@pytest.fixture
def read(file):
    def read(text, guid=HOST1, lid=11):
        file.write_text(text)
        block = read_routes(str(file), guid, lid)
        return rows_of(block), [(problem.line, problem.message) for problem in block.problems]

    return read


def with_line(number, text):
    lines = DUMP.split("\n")
    lines[number - 1] = text
    return "\n".join(lines)


def subnet(ports, rate=3):
    rows = "".join(f"0x{lid:04X} : 0  : 4   : {rate:<4}\n" for lid in range(1, ports + 1))
    return "".join(
        f'Channel Adapter {lid:#018x}, base LID {lid}, "node", port 1\n{rows}\n'
        for lid in range(1, ports + 1)
    )


def test_the_plug_ins_own_file(read, file):
    assert read(DUMP) == (HOST1_ROWS, [])
    assert check_routes(str(file)) == ()


def test_with_an_lmc_only_base_lids_are_kept(read, file):
    rows, problems = read((FIXTURES / "dump_pr-lmc2.data").read_text(), lid=8)
    assert {row.lid: row.guid for row in rows} == {2: SWITCH, 4: SM, 8: HOST1, 12: HOST2, 16: HOST3}
    assert (problems, check_routes(str(file))) == ([], ())


def test_an_unreachable_port_has_no_row(read):
    assert read(with_line(14, "0x000D : UNREACHABLE")) == (HOST1_ROWS[:-1], [])


def test_a_node_description_cannot_pose_as_a_header(read):
    assert read(DUMP.replace('"host2"', '"a #1, base LID 13, b"')) == (HOST1_ROWS, [])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0x000D : 16 : 4 : 3", "SL cannot be 16 (valid: 0 to 15)"),
        ("0x000D : 0 : 2048 : 3", "expected 'LID : SL : MTU : RATE'"),
        ("0x000D : 0 : 6 : 3", "MTU cannot be 6"),
        ("0x000D : 0 : 4 : 56", "rate cannot be 56"),
        ("0xC000 : 0 : 4 : 3", "not a unicast LID"),
    ],
)
def test_a_bad_row_costs_only_itself(read, row, cause):
    rows, [(line, message)] = read(with_line(14, row))
    assert (rows, line) == (HOST1_ROWS[:-1], 14)
    assert cause in message


def test_only_a_check_minds_other_blocks(read, file):
    assert read(with_line(21, "0x000C : x")) == (HOST1_ROWS, [])
    assert [problem.line for problem in check_routes(str(file))] == [21]


@pytest.mark.parametrize("header", ["Channel Adapter 0x02zz, base LID 12,", "hannel, base LID 12"])
def test_a_damaged_header_does_not_lend_us_the_next_block(read, header):
    text = with_line(16, header).replace('"host2"', "").split("\n")
    text[20] = "0x000D : 7 : 1 : 2"
    rows, [(line, _)] = read("\n".join(text))
    assert (rows, line) == (tuple(row for row in HOST1_ROWS if row.lid != 12), 16)


def test_a_lid_that_two_ports_claim_is_left_to_the_sa(read):
    rows, [(_, message)] = read(DUMP + 'Router 0x99, base LID 13, "r", port 1\n\n')
    assert rows == HOST1_ROWS[:-1]
    assert "two ports have LID 13" in message


def test_a_file_from_before_our_lid_changed(read):
    rows, [(_, message)] = read(DUMP, lid=40)
    assert rows == ()
    assert "has LID 40, not 11" in message


@pytest.mark.parametrize("rate", [3, 16, 21])
def test_every_cut_before_the_end_of_our_block_is_seen(read, rate):
    whole = subnet(3, rate)
    for length in range(len(whole.rstrip())):
        rows, problems = read(whole[:length], guid=3, lid=3)
        assert rows == (), whole[:length]
        assert "half-written" in problems[-1][1]


@pytest.mark.parametrize(("name", "lid"), [("dump_pr.data", 11), ("dump_pr-lmc2.data", 8)])
def test_a_cut_after_our_block_is_seen_while_a_port_is_missing(read, name, lid):
    whole = (FIXTURES / name).read_text()
    for length in range(0, whole.rindex("base LID"), 7):
        rows, problems = read(whole[:length], lid=lid)
        assert rows == ()
        assert "half-written" in problems[-1][1]


def test_a_file_that_changes_under_the_reader(read, file, monkeypatch):
    def rewritten_meanwhile(*arguments):
        yield from real(*arguments)
        file.write_text(DUMP[:100])

    real = routes.read_chunks
    monkeypatch.setattr(routes, "read_chunks", rewritten_meanwhile)
    rows, [(_, message)] = read(DUMP)
    assert rows == ()
    assert "changed while it was read" in message


def test_a_missing_file_is_a_problem(file):
    block = read_routes(str(file), HOST1, 11)
    assert rows_of(block) == ()
    assert list(map(str, block.problems)) == [
        f"{file}:0: cannot be read: No such file or directory"
    ]
    assert check_routes(str(file)) == block.problems


def test_memory_is_as_for_one_block(file):
    file.write_text(subnet(600))
    tracemalloc.start()
    block = read_routes(str(file), 600, 600)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(rows_of(block)), block.problems) == (600, ())
    assert peak < file.stat().st_size / 5


def test_line_numbers_hold_in_a_large_file(read):
    text = subnet(200) + "Switch, oops\n"
    assert [line for line, _ in read(text, guid=7, lid=7)[1]] == [text.count("\n")]
