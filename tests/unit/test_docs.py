"""The manual and the man pages agree with the code."""

import ast
import contextlib
import functools
import io
import re
from pathlib import Path

import attrs
import pytest

from ib_acme import cli as acme
from ibacm import cli as ibacm
from ibacm.config.options import Options
from ibacm.daemon import RELOADABLE

PROJECT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "tests/guest/README.md",
    "tests/lab/rig/README.md",
    *sorted(f"docs/{page.name}" for page in PROJECT.glob("docs/*.md")),
]
FLAG = re.compile(r"(?<![\w\]}-])--?[A-Za-z][\w-]*")


def read(name):
    return (PROJECT / name).read_text(encoding="utf-8").replace("\\-", "-")


@functools.cache
def help_of(program, *subcommand):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        {"acme": acme, "ibacm": ibacm}[program].main([*subcommand, "--help"])
    return output.getvalue()


def subcommands():
    of_cache = re.findall(r"(?m)^    (\w+)  ", help_of("acme", "cache"))
    assert of_cache
    return [*(f"cache {name}" for name in of_cache), *sorted(acme.SUBCOMMANDS.keys() - {"cache"})]


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", text)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = (PROJECT / page).parent / path if path else PROJECT / page
        assert target.exists()
        assert not anchor or anchor in anchors(read(target))


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if page.startswith("docs/") and page not in read(PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_real_subcommands_and_flags(page):
    command = r"(?m)(?:`|^ *(?:\$ )?(?:sudo )?|/bin/)(acme|ibacm) ([^`#;&|>\n]*)"
    code = re.findall(r"(?ms)^```.*?^```|`[^`]+`|^    [^\n]*", read(page))
    for program, arguments in re.findall(command, "\n".join(code)):
        words = re.match(r"(cache )?[a-z]*", arguments)[0]
        assert not words or words in subcommands()
        known = FLAG.findall(help_of(program, *words.split()))
        assert set(FLAG.findall(arguments)) <= set(known), f"{program} {arguments}"


def test_the_man_pages_have_every_subcommand_and_long_flag():
    def long_flags(text):
        return set(re.findall(r"--[a-z][a-z-]*", text)) - {"--help", "--version"}

    page = read("etc/man/acme.1").partition("\n")[2]
    items = re.findall(r'\.TP\n\.B[RI]? "?((?:cache )?[a-z]+)', page)
    assert sorted(items) == sorted(subcommands())
    helps = [help_of("acme", *each.split()) for each in ("", *subcommands())]
    assert long_flags(page) == long_flags("".join(helps)) - long_flags(help_of("ibacm"))
    assert long_flags(read("etc/man/ibacm.8")) == long_flags(help_of("ibacm"))


def test_the_options_table_has_the_options_and_marks_the_reloadable_ones():
    row = r"(?m)^\| `(\w+)` \| `.*?` \| (reload|restart) \|"
    rows = re.findall(row, read("docs/configuration.md"))
    assert sorted(name for name, _ in rows) == sorted(attrs.fields_dict(Options))
    assert {name for name, command in rows if command == "reload"} == RELOADABLE


def test_the_man_page_marks_the_options_that_need_a_restart():
    items = re.findall(r"(?ms)^\.BR (\w+) \" \((.*?)^\.[TS]", read("etc/man/ibacm_opts.cfg.5"))
    marked = {name for name, text in items if "Needs a restart." in text}
    assert marked == attrs.fields_dict(Options).keys() - RELOADABLE


def test_the_options_table_and_the_man_page_agree_on_what_c_ignores():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `.*?` \| \w+ \| no \|", read("docs/configuration.md"))
    section = read("etc/man/ibacm_opts.cfg.5").partition("THE C DAEMON IGNORES")[2]
    assert rows
    assert set(rows) == set(re.findall(r'(?m)^\.BR (\w+) " \(', section))


def test_each_log_message_is_in_the_source():
    # Parsed, so that a message split over lines is one string. Docstrings do not count.
    strings = "\0".join(
        child.value
        for file in PROJECT.glob("ibacm/**/*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if not isinstance(node, ast.Expr)
        for child in ast.iter_child_nodes(node)
        if isinstance(child, ast.Constant) and isinstance(child.value, str)
    )
    section = read("docs/operating.md").partition("## Log messages")[2].partition("\n## ")[0]
    messages = re.findall("`(.*?)`", "".join(re.findall(r"(?m)^\|[^|]*", section)))
    parts = [part for message in messages for part in message.split(" ... ")]
    assert parts
    assert [part for part in parts if part not in strings] == []
