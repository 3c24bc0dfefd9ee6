"""`@FILE`, as schedulers, MPI launchers and parallel shells write it."""

import contextlib
import resource
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ib_acme.hosts.destinations import read_node_sets
from ib_acme.hosts.hostlist import read_hosts

SINFO = "batch* up infinite 2 idle cn[1-2]\ngpu up 1-00:00:00 1 down* cn3\nnew up 30:00 0 n/a\n"
SINFO_N = "cn1  1  batch*  idle\ncn1  1  gpu2  idle\ncn2  1  batch*  mix\ncn3  1  batch*  down*\n"
THREE_HOSTS = {
    "plain": "cn1\ncn2 cn3\n",
    "repeats side by side": "cn1 cn2\ncn3 cn2\n",
    "repeats": "cn1\ncn1\nCN1\ncn[1-2]\ncn3\ncn2\n",
    "sinfo -N -h": SINFO_N,
    "sinfo -N": f"NODELIST NODES PARTITION STATE\n{SINFO_N}",
    "sinfo -N -l": f"Fri Dec 25 09:00:00 2026\nNODELIST NODES PARTITION STATE\n{SINFO_N}",
    "sinfo -h": SINFO,
    "sinfo": f"PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\n{SINFO}",
    "sinfo -R": "REASON USER TIMESTAMP NODELIST\nNot responding root 2026-01-02T03:04 cn1,cn[2-3]",
    "sinfo -h -o '%n %t'": "cn1 idle\ncn2 alloc\ncn3 drain*\n",
    "sinfo -o '%P|%N'": "PARTITION|NODELIST\nbatch*|cn1,cn2\ngpu|cn3\n",
    "slurm.conf": "NodeName=DEFAULT CPUs=4\nNodeName=cn[1-3] Sockets=2 State=UNKNOWN\n",
    "SLURM_HOSTFILE": "cn1*4\ncn2*2,cn3\n",
    "Torque's nodes": "cn1 np=4 bigmem ib\ncn2 np=4 gpus=2\ncn3\n",
    "PBS's ppn": "cn1:ppn=4\ncn2:ppn=4\ncn3\n",
    "pbsnodes -l": "cn1 down\ncn2 offline,down\ncn3 job-exclusive\n",
    "LSB_HOSTS": "cn1 cn1 cn2 cn2 cn3\n",
    "LSB_MCPU_HOSTS": "cn1 4 cn2 4 cn3 1\n",
    "LSF's counts": "4*cn1\n4*cn2\ncn3\n",
    "LSF's affinity": "cn1 0,1\ncn1 2,3\ncn2 0,1,2\ncn3 0\n",
    "bhosts": "HOST_NAME STATUS JL/U MAX\ncn1 ok - 4\ncn2 closed - 4\ncn3 unavail - 1\n",
    "PE_HOSTFILE": "cn1 4 all.q@cn1 UNDEFINED\ncn2 4 all.q@cn2 <NULL>\ncn3 2 b.q@cn3 0,0:0,1\n",
    "qhost": "HOSTNAME ARCH NCPU\n--------\nglobal - -\ncn1 lx-amd64 4\ncn2 lx-amd64 4\ncn3 - -\n",
    "qselect": "all.q@cn1\nall.q@cn2\nb.q@cn2\nall.q@cn3\n",
    "Open MPI": "cn1 slots=4 max_slots=8\nuser@cn2 slots = 2 port=2222\ncn3\n",
    "rank file": "rank 0=cn1 slot=0\nrank 1=cn2 slot=1:0-2\nrank 2=cn3 slot=0\n",
    "MPICH": "cn1:4\ncn2:128 binding=user:0,1 ifhn=cn2-ib\ncn3\n",
    "pssh": "root@cn1:2222\ncn2:2222 root\nadmin@cn3\n",
    "a list in a cell": 'Rack,Hostname\n1,"cn1, cn[2, 3]"\n',
    "Lustre, by name": "cn1@o2ib\ncn[2-3]@o2ib1\n",
    "empty first cells": "Hostname\tRack\ncn1\t\n\tr1\ncn2\tr2\ncn3\tr2\n",
    "empty cells at both ends": "\tHostname\tNote\n\tcn1\tnew\n2\tcn2\t\n\tcn3\t\n",
    "indented": "\tNODELIST STATE\n\tcn1 idle\n\tcn[2-3] idle\n",
    "spreadsheet": 'sep=;\nRack;Host;Note\n1;cn1;\n1;"cn2";"a; b"\n;;\n2;cn3;new\nTotal;3;\n',
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text):
        (tmp_path / "hosts").write_text(text)
        return read_hosts("@hosts")

    return read


