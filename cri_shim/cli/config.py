"""`cri-shim config`, and loading the effective configuration from a command's flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from cri_shim.cli.flags import ABSOLUTE_PATH, add_config_options, omit_unset_flags
from cri_shim.config import loader, serialization
from cri_shim.config.settings import Config
from cri_shim.daemon import configuration
lazy from cri_shim.cli.convert import convert_file


def load_effective_config(flags: Mapping[str, Any]) -> Config:
    """Return the configuration for a command's `flags`. Raises `StartupError`."""
    return configuration.load_daemon_config(omit_unset_flags(flags))


def list_loaded_files(flags: Mapping[str, Any]) -> list[Path]:
    """Return the configuration files that are read for a command's `flags`."""
    return loader.list_config_files(Path(flags["config"]) if flags["config"] else None)


@click.group("config")
def command() -> None:
    """Print, check or convert the configuration."""


@command.command("defaults")
def print_defaults() -> None:
    """Print every key, its default and its meaning."""
    click.echo(serialization.format_default_config(), nl=False)


@add_config_options
@command.command("show")
def show_config(**flags: Any) -> None:
    """Print the effective values.

    Those are the file, its drop-ins and the flags together. Passwords and tokens in URLs and in
    plugins' arguments are hidden.
    """
    config = load_effective_config(flags)
    for path in list_loaded_files(flags):
        click.echo(f"# from {str(path)!r}")
    click.echo(serialization.format_effective_config(config), nl=False)


@add_config_options
@command.command("check")
@click.argument("file", required=False, type=ABSOLUTE_PATH)
def check_config(file: str | None, **flags: Any) -> None:
    """Check FILE and its drop-ins. The exit status is 1 if `serve` would reject them."""
    flags["config"] = file or flags["config"]
    load_effective_config(flags)
    paths = list_loaded_files(flags)
    click.echo("\n".join(f"{path}: valid" for path in paths) or "No file: the defaults apply.")


@command.command("convert")
@click.argument("file", type=ABSOLUTE_PATH)
@click.option(
    "--hosts-dir",
    type=ABSOLUTE_PATH,
    metavar="DIR",
    help="Write the mirrors and registry credentials as hosts.toml files below DIR.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def convert_config(file: str, hosts_dir: str | None, as_json: bool) -> None:
    """Print the equivalent of a containerd or CRI-O configuration.

    FILE is config.toml, crio.conf or registries.conf. Its imports and drop-ins are read too.
    Settings that cannot be carried over are listed as comments. No credential is printed.
    """
    click.echo(convert_file(Path(file), Path(hosts_dir) if hosts_dir else None, as_json=as_json))
