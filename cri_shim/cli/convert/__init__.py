"""`cri-shim config convert`: the configuration of containerd or CRI-O, as cri-shim's."""

import json
from collections.abc import Iterator
from pathlib import Path

import click
import tomli_w

from cri_shim.cli.convert.containerd import convert_containerd
from cri_shim.cli.convert.crio import convert_crio, list_crio_files
from cri_shim.cli.convert.registries_conf import convert_registries_conf
from cri_shim.cli.convert.settings import NO_EQUIVALENT, Conversion, read_toml
from cri_shim.config.peer_files import PeerFormat, identify_peer_format
from cri_shim.config.settings import Config

# For a file whose settings are all comments, or have the same names as cri-shim's.
_FORMATS_BY_FILE_NAME: dict[str, PeerFormat] = {
    "crio.conf": "CRI-O",
    "registries.conf": "registries.conf",
}
_SHARED_KEYS = frozenset({"root", "state", "metrics"})


def convert_file(path: Path, hosts_directory: Path | None, *, as_json: bool) -> str:
    """Return the conversion of the peer's file at `path`, as TOML or with `as_json` as JSON.

    The hosts.toml files that it needs are written below `hosts_directory`, if that is given.
    """
    conversion = _convert_settings(path)
    hosts = conversion.hosts
    hosts.copy_hidden_tables()
    hosts.validate_addresses()
    files = hosts.format_files(hide_secrets=True)
    directory = hosts_directory or Config().hosts_dir
    directories = [str(directory)] * bool(files or hosts_directory) + hosts.peer_directories
    conversion.set_value("hosts_dir", ":".join(dict.fromkeys(directories)) or str(directory))
    if hosts_directory:
        hosts.write_files(hosts_directory)
    files_by_path = {str(directory / name): text for name, text in files.items()}
    if not as_json:
        return "\n".join(_format_toml(conversion, files_by_path, is_written=bool(hosts_directory)))
    return json.dumps(
        {
            "files": list(map(str, conversion.files)),
            "config": conversion.config,
            "hosts_files": files_by_path,
            "hosts_files_written": bool(hosts_directory),
            "not_converted": [omission._asdict() for omission in conversion.omissions],
        }
    )


def _convert_settings(path: Path) -> Conversion:
    conversion = Conversion()
    if path.name == "crio.conf.d":
        path = path.with_name("crio.conf")
    match _identify_file(path):
        case "containerd":
            convert_containerd(conversion, path)
        case "CRI-O":
            convert_crio(conversion, path)
        case "registries.conf":
            convert_registries_conf(conversion, path)
            conversion.omit_remaining({})
    return conversion


def _identify_file(path: Path) -> PeerFormat:
    if path.name == "crio.conf" and list_crio_files(path):  # Recent packages have only drop-ins.
        return "CRI-O"
    try:
        document = read_toml(path)
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
    if peer_format := identify_peer_format(document) or _FORMATS_BY_FILE_NAME.get(path.name):
        return peer_format
    if document.keys() <= _SHARED_KEYS and (document or path.name == "config.toml"):
        return "containerd"
    raise click.ClickException(
        f"{path} has no setting of containerd or CRI-O; expected containerd's config.toml, "
        "or CRI-O's crio.conf or registries.conf"
    )


def _format_toml(
    conversion: Conversion, hosts_files: dict[str, str], *, is_written: bool
) -> Iterator[str]:
    yield from (_format_comment(f"Converted from {file}") for file in conversion.files)
    yield ""
    yield tomli_w.dumps(conversion.config)
    if hosts_files:
        yield from _format_hosts_files(hosts_files, is_written=is_written)
    explained = [item for item in conversion.omissions if item.reason != NO_EQUIVALENT]
    if explained:
        yield "# Not carried over:"
        for setting, reason in explained:
            yield _format_comment(f"  {setting}")
            yield _format_comment(f"      {reason}")
        yield ""
    if others := [item.setting for item in conversion.omissions if item.reason == NO_EQUIVALENT]:
        yield "# Not carried over, because there is no equivalent:"
        yield from (_format_comment(f"  {setting}") for setting in others)


def _format_hosts_files(files: dict[str, str], *, is_written: bool) -> Iterator[str]:
    if is_written:
        yield "# These registry files were written. Credentials are hidden here."
    else:
        yield "# Not carried over yet: the registry settings need these files. To write them, with"
        yield f"# their credentials, run this command again with --hosts-dir {Config().hosts_dir}"
    yield "# A mirror gets a pod's imagePullSecrets only if you add `forward_credentials = true`."
    for path, text in files.items():
        yield _format_comment(f"  {path}")
        yield from (_format_comment(f"      {line}") for line in text.split("\n") if line)
    yield ""


def _format_comment(text: str) -> str:
    """A line break in a peer's value must not end the comment."""
    return f"# {text if text.isprintable() else ascii(text)}"
