"""The node name map of infiniband-diags: `GUID "name"` lines that replace node descriptions."""

from __future__ import annotations

import re

from ibacm.config.lines import ConfigError, Report, quoted, read_lines

# The closing quote is gone if the name holds " #", as in "Rack #2", which starts a comment.
_LINE = re.compile(
    r"""(0[xX][0-9a-fA-F]{1,16}|[1-9][0-9]{0,19})(?:\s+["'“”]?([^"“”#]*?)["'“”]?\s*)?(?:#.*)?"""
)


def read_name_map(path: str) -> dict[int, str]:
    """The name for each GUID. As in those tools, the first line for a GUID counts.

    Raises ValueError, naming the file and the line.
    """
    report = Report(path)
    names: dict[int, str] = {}
    try:
        for number, text in read_lines(report):
            if not (match := _LINE.fullmatch(text)):
                example = '0x0002c90300001234 "node1 mlx5_0"'
                report.add(number, f"expected a line such as {example}, not {quoted(text)}")
            elif match[2]:
                names.setdefault(int(match[1], 0), match[2])
    except ConfigError as error:
        raise ValueError(f"{path} {error.problem.message}") from None
    if report.problems:
        raise ValueError(report.problems[0])
    if not names:
        raise ValueError(f"{path} names no node")
    return names
