"""The address and hosts files, and what becomes of files that cannot be read."""

import os

import pytest

from ibacm.config.addresses import default_addresses
from ibacm.config.lines import ConfigError
from ibacm.config.load import Config, load_config
from libacm.addresses import Address, Gid

PRELOAD = "addr_preload acm_hosts\naddr_data_file hosts\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(strict=False, required=(), **files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return load_config("opts", "addr", strict=strict, required=required)

    return load


def test_address_lines(load):
    config = load(
        opts="support_ips_in_addr_cfg 1",
        addr="a d 1 DEFAULT\nb d 2 0x8002 x\nb d 2 8002\n192.0.2.1 e 1 2b4\n2001:db8::1 e 1 ffff",
    )
    assert config.problems == ()
    assert [(line.address, line.device, line.port, line.pkey) for line in config.addresses] == [
        (Address.name("a"), "d", 1, None),
        (Address.name("b"), "d", 2, 0x8002),
        (Address.of("192.0.2.1"), "e", 1, 0x2B4),
        (Address.of("2001:db8::1"), "e", 1, 0xFFFF),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a d 1", "expected 'address device port pkey'"),
        ("a d 0 default", "port cannot be '0'"),
        ("a d one default", "port cannot be 'one'"),
        ("a d 1 0x18002", "P_Key cannot be"),
        ("a d 1 0x8000", "P_Key cannot be"),
        ("a d 1 defualt", "P_Key cannot be"),
        ("192.0.2.1 d 1 default", "support_ips_in_addr_cfg"),
        ("192.0.2.256 d 1 default", "not a valid IP address"),
        ("2001:db8::1/64 d 1 default", "not a valid IP address"),
        ("a\x07 d 1 default", "not printable"),
        ("x" * 65 + " d 1 default", "longer than 64 bytes"),
    ],
)
def test_a_bad_address_line_costs_only_itself(load, line, cause):
    config = load(addr=f"first d 1 default\n{line}\nlast d 1 default\n")
    assert [line.text for line in config.addresses] == ["first", "last"]
    [problem] = map(str, config.problems)
    assert problem.startswith("addr:2: ") and cause in problem


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b", "expected 'name-or-IP GID'"),
        ("b 0x0002c90300010701", "is not a GID"),
        ("b ::", "not the GID of a port"),
        ("b ff12:401b::1", "not the GID of a port"),
        ("A fe80::1", "was fe80::9 above; using fe80::1"),
    ],
)
def test_a_bad_hosts_line_costs_only_itself(load, line, cause):
    config = load(opts=PRELOAD, hosts=f"192.0.2.3 FE80::C 3 x\na fe80::9\n{line}\n")
    assert config.hosts[Address.of("192.0.2.3").key] == Gid("fe80::c").packed
    assert len(config.hosts) == 2
    [problem] = map(str, config.problems)
    assert problem.startswith("hosts:3: ") and cause in problem


def test_hosts_are_read_only_when_asked_for(load):
    assert load(opts="addr_data_file hosts", hosts="a fe80::1").hosts == {}


def test_default_addresses():
    ports = [("a", 1), ("a", 2), ("b", 1)]
    assert list(map(str, default_addresses("n7.example.org", ports, active=("a", 2)))) == [
        "n7-1 a 1 default",
        "n7 a 2 default",
        "n7-2 a 2 default",
        "n7-3 b 1 default",
    ]
    assert [line.text for line in default_addresses("x" * 64, ports)] == ["x" * 64]
    assert default_addresses("n7", []) == []


@pytest.mark.parametrize("strict", [False, True])
def test_no_files_mean_the_defaults(load, strict):
    assert load(strict) == Config()


def test_an_empty_address_file_is_not_a_missing_one(load):
    assert load(addr="").addresses == ()


@pytest.mark.parametrize("name", ["opts", "addr", "hosts"])
def test_a_file_that_goes_or_turns_unreadable(load, tmp_path, name):
    files = load(opts=PRELOAD, addr="", hosts="").files
    (tmp_path / name).unlink()
    with pytest.raises(ConfigError, match=f"^{name}:0: cannot be read: No such file"):
        load(strict=True, required=files)
    (tmp_path / name).mkdir()
    with pytest.raises(ConfigError, match="Is a directory"):
        load(strict=True)
    assert list(map(str, load().problems)) == [f"{name}:0: cannot be read: Is a directory"]


def test_a_strict_load_needs_the_route_file(load):
    with pytest.raises(ConfigError, match=r"^routes:0: "):
        load(strict=True, opts="route_preload opensm_full_v1\nroute_data_file routes")
    assert load(strict=True, routes="").problems == ()


def test_480_000_hosts_with_the_longest_names_load_whole(load):
    lines = (f"n{number:063} fe80::1:{number % 48_000:x}\n" for number in range(480_000))
    config = load(opts=PRELOAD, hosts="".join(lines))
    assert (len(config.hosts), config.problems) == (480_000, ())
    assert config.hosts[Address.of(f"n{479_999:063}").key] == Gid("fe80::1:bb7f").packed
    assert len(set(map(id, config.hosts.values()))) == 48_000


def test_a_hosts_file_past_its_limit_is_a_problem(load):
    load(opts=PRELOAD, hosts="")
    os.truncate("hosts", (128 << 20) + 1)
    assert list(map(str, load().problems)) == ["hosts:0: cannot be read: it is larger than 128 MiB"]