@pytest.mark.parametrize("kind", THREE_HOSTS)
def test_each_machine_once_and_no_other_column(read, kind):
    assert read(THREE_HOSTS[kind]) == ["cn1", "cn2", "cn3"]


@pytest.mark.parametrize(
    "text",
    [
        "login cn1 cn2 head",
        "cn1 login\ncn2 cn3",
        "cn1, login\ncn2, head",
        "11 12 0x1f",
        "192.0.2.1 192.0.2.2 fe80::1",
        "cn1:6125 cn1:7000 [::1]:6125 /run/a.sock run/b.sock",
        "node\nhost",
        "cn1,cn2\ncn3,cn4",
        "alpha beta\ngamma delta",
        "cn1 gpu1\ngpu2 cn2",
        "login head\ncn1 cn2",
        "login,head\ncn1,cn2,cn3",
        "cn1:625\ncn2\ncn3",
        "web1 db1\nmail2 dns3",
        "cn1:625\ncn2:6125",
        "cn1:625,\ncn2:625",
        "cn1:625 cn2:625",
    ],
)
def test_plain_lists_are_taken_as_they_are(read, text):
    assert read(text) == text.replace(",", " ").split()


def test_node_sets_side_by_side_are_no_table(read):
    assert read("a[1-2] b[1]\na3 b[2-3]") == ["a1", "a2", "b1", "a3", "b2", "b3"]


def test_a_destination_has_no_port_so_a_number_is_a_count(tmp_path):
    (tmp_path / "hosts").write_text("cn1:4\ncn2:2048\ncn1:4\nfe80::1\n")
    assert read_node_sets([f"@{tmp_path}/hosts"]) == ["cn1", "cn2", "fe80::1"]


def test_etc_hosts_gives_one_address_for_each_machine(read):
    assert read(
        "127.0.0.1 localhost localhost.localdomain\n::1 localhost ip6-localhost\n"
        "ff02::1 ip6-allnodes\n192.0.2.1 cn1.example cn1\n2001:db8::1 cn1.example cn1\n"
        "192.0.2.2\tcn2 # rack 1\n127.0.0.3 cn3\n"
    ) == ["192.0.2.1", "192.0.2.2", "127.0.0.3"]


@pytest.mark.parametrize(
    "text",
    [
        "192.0.2.1@o2ib\n192.0.2.2@o2ib1\n192.0.2.1@tcp0\n",
        "192.0.2.[1-2]@o2ib\n",
        "192.0.2.1@o2ib,192.0.2.2@o2ib\n",
        "12345-0@lo\n12345-192.0.2.1@o2ib\n12345-192.0.2.2@o2ib\n",  # lctl ping
        "Hostname,Rack\n192.0.2.1@o2ib,1\n192.0.2.2@o2ib,1\n",
    ],
)
def test_lustre_addresses_give_their_ip_addresses(read, text):
    assert read(text) == ["192.0.2.1", "192.0.2.2"]


