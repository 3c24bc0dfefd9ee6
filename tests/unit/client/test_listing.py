"""The order and layout of `acme cache list`, which prints an entry at a time."""

import json
import random
from argparse import Namespace

import pytest

from ib_acme.commands.listing import list_entries
from ibacm.admin.protocol import Row
from ibacm.admin.schema import EndpointId
from libacm.addresses import Address
from libacm.path import PathRecord


class Daemon:
    """Lists `node0` and up on two endpoints, in any order."""

    def __init__(self, count):
        self.count = count

    def listing(self):
        path = bytes(PathRecord(dlid=12)).hex()
        for pkey in 0xFFFF, 0x8002:
            for number in random.Random(1).sample(range(self.count), self.count):
                key = Address.name(f"node{number}").key.hex()
                row = Row(key, {}, "READY", path, "fe80::1", 1.0, number, "peer", "SA", 0)
                yield EndpointId(device="mlx5_0", port=1, pkey=pkey), row

    def status(self):
        return Namespace(endpoints=[])


def show(count, as_json):
    assert list_entries(Daemon(count), Namespace(glob=None, json=as_json, sources=False)) == 0


@pytest.mark.parametrize("count", [0, 1, 120])
def test_json_is_laid_out_as_one_indented_array(count, capsys):
    show(count, as_json=True)
    text = capsys.readouterr().out
    entries = json.loads(text)
    assert text == json.dumps(entries, indent=2) + "\n"
    assert [(each["pkey"], each["destination"]) for each in entries] == [
        (pkey, f"node{number}") for pkey in (0xFFFF, 0x8002) for number in range(count)
    ]


def test_columns_are_as_wide_as_the_widest_row(capsys):
    show(12, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert [lines[0], lines[1], lines[-1]] == [
        "DESTINATION  STATE  GID      LID  SL  MTU  GB/S  AGE  HITS  ORIGIN    ENDPOINT",
        "node0        READY  fe80::1   12   0    -     -  1s      0  peer, SA  mlx5_0/1/0xffff",
        "node11       READY  fe80::1   12   0    -     -  1s     11  peer, SA  mlx5_0/1/0x8002",
    ]
