"""Finds the daemon's arguments in an ExecStart, even behind a wrapper such as taskset or sh -c."""

from __future__ import annotations

import re
from collections.abc import Iterator

import attrs

# A word keeps its quotes, for the drop-in. A shell operator or a lone quote is a word too.
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|[^\s"'\\;<>|&])+|\S""")
_COMPLETE_ARGUMENT = re.compile(r"--systemd|-[DP]+|-[DP]*[AO].+|\$\w+|\$\{\w+\}")
_PREFIXED = re.compile(r"""^(["']?)([-@+!:]*)""")
_TAKES_FILE = re.compile(r"-[DP]*[AO]")


@attrs.frozen
class CarriedOver:
    arguments: str
    left_out: str  # what followed them, or the whole command if it does not name the daemon
    prefixes: str = ""  # systemd's, such as the - that ignores a failure


def daemon_arguments(command: str) -> CarriedOver:
    quote, prefixes, rest = _PREFIXED.split(command, maxsplit=1)[1:]
    text = quote + rest
    if "@" in prefixes:  # the second word is then only the name of the process
        text = re.sub(r"^(\S+)\s+\S+", r"\1", text)
    # A wrapper's own argument may be `ibacm` too, as in `systemd-cat -t ibacm`.
    best = min(
        _candidates(text),
        key=lambda candidate: bool(candidate.left_out),
        default=CarriedOver("--systemd", command),
    )
    return attrs.evolve(best, prefixes=prefixes.replace("@", ""))


def _candidates(text: str) -> Iterator[CarriedOver]:
    words, previous = list(_WORD.finditer(text)), ""
    for index, word in enumerate(words):
        is_quoted = word[0][0] == word[0][-1] and word[0][0] in "\"'"
        if is_quoted and re.fullmatch(r"-[a-z]*c", previous):
            yield from _candidates(word[0][1:-1])
        elif _bare(word).rpartition("/")[2] == "ibacm" and not _TAKES_FILE.fullmatch(previous):
            yield _leading_arguments(text, words[index + 1 :])
        previous = _bare(word)


def _leading_arguments(text: str, words: list[re.Match[str]]) -> CarriedOver:
    count = 0
    while count < len(words):
        has_value = count + 1 < len(words) and words[count + 1][0] not in "\"'\\;<>|&"
        if _COMPLETE_ARGUMENT.fullmatch(_bare(words[count])):
            count += 1
        elif _TAKES_FILE.fullmatch(_bare(words[count])) and has_value:
            count += 2
        else:
            break
    rest = text[words[count].start() :] if count < len(words) else ""
    return CarriedOver(" ".join(word[0] for word in words[:count]), rest)


def _bare(word: re.Match[str]) -> str:
    return re.sub("[\"']", "", word[0])
