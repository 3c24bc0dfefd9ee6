"""The options file: `name value` lines, of which the last for each name wins."""

from __future__ import annotations

import difflib
import re
from typing import Any

import attrs

from libacm.path import MTU_BYTES, RATE_GBPS
from libacm.wire import DEFAULT_PORT

from . import values
from .lines import Report, quoted, read_lines, split_words
from .values import Kind, choice, number, one_of

CONFIG_FOLDER = "/etc/rdma"
OPTIONS_FILE = f"{CONFIG_FOLDER}/ibacm_opts.cfg"
ADDRESS_FILE = f"{CONFIG_FOLDER}/ibacm_addr.cfg"

_MTU_CODES = {size: code for code, size in MTU_BYTES.items()}
_RATE_CODES = dict(sorted((int(gbps), code) for code, gbps in RATE_GBPS.items()))  # 2 is 2.5
_SETTING = re.compile(r"([^\s=:]*)(?::|\s*=)?\s*(.*)", re.DOTALL)


def _option(default: object, kind: Kind) -> Any:
    return attrs.field(default=default, metadata={"kind": kind})


@attrs.frozen(kw_only=True)
class Options:
    """Every option, in the file's own unit."""

    log_file: str = _option("/var/log/ibacm.log", values.LOG_TARGET)
    log_level: int = _option(0, values.LEVEL)
    umad_debug_level: int = _option(0, values.LEVEL)
    lock_file: str = _option("/run/ibacm.pid", values.PATH)
    addr_prot: str = _option("acm", choice("acm", "none"))
    addr_timeout: int = _option(1440, values.MINUTES)
    route_prot: str = _option("sa", choice("sa", "acm"))
    route_timeout: int = _option(-1, values.MINUTES)
    loopback_prot: str = _option("local", choice("local", "none"))
    server_port: int = _option(DEFAULT_PORT, number("1 to 65535", 1, 65535))
    server_mode: str = _option("unix", choice("unix", "loop", "open"))
    acme_plus_kernel_only: bool = _option(False, values.YES_OR_NO)
    timeout: int = _option(2000, number("a whole number of milliseconds, from 1", 1))
    retries: int = _option(2, number("a whole number from 0", 0))
    resolve_depth: int = _option(1, values.DEPTH)
    sa_depth: int | None = _option(None, values.DEPTH_OR_AUTO)
    send_depth: int = _option(1, values.DEPTH)
    recv_depth: int = _option(1024, values.DEPTH)
    min_mtu: int = _option(2048, one_of({str(size): size for size in _MTU_CODES}))
    min_rate: int = _option(10, one_of({str(rate): rate for rate in _RATE_CODES}, {"2.5": 2}))
    route_preload: str = _option(
        "none", choice("none", "opensm_full_v1", no="none", full_opensm_v1="opensm_full_v1")
    )
    route_data_file: str = _option(f"{CONFIG_FOLDER}/ibacm_route.data", values.PATH)
    addr_preload: str = _option("none", choice("none", "acm_hosts", no="none"))
    addr_data_file: str = _option(f"{CONFIG_FOLDER}/ibacm_hosts.data", values.PATH)
    support_ips_in_addr_cfg: bool = _option(False, values.YES_OR_NO)
    provider_lib_path: str = _option("/usr/lib/ibacm", values.PATH)
    provider: str = _option(
        "ibacmp", attrs.evolve(choice("ibacmp"), valid="ibacmp, as C plug-ins are not loaded")
    )
    sa_transport: str = _option("verbs", choice("verbs", "umad"))
    serve_stale: bool = _option(True, values.YES_OR_NO)
    sa_notices: bool = _option(False, values.YES_OR_NO)
    announce: bool = _option(True, values.YES_OR_NO)
    route_key: str = _option("none", choice("none", "service_id"))
    negative_timeout: int = _option(5, number("a whole number of seconds, or 0 for off", 0))
    kernel_requests: bool = _option(True, values.YES_OR_NO)
    route_prefetch: str = _option("no", choice("no", "yes", "all", false="no", true="yes"))
    prefetch_spread: int | None = _option(None, values.SECONDS_OR_AUTO)
    route_audit: int = _option(60, number("a whole number of seconds, or 0 for off", 0))
    observe: bool = _option(False, values.YES_OR_NO)
    metrics_listen: tuple[str, int] | None = _option(None, values.LISTENER)

    @property
    def min_mtu_code(self) -> int:
        return _MTU_CODES[self.min_mtu]

    @property
    def min_rate_code(self) -> int:
        return _RATE_CODES[self.min_rate]

    def line(self, name: str) -> str:
        """One option as the file would spell it."""
        return f"{name} {_KINDS[name].show(getattr(self, name))}"


_KINDS: dict[str, Kind] = {field.name: field.metadata["kind"] for field in attrs.fields(Options)}


def read_options(report: Report, running: Options | None = None) -> Options:
    """A bad line leaves its option as it was, or as it is `running`. Raises `ConfigError`."""
    settings: dict[str, Any] = {}
    unknown: set[str] = set()
    # Reported last, since a later line may yet change the value in force.
    mistakes: list[tuple[int, str, str]] = []
    for line, text in read_lines(report):
        name, rest = _SETTING.findall(text)[0]
        name, words = name.lower(), split_words(rest)
        if name not in _KINDS:
            if name not in unknown:
                unknown.add(name)
                report.add(line, _unknown_option(name or text, suggest=len(unknown) < 100))
        elif mistake := _apply(name, words, settings):
            mistakes.append((line, name, mistake))
    kept = {name: getattr(running, name) for _, name, _ in mistakes} if running else {}
    options = Options(**{**kept, **settings})
    for line, name, mistake in mistakes:
        report.add(line, f"{mistake} (valid: {_KINDS[name].valid}); using {options.line(name)}")
    return options


def _apply(name: str, words: list[str], settings: dict[str, Any]) -> str | None:
    """Set the option if the first word allows it, and say what is wrong with the line."""
    if not words:
        return f"{name} has no value"
    try:
        settings[name] = _KINDS[name].parse(words[0])
    except ValueError:
        return f"{name} cannot be {quoted(words[0])}"
    # A provider's name is followed by its subnet.
    extra = words[2:] if name == "provider" else words[1:]
    if extra and "#" not in words[0]:
        return f"{name} is followed by {quoted(' '.join(extra))}, which is ignored"
    return None


def _unknown_option(name: str, suggest: bool) -> str:
    similar = difflib.get_close_matches(name, _KINDS, n=1, cutoff=0.75) if suggest else []
    hint = f" (did you mean {similar[0]}?)" if similar else ""
    return f"unknown option {quoted(name)}{hint}; ignored"
