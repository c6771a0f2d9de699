"""The flags of `serve`, which every command that reads the configuration takes too.

Their help and choices come from the configuration's schema, which is imported lazily:
loading it would slow every start of the daemon.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
lazy from click.shell_completion import CompletionItem

lazy from cri_shim.config import schema

_METAVARS = {
    "socket": "PATH",
    "root": "DIR",
    "state": "DIR",
    "runtime": "NAME_OR_PATH",
    "cgroup_driver": None,
    "network": None,
    "cni_conf_dir": "DIR",
    "cni_bin_dir": "DIR",
    "hosts_dir": "DIR",
    "log_level": None,
}


class _AbsolutePath(click.Path):
    """An absolute path, because `doctor` reuses a daemon's flags. Symlinks are not resolved."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value:  # as from an unset variable, which must not mean the default
            self.fail("the path is empty", param, ctx)
        return str(Path(value).absolute())


ABSOLUTE_PATH = _AbsolutePath()


class _KeyOption(click.Option):
    @property
    def _key_schema(self) -> schema.KeySchema:
        return schema.get_top_level_key(self.name or "")

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        key = self._key_schema
        default = key.default if isinstance(key.default, str) else ", then ".join(key.default)
        usage = f"{self.opts[0]} {self.metavar or '|'.join(key.choices)}"
        return usage, f"{key.description}  [default: {default}]"

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        parameter_type = ABSOLUTE_PATH if self.metavar else click.Choice(self._key_schema.choices)
        return parameter_type.shell_complete(ctx, self, incomplete)


def add_config_options(command: click.Command) -> click.Command:
    """Add the flags of `serve` to `command`, and return it."""
    config_help = (
        "The configuration file. Those in config.d beside it are read too.  "
        "[default: /etc/cri-shim/config.toml, if it exists]"
    )
    command.params += [
        click.Option(["--config"], type=ABSOLUTE_PATH, metavar="FILE", help=config_help),
        *(_create_option(name, metavar) for name, metavar in _METAVARS.items()),
    ]
    return command


def omit_unset_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return `flags` without the unset ones, which must not override the file's values."""
    return {name: value for name, value in flags.items() if value not in (None, ())}


def _create_option(name: str, metavar: str | None) -> click.Option:
    return _KeyOption(
        [f"--{name.replace('_', '-')}"],
        type=ABSOLUTE_PATH if metavar == "DIR" else None,
        metavar=metavar,
        multiple=name == "cni_bin_dir",
    )
