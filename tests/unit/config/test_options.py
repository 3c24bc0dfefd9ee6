import re
from pathlib import Path

import attrs
import pytest

from ibacm.config.lines import Report
from ibacm.config.options import Options, read_options

PROJECT = Path(__file__).parents[3]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "opts").write_text(text)
        report = Report(str(tmp_path / "opts"))
        return read_options(report), [(each.line, each.message) for each in report.problems]

    return read


def test_the_defaults_are_those_that_c_writes(read):
    recorded = (PROJECT / "fixtures/ib_acme-output.txt").read_text()
    written = recorded.partition("/run/generated/ibacm_opts.cfg\nlog_file")[2].partition("[exit")[0]
    assert written.count("\n") == 22
    assert read("log_file" + written) == (Options(sa_depth=1), [])


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("timeout = 500", "timeout", 500),
        ("timeout=500", "timeout", 500),
        ("timeout: 500", "timeout", 500),
        ("timeout 0500", "timeout", 500),
        ("LOG_LEVEL 1", "log_level", 1),
        ("log_level 9", "log_level", 2),
        ("log_file STDERR", "log_file", "stderr"),
        ("log_file /Var/a#b=c", "log_file", "/Var/a#b=c"),
        ('log_file "/var/my log"', "log_file", "/var/my log"),
        ("server_mode Open", "server_mode", "open"),
        ("server_port 65535", "server_port", 65535),
        ("acme_plus_kernel_only TRUE", "acme_plus_kernel_only", True),
        ("acme_plus_kernel_only 0x1", "acme_plus_kernel_only", True),
        ("support_ips_in_addr_cfg 2", "support_ips_in_addr_cfg", True),
        ("serve_stale 0", "serve_stale", False),
        ("addr_timeout -1", "addr_timeout", -1),
        ("retries 0", "retries", 0),
        ("sa_depth 8\nsa_depth auto", "sa_depth", None),
        ("min_mtu 4096", "min_mtu_code", 5),
        ("min_rate 2", "min_rate_code", 2),
        ("min_rate 2.5", "min_rate", 2),
        ("min_rate 400", "min_rate_code", 21),
        ("route_preload full_opensm_v1", "route_preload", "opensm_full_v1"),
        ("addr_preload acm_hosts\naddr_preload no", "addr_preload", "none"),
        ("provider ibacmp 0xFE80000000000000\nprovider ibacmp default", "provider", "ibacmp"),
        ("metrics_listen [::1]:9125", "metrics_listen", ("::1", 9125)),
        ("metrics_listen localhost:9125", "metrics_listen", ("localhost", 9125)),
        ("metrics_listen :9125", "metrics_listen", ("0.0.0.0", 9125)),
        ("metrics_listen a:1\nmetrics_listen off", "metrics_listen", None),
    ],
)
def test_values(read, line, name, value):
    options, problems = read(line)
    assert (getattr(options, name), problems) == (value, [])


@pytest.mark.parametrize(
    ("line", "valid", "in_force"),
    [
        ("addr_prot sa", "acm", "addr_prot acm"),
        ("timeout 2s", "milliseconds", "timeout 2000"),
        ("timeout 1_000", "milliseconds", "timeout 2000"),
        ("timeout 99999999999", "milliseconds", "timeout 2000"),
        ("timeout", "milliseconds", "timeout 2000"),
        ("min_rate 401", "300, 400, 600", "min_rate 10"),
        ("min_mtu 1500", "256, 512, 1024, 2048, 4096", "min_mtu 2048"),
        ("min_mtu 8192", "256, 512, 1024, 2048, 4096", "min_mtu 2048"),
        ("server_port 65536", "1 to 65535", "server_port 6125"),
        ("sa_depth 0", "auto", "sa_depth auto"),
        ("route_timeout -2", "-1 for never", "route_timeout -1"),
        ("announce maybe", "yes, no", "announce yes"),
        ("metrics_listen 9125", "HOST:PORT", "metrics_listen off"),
        ("provider ibssa default", "plug-ins are not loaded", "provider ibacmp"),
    ],
)
def test_a_mistyped_option_names_the_valid_values_and_the_one_in_force(read, line, valid, in_force):
    options, [(number, message)] = read(f"retries 7\n{line}\nlog_level 1\n")
    assert options == Options(retries=7, log_level=1)
    assert number == 2
    assert valid in message.partition("(valid: ")[2]
    assert message.endswith(f"using {in_force}")


@pytest.mark.parametrize("text", ["timeout 5\ntimeout x", "timeout x\ntimeout 5", "timeout 5 s"])
def test_the_value_in_force_is_that_of_the_whole_file(read, text):
    options, [(_, message)] = read(text)
    assert options.timeout == 5
    assert message.endswith("using timeout 5")


def test_an_unknown_option_warns_once(read):
    assert read("smdb_dump 1\nSMDB_DUMP 2\nloglevel 2\n")[1] == [
        (1, "unknown option 'smdb_dump'; ignored"),
        (3, "unknown option 'loglevel' (did you mean log_level?); ignored"),
    ]


@pytest.mark.parametrize("name", attrs.fields_dict(Options))
def test_the_manuals_give_every_option_with_its_default(name):
    default = Options().line(name).split()[1]
    assert f"| `{name}` | `{default}` |" in (PROJECT / "docs/configuration.md").read_text()
    page = (PROJECT / "etc/man/ibacm_opts.cfg.5").read_text().replace("\\-", "-")
    assert f'.BR {name} " ({default})"' in page


def test_the_sample_holds_defaults_in_lines_that_c_can_read(read):
    sample = (PROJECT / "etc/rdma/ibacm_opts.cfg").read_text()
    assert read(sample) == (Options(), [])
    assert read(re.sub(r"(?m)^# (\w+ \S+)$", r"\1", sample)) == (Options(sa_depth=1), [])
    # C reads 119 bytes at a time, and would take the rest of a comment for an option.
    assert max(map(len, sample.splitlines())) < 119
