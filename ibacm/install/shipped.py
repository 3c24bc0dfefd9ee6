"""The files of the repository's etc/ folder, wherever pip has put them."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

SHIPPED = Path(str(resources.files("ibacm.etc")))


def samples() -> list[Path]:
    """Configuration files, drop-ins, alerts and dashboards, for a site to copy."""
    patterns = "rdma/*", "systemd/*.conf", "*/*.yml", "*/*.json"
    return sorted(path for pattern in patterns for path in SHIPPED.glob(pattern))


def shipped_text(name: str | Path) -> str:
    return (SHIPPED / name).read_text(encoding="utf-8")
