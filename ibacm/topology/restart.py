"""What a daemon hands to the next one, and when that may trust it.

No port event reaches us between two daemons. So a restored cache starts suspect, and is as it was
only once it is clear that there was no event: the gap was short, the port reads the same, and the
SA still knows our group membership, which a new SM or a pulled cable would have ended.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs
import trio

from ..base.context import Context
from ..cache import snapshot
from ..cache.preload import apply_settings
from ..cache.snapshot import Document
from ..cache.state import PAST
from ..cache.trust import RouteFileTrust
from .devices import Devices
from .endpoint import Endpoint
from .port import Port

LONGEST_GAP = 10.0  # announcements and notices are missed meanwhile

# What a snapshot with a good checksum but wrong contents could raise.
_MALFORMED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError


def take_snapshot(context: Context, devices: Devices, boot_time: float) -> bytes:
    now = trio.current_time()
    document = {
        "boot_time": boot_time,
        "counters": context.totals.dump(),
        "statistics": context.statistics.dump(),
        "usage": context.usage.dump(),
        "first_lids": {guid.hex(): lid for guid, lid in context.first_lids.items()},
        "port_numbers": devices.addressing.numbering.dump(),
        "used_ports": devices.history.dump(),
        "refuted_lines": {
            key: snapshot.dump_refuted(lines) for key, lines in context.refuted_lines.items()
        },
        "endpoints": {
            _identity(endpoint): {
                "port": _conditions(endpoint),
                "route_file": (not port.preloader.trust.is_outdated, port.preloader.trust.version),
                "route_file_doubted_at": port.preloader.trust.doubted_at,
                "cache": snapshot.dump_cache(endpoint.cache, now),
            }
            for port in devices.ports
            for endpoint in port.endpoints
        },
    }
    return snapshot.encode(document)


class Restorer:
    """Gives each endpoint its cache as it opens. Anything wrong means a cold cache."""

    def __init__(
        self, context: Context, devices: Devices, data: bytes, boot_time: Callable[[], float]
    ) -> None:
        self._context = context
        self._boot_time = boot_time
        self._saved_at = 0.0
        self._endpoints: Document = {}
        try:
            document = snapshot.decode(data)
            self._saved_at = float(document["boot_time"])
            context.totals.restore(document["counters"])
            context.statistics.restore(document["statistics"])
            if "usage" in document:
                context.usage.restore(document["usage"])
            for guid, lid in document["first_lids"].items():
                context.first_lids[bytes.fromhex(guid)] = lid
            devices.addressing.numbering.restore(document.get("port_numbers", [{}, {}]))
            devices.history.restore(document.get("used_ports", []))
            for key, lines in document.get("refuted_lines", {}).items():
                context.refuted_lines[key] = snapshot.restore_refuted(lines)
            self._endpoints = dict(document["endpoints"])
        except _MALFORMED as error:
            self._give_up(error)

    def restore(self, port: Port, endpoint: Endpoint) -> None:
        saved = self._endpoints.pop(_identity(endpoint), None)
        if saved is None:
            return
        cache, gap = endpoint.cache, self._boot_time() - self._saved_at
        now = self._context.wall_time()
        try:
            snapshot.restore_cache(cache, saved["cache"], trio.current_time() - gap)
            is_unchanged = 0 <= gap <= LONGEST_GAP and saved["port"] == _conditions(endpoint)
            file_trust = _file_trust(saved, now)
        except _MALFORMED as error:
            cache.clear()
            self._give_up(error)
            return
        if saved["cache"].get("settings") != attrs.asdict(cache.settings):
            for _ in apply_settings(cache, self._context.random.random):
                pass  # nobody is being served yet
        port.preloader.restore(file_trust)
        cache.trust.begin_gap(cache.tick())
        file_trust.begin_gap(now)

        def conclude(was_quiet: bool) -> None:
            cache.trust.end_gap(was_quiet=was_quiet)
            file_trust.end_gap(was_quiet=was_quiet)
            cache.tick()
            verdict = "valid" if was_quiet else "suspect, so each path is checked on its next use"
            self._context.log.info("%s: the restored cache is %s", endpoint.info, verdict)

        if is_unchanged and not endpoint.peers.why_disabled:
            endpoint.groups.check_membership_first(conclude)
        else:
            conclude(False)

    def _give_up(self, error: Exception) -> None:
        self._endpoints = {}
        reason = error if type(error) is ValueError else "it is damaged"
        self._context.report(f"starting with a cold cache: cannot use the snapshot: {reason}")


def _file_trust(saved: Document, now: float) -> RouteFileTrust:
    is_trusted, version = saved["route_file"]
    # 0.2.0 did not store when it had begun to doubt the file.
    doubted_at = float(saved.get("route_file_doubted_at", PAST if is_trusted else now))
    return RouteFileTrust(version, not is_trusted, doubted_at)


def _identity(endpoint: Endpoint) -> str:
    """What every cached path holds, so a cache is of no use if any of it has changed."""
    info = endpoint.info
    return f"{info.state.gid} {info.state.lid} {info.state.lmc} {info.pkey:#06x}"


def _conditions(endpoint: Endpoint) -> Document:
    state, options = endpoint.info.state, endpoint.info.context.options
    return {
        **{name: getattr(state, name) for name in ("sm_lid", "mtu", "rate", "subnet_timeout")},
        "gids": list(state.gids),
        "pkeys": list(state.pkeys),
        "group": [options.addr_prot, options.min_mtu, options.min_rate],
    }
