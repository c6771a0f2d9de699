"""Converting CRI-O's registries.conf and its drop-ins to hosts.toml files."""

from pathlib import Path

import click
import msgspec

from cri_shim.cli.convert.hosts import HostTable, get_address_host, is_registry_name
from cri_shim.cli.convert.settings import Conversion, Omission, Setting, remove_userinfo

_SHORT_NAMES_REASON = "a name without a registry always means docker.io"


class _Mirror(msgspec.Struct, rename="kebab"):
    location: str
    insecure: bool = False
    pull_from_mirror: str = "all"


class _Registry(msgspec.Struct, rename="kebab"):
    prefix: str = ""
    location: str = ""
    insecure: bool = False
    blocked: bool = False
    mirror_by_digest_only: bool = False
    mirror: list[_Mirror] = []


class _NameList(msgspec.Struct):
    registries: list[str] = []


class _Version1Lists(msgspec.Struct):
    search: _NameList = msgspec.field(default_factory=_NameList)
    insecure: _NameList = msgspec.field(default_factory=_NameList)
    block: _NameList = msgspec.field(default_factory=_NameList)


class _RegistriesFile(msgspec.Struct):
    registry: list[_Registry] = []
    registries: _Version1Lists = msgspec.field(default_factory=_Version1Lists)


def convert_registries_conf(conversion: Conversion, path: Path) -> None:
    """Fill `conversion.hosts` from the file at `path` and its drop-ins, if they exist."""
    conversion.hosts.peer_directories = [str(path.with_name("certs.d")), "/etc/docker/certs.d"]
    if path.parent.name != "containers":
        conversion.hosts.peer_directories[0] = "/etc/containers/certs.d"
    registries: dict[str, _Registry] = {}  # by prefix, so that a drop-in replaces an entry
    for file in filter(Path.is_file, [path, *sorted(Path(f"{path}.d").glob("*.conf"))]):
        registries |= _read_registries(conversion, file)
    # The deprecated list in crio.conf.
    for name in conversion.take_value(("crio", "image", "insecure_registries"), list[str]) or ():
        registries.setdefault(name, _Registry()).insecure = True
    for prefix, registry in registries.items():
        if is_registry_name(prefix):
            _convert_registry(conversion, prefix, registry)
        else:
            reason = "hosts.toml applies to one whole registry, not to a path or a wildcard"
            if registry.blocked:
                reason += ". It is NOT blocked: set admission.allowed_registries"
            conversion.omissions.append(Omission(f"registry {remove_userinfo(prefix)}", reason))
    for name in ("unqualified-search-registries", "short-name-mode"):
        conversion.omit_setting((name,), _SHORT_NAMES_REASON)
    conversion.omit_setting(("aliases",), _SHORT_NAMES_REASON, show_value=False)
    conversion.omit_setting(("credential-helpers",), "use kubelet's credential providers")


def _read_registries(conversion: Conversion, path: Path) -> dict[str, _Registry]:
    document = conversion.read_file(path)
    try:
        parsed = msgspec.convert(document, _RegistriesFile)
    except msgspec.ValidationError as error:
        raise click.ClickException(f"{path}: {error}") from None
    if search_list := parsed.registries.search.registries:
        document["unqualified-search-registries"] = search_list
    for name in document.keys() - {"registry", "registries"}:
        conversion.add_setting((name,), Setting((name,), document[name], path))
    registries = {(entry.prefix or entry.location).rstrip("/"): entry for entry in parsed.registry}
    for name in parsed.registries.insecure.registries:
        registries.setdefault(name, _Registry()).insecure = True
    for name in parsed.registries.block.registries:
        registries.setdefault(name, _Registry()).blocked = True
    return registries


def _convert_registry(conversion: Conversion, name: str, registry: _Registry) -> None:
    url, server = _build_endpoint(conversion, registry.location or name, registry.insecure)
    if registry.blocked:
        server["capabilities"] = ["push"]  # No pull may use it, but its mirrors still work.
    mirrors = {}
    for mirror in registry.mirror:
        mirror_url, table = _build_endpoint(conversion, mirror.location, mirror.insecure)
        if registry.mirror_by_digest_only or mirror.pull_from_mirror == "digest-only":
            table["capabilities"] = ["pull"]
        elif mirror.pull_from_mirror == "tag-only":
            setting = f'mirror {remove_userinfo(mirror.location)}: pull-from-mirror = "tag-only"'
            conversion.omissions.append(Omission(setting, "it also serves pulls by digest"))
        mirrors[mirror_url] = table
    conversion.hosts.tables[name] = (
        {"server": url} | server | ({"host": mirrors} if mirrors else {})
    )


def _build_endpoint(
    conversion: Conversion, location: str, is_insecure: bool
) -> tuple[str, HostTable]:
    """An insecure host is tried with unverified HTTPS, and then with HTTP."""
    host, _, namespace = location.rpartition("://")[2].rstrip("/").partition("/")
    certificates = conversion.hosts.read_peer_table(get_address_host(host))
    table = {key: value for key, value in certificates.items() if key in ("ca", "client")}
    url = f"{'http' if is_insecure else 'https'}://{host}"
    if is_insecure:
        table["skip_verify"] = True
    if namespace:
        table["override_path"] = True
        url += f"/v2/{namespace}"
    return url, table