def test_pdsh_includes(tmp_path):
    (tmp_path / "all").write_text("cn1\n#include rack2\n#include the rest later\ncn4\n")
    (tmp_path / "rack2").write_text("cn[2-3]\n#include all\n")
    assert read_hosts(f"@{tmp_path}/all") == ["cn1", "cn2", "cn3", "cn4"]
    (tmp_path / "rack2").write_text("\ncn[3-2]\n")
    with pytest.raises(ValueError, match="rack2:2: the range"):
        read_hosts(f"@{tmp_path}/all")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cn1\n#include gone", "2: the included file gone cannot be read: No such file"),
        ("cn1\n@compute", "2: '@compute' is not a host"),
        ("cn[1-5]!cn3", "1: 'cn1!cn3' is not a host"),
        ("cn[1-3]\n-cn2", "2: '-cn2' is not a host"),
        ("cn[1-3]\n^cn2", r"2: '\^cn2' is not a host"),
        ("cn*", r"1: 'cn\*' is not a host"),
        ("cn[1-9/2]", "1: '1-9/2' is neither"),
        ("compute: cn[1-4]", "1: 'compute:' is not a service"),
        ("cn1/0+cn2/0", "1: .* is not a host"),
        ("cn1\n  state = free", "2: '=' is not a host"),
        ("batch 4 cn[1-4]", "1: it is unclear which column"),
        ("cn1 4 cn2 4\ncn3 4", "1: it is unclear which column"),
        ("cn1 rack1\ncn2 rack1", "2: 'rack1' repeats as a column"),
        ("cn1 alice\ncn2 bob", "1: 'cn1' and 'alice' look like columns"),
        ("cn1,alice\ncn2,bob\ncn3,", "1: 'cn1' and 'alice' look like columns"),
        ("server;rack\ncn1;r1\ncn2;r2", "2: 'cn1' and 'r1' look like columns"),
        ("cn1 192.0.2.1\ncn2 192.0.2.2", "1: 'cn1' and '192.0.2.1' look like columns"),
        ("192.0.2.1,cn1\n192.0.2.2,cn2", "1: '192.0.2.1' and 'cn1' look like columns"),
        ("cn1.example cn1\ngpu1.example gpu1\ncn2.example cn2", "1: 'cn1.example' and 'cn1'"),
        ("Host\ncn1\ncn2", "1: 'Host' may be a title or a host"),
        ("Our nodes\nrack,node\nr1,cn1", "2: column titles stand below other text"),
        ("cn1\ncn2:4\ncn3:128", "2: 4 in 'cn2:4' may be a TCP port or MPI's count"),
        ("cn1 batch 32", "1: '32' is a number"),
        ("1 cn1\n2 cn2", "1: '1' is a number"),
        ("192.0.2.1 cn1\n192.0.2.2 cn1", "2: 'cn1' has the address 192.0.2.1 above"),
        ("Our nodes\nHOSTNAME\ncn1", "2: column titles stand below other text"),
        ("Server,Location\ncn1,r1", "1: 'Server' and 'Location' may be column titles"),
        ("Owner;Room;Note\nalice;lab;\nbob;hall;new", "1: 'Owner' and 'Room' may be column"),
        ("primary,backup\ncn1,cn2\ncn3,cn4", "1: 'primary' and 'backup' may be column titles"),
        ("Server Location\ncn1 r1", "1: 'Server' and 'Location' may be column titles"),
        ("Rack,Hostname\n1,cn1\n2,cn2 old", "3: the host 'cn2 old' has a space"),
        ("Hostname\nlogin node", "2: the host 'login node' has a space"),
        ("cn1\ncn2@tcp1", "2: 'cn2@tcp1' may be a Lustre address, or a user at the host tcp1"),
        ("27@gni", "1: '27@gni' may be a Lustre address"),
        ("192.0.2.1@02ib", "1: '02ib' is no Lustre network"),
        ("192.0.2.1@o2ib:/scratch", "1: .* looks like a Lustre mount source"),
        ("192.0.2.1@o2ib:192.0.2.2@o2ib", "1: .* looks like a Lustre mount source"),
        ("Rack\nr1\nr2", "1: 'Rack' may be a title or a host"),
        ("Rack,Hostname\n#REF!,cn1\n2,cn2", "2: #REF! makes this row a comment"),
        ("USER NODELIST STATE\ncn1 idle", "2: 2 columns stand under 3 titles"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(read, text, message):
    with pytest.raises(ValueError, match=f"^hosts:{message}"):
        read(text)


WORDS = ["cn1", "cn[1-2]", "4", "idle", "NODELIST", "192.0.2.1", "#include", *' ,;"@*:=/[]\n\0\x1b']


@given(st.lists(st.sampled_from(WORDS)).map("".join))
def test_any_file_gives_distinct_hosts_or_a_value_error(text):
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/hosts", "w") as file:
        file.write(text.replace("#include", "#include x"))
        file.flush()
        hosts = None
        with contextlib.suppress(ValueError):
            hosts = read_hosts(f"@{file.name}")
    assert hosts is None or 0 < len(hosts) == len(set(hosts))
    assert all(host.isprintable() or "/" in host for host in hosts or ())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["-s", "a[1-999999]", "-d", "b[1-999999]"], "999,998,000,001 lookups"),
        (["-d", "x" * 100_000 + "[1-999999]"], "expands to more than 64,000,000 characters"),
        (["-P", "@sets"], "sets:2: 'b1-[1-999999]', with the hosts before it, has more than"),
    ],
)
def test_too_many_names_are_refused_within_a_gigabyte(tmp_path, argv, message):
    (tmp_path / "sets").write_text("".join(f"b{number}-[1-999999]\n" for number in range(1000)))
    result = subprocess.run(
        [sys.executable, "-m", "ib_acme", *argv],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert len(result.stderr) < 300


def test_several_arguments_share_the_limit():
    with pytest.raises(ValueError, match="with the hosts before it"):
        read_hosts("a[1-999999]", "b[1-999999]")
