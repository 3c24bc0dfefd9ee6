"""Bash completion, made from the programs' own parsers."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import ib_acme.cli
import ibacm.cli

_SCRIPT = """\
# Completion for {names}, generated from the parsers of the command line.
_{program}() {{
    local -A words=(
{table}
    )
    local command={program} word
    for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
        [[ ${{words["$command $word"]+set}} ]] && command+=" $word"
    done
    # After an option that takes a value, offer its choices. With none, bash offers files.
    [[ $2 != -* && ${{words["$command=$3"]+set}} ]] && command+="=$3"
    mapfile -t COMPREPLY < <(compgen -W "${{words[$command]}}" -- "$2")
}}
complete -o default -F _{program} {names}
"""


class _Found(BaseException):
    pass


def scripts() -> dict[str, str]:
    """The script for each program."""
    acme = dict(_words("acme", _parser_of(ib_acme.cli.main, ["--help"])))
    for name in ib_acme.cli.SUBCOMMANDS:
        acme["acme"].append(name)
        acme.update(_words(f"acme {name}", _parser_of(ib_acme.cli.main, [name, "--help"])))
    daemon = dict(_words("ibacm", _parser_of(ibacm.cli.main, ["--help"])))
    script = _script("acme", "acme ib_acme", acme)
    return {"acme": script, "ib_acme": script, "ibacm": _script("ibacm", "ibacm", daemon)}


def _script(program: str, names: str, words: dict[str, list[str]]) -> str:
    rows = (f"        ['{key}']='{' '.join(offered)}'" for key, offered in words.items())
    return _SCRIPT.format(program=program, names=names, table="\n".join(rows))


def _parser_of(main: Callable[[list[str]], int], argv: list[str]) -> argparse.ArgumentParser:
    """Each program builds its parser as it runs, so run it until it would print its help."""
    patch = mock.patch.object(argparse._HelpAction, "__call__", side_effect=_Found)
    with patch as show_help, contextlib.suppress(_Found):
        main(argv)
    parser: argparse.ArgumentParser = show_help.call_args.args[0]
    return parser


def _words(command: str, parser: argparse.ArgumentParser) -> Iterator[tuple[str, list[str]]]:
    """What may follow this command, each of its subcommands, and each `command=option`."""
    words: list[str] = []
    for action in parser._actions:
        choices = [str(choice) for choice in action.choices or ()]
        words += action.option_strings or choices
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _words(f"{command} {name}", subparser)
        elif action.nargs != 0:
            yield from ((f"{command}={option}", choices) for option in action.option_strings)
    yield command, words
