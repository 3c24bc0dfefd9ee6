"""The daemon's configuration files, as a start, a reload and a dry run each read them."""

from __future__ import annotations

import os

import attrs

from .load import Config, load_config, why_unwritable
from .options import ADDRESS_FILE, OPTIONS_FILE

KnownHosts = dict[str, dict[bytes, bytes]]  # `Config.hosts`, by the path of its file


@attrs.frozen
class ConfigFiles:
    """The paths from the command line; None stands for the usual one."""

    options: str | None
    addresses: str | None

    def load(self, *, strict: bool = False, known_hosts: KnownHosts | None = None) -> Config:
        """Only a file that was asked for by name is missed. `strict` raises `ConfigError`."""
        return load_config(
            *self._paths(), strict=strict, required=self._named(), known_hosts=known_hosts
        )

    def reload(self, running: Config) -> Config:
        """Raises `ConfigError` if a file cannot be read, or is gone."""
        required = [*self._named(), *running.files]
        config = load_config(
            *self._paths(), strict=True, required=required, running=running.options
        )
        if why_unwritable(config.options, "log_file"):  # it stays where it is, SIGHUP or not
            options = attrs.evolve(config.options, log_file=running.options.log_file)
            return attrs.evolve(config, options=options)
        return config

    def gone(self, running: Config) -> list[str]:
        return [
            path for path in self._paths() if path in running.files and not os.path.exists(path)
        ]

    def _named(self) -> list[str]:
        return [path for path in (self.options, self.addresses) if path]

    def _paths(self) -> tuple[str, str]:
        return self.options or OPTIONS_FILE, self.addresses or ADDRESS_FILE
