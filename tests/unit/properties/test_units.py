"""Whatever a site's systemd unit holds, the drop-in made from it is one that starts the daemon."""

import shlex
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ibacm import cli
from ibacm.install import units

PROGRAMS = units.Programs(Path("/opt/bin/ibacm"), Path("/opt/bin/acme"))
STARTS = ["/usr/sbin/ibacm", "-ibacm", "@/usr/sbin/ibacm acmd", "/usr/bin/taskset 1 ibacm"]
PATHS = st.text("ab/.ibcm #;", min_size=1).map(lambda text: f"/{text}")
ARGUMENTS = st.sampled_from([["-P"], ["-D"], ["--systemd"]]) | st.tuples(
    st.sampled_from(["-A", "-O"]), PATHS
)
BREAKS = st.sampled_from([" ", "\t", " \\\n  ", "\\\n# a remark \\\n"])
PIECES = st.sampled_from([*STARTS, " -O", " -P", " ", "'", '"', "\\\n", "\n", "ExecStart="])


def read(content):
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder, units.SERVICE)
        unit.write_bytes(b"[Service]\nExecStart=" + content)
        return units.carry_over([unit]), units.drop_in("", PROGRAMS, [unit])


@given(st.sampled_from(STARTS), st.lists(ARGUMENTS, max_size=4), BREAKS)
def test_the_daemons_arguments_are_carried_over_whole(start, arguments, space):
    words = [word for argument in arguments for word in argument]
    carried, _ = read(space.join([start, *map(shlex.quote, words)]).encode())
    assert (shlex.split(carried.arguments), carried.left_out) == (words, "")
    cli._parse(words)


@given(st.lists(PIECES.map(str.encode) | st.binary(max_size=4), max_size=12).map(b"".join))
def test_any_unit_gives_one_command_of_ours_with_closed_quotes(content):
    carried, drop_in = read(content)
    commands = [line for line in drop_in.split("\n") if line.startswith("ExecStart=")]
    ours = f"{carried.prefixes}/opt/bin/ibacm {carried.arguments}".rstrip()
    assert commands == ["ExecStart=", f"ExecStart={ours}"]
    shlex.split(carried.arguments)
