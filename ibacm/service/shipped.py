"""The files of the repository's etc/ folder, wherever pip has put them."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

SHIPPED = Path(str(resources.files("ibacm.etc")))


def shipped_text(name: str | Path) -> str:
    return (SHIPPED / name).read_text(encoding="utf-8")
