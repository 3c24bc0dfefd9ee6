"""However an editor saved one of the four files, it reads as the clean one."""

import os
from pathlib import Path

import pytest

from ibacm.config import lines
from ibacm.config.addresses import read_addresses
from ibacm.config.hosts import read_hosts
from ibacm.config.lines import ConfigError, Report, read_lines
from ibacm.config.options import read_options
from ibacm.config.routes import read_routes


def through(reader):
    def read(path):
        report = Report(str(path))
        return reader(report), report.problems

    return read


def routes(path):
    block = read_routes(str(path), 0xA1, 11)
    return (block.lids, block.guids, block.parameters), block.problems


FILES = {
    "options": (through(read_options), "log_level 1\nserver_mode loop\ntimeout 500\n"),
    "addresses": (
        through(lambda report: read_addresses(report, True)),
        "7 0 1 default\n192.0.2.1 0 2 0x80ab\n",
    ),
    "hosts": (
        through(read_hosts),
        "host2 fe80::200:0:0:a01\n2001:db8::b fe80::200:0:0:b01\n",
    ),
    "routes": (
        routes,
        'Switch 0xb2, base LID 12, "x", port 0\n0x000B : 0 : 4 : 3\n\n'
        'Channel Adapter 0xa1, base LID 11, "y", port 1\n0x000B : 0 : 4 : 3\n0x000C : 1 : 5 : 16\n',
    ),
}
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "marks of joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "dos end mark": lambda text: text.encode() + b"\x1a",
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "indented": lambda text: ("  " + text.replace("\n", " \n\t")).encode(),
    "indented comments": lambda text: text.replace("\n", "\n  # one, two\n").encode(),
    "trailing comments": lambda text: text.replace("\n", " # one, two\n").encode(),
    "touching comments": lambda text: text.replace("\n", "#one two\n").encode(),
    "long comment": lambda text: b"#" + b"x," * 200_000 + b"\n" + text.encode(),
    "latin-1 comment": lambda text: ("# caf\xe9,\x85 cr\xe8me\n" + text).encode("latin-1"),
    "upper case": lambda text: text.upper().encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16-be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32-le unmarked": lambda text: text.encode("utf-32-le"),
    "utf-32-be unmarked": lambda text: text.encode("utf-32-be"),
    "mark and a stray byte": lambda text: b"\xef\xbb\xbf# caf\xe9\n" + text.encode(),
    "utf-16 cut in a comment": lambda text: (text + "# end").encode("utf-16")[:-1],
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", FILES)
def test_reads_as_the_clean_file(file, kind, saved):
    read, text = FILES[kind]

    def meaning():
        found, problems = read(file)
        if kind == "addresses":
            found = [(line.address, line.device, line.port, line.pkey) for line in found]
        return found, problems

    file.write_text("")
    nothing, _ = meaning()
    file.write_text(text)
    clean, _ = meaning()
    assert clean != nothing
    file.write_bytes(SAVED[saved](text))
    assert meaning() == (clean, ())


@pytest.mark.parametrize("length", [lines.MAX_LINE_LENGTH + 1, 300_000])
@pytest.mark.parametrize("kind", FILES)
def test_a_long_line_costs_only_itself(file, kind, length):
    read, text = FILES[kind]
    file.write_text(text)
    clean, _ = read(file)
    *head, last = text.splitlines(keepends=True)
    file.write_text("".join([*head, "x" * length + "\n", last]))
    found, problems = read(file)
    assert found == clean
    assert [str(problem) for problem in problems] == [
        f"{file}:{len(head) + 1}: the line is longer than 4096 characters; ignored"
    ]


def test_lines_keep_their_numbers_across_chunks(file):
    file.write_bytes(b"".join(b"line %d\r\n\r\n" % number for number in range(1, 40_000, 2)))
    found = list(read_lines(Report(str(file))))
    assert found == [(number, f"line {number}") for number in range(1, 40_000, 2)]


def test_a_file_past_the_limit_is_refused(file):
    file.touch()
    os.truncate(file, lines.MAX_FILE_SIZE + 1)
    for path in file, Path("/dev/zero"):
        with pytest.raises(ConfigError, match="larger than 32 MiB"):
            list(read_lines(Report(str(path))))


def test_a_pipe_with_no_writer_does_not_hang(file):
    os.mkfifo(file)
    assert list(read_lines(Report(str(file)))) == []


def test_problems_are_bounded_and_printable(file):
    file.write_bytes(b"\x1b[2J\xff nonsense\n" * 1000)
    _, problems = through(read_hosts)(file)
    assert len(problems) == 101
    assert problems[-1].message == "and 900 more problems"
    assert all(str(problem).isprintable() for problem in problems)
