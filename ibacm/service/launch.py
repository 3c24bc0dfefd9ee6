"""How the daemon was started, so that it can be started again."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple


class Launch(NamedTuple):
    """The paths are absolute, since a detached daemon works in the root folder."""

    program: list[str]
    options_path: str | None  # None stands for the usual one
    address_path: str | None
    under_systemd: bool

    @classmethod
    def of(cls, options_path: str | None, address_path: str | None, under_systemd: bool) -> Launch:
        # Links stay as they are: an upgrade may point one at the new release.
        script = os.path.abspath(sys.argv[0])
        is_script = os.path.isfile(script) and os.access(script, os.X_OK)
        return cls(
            [script] if is_script else [sys.executable, "-m", "ibacm"],
            options_path and os.path.abspath(options_path),
            address_path and os.path.abspath(address_path),
            under_systemd,
        )

    def command(self, mode: str = "") -> list[str]:
        """By default, the one that carries on in this process."""
        command = [*self.program, mode or ("--systemd" if self.under_systemd else "-P")]
        for flag, path in ("-O", self.options_path), ("-A", self.address_path):
            command += [flag, path] if path else []
        return command
