"""The Container Device Interface (CDI): specs that describe how to add a device to a container."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci import devices, process
from cri_shim.oci.config_decoding import decode_yaml_config
from cri_shim.oci.config_files import ConfigDirectoryCache, InvalidConfigFile
from cri_shim.oci.context import RuntimeFeatures, SpecDraft
from cri_shim.oci.hooks import EnvironmentEntry, HookCommand
from cri_shim.oci.spec import (
    Device,
    HookStage,
    IntelRdt,
    Linux,
    Mount,
    NetDevice,
    User,
    normalize_container_path,
)

_ANNOTATION_PREFIX = "cdi.k8s.io/"
_KIND_PATTERN = r"[A-Za-z][\w.-]*/[A-Za-z][\w.-]*"
_NAME_PATTERN = r"[A-Za-z0-9][\w.:-]*"
_DEFAULT_FILE_MODE = 0o666

NonEmptyString = Annotated[str, Meta(min_length=1)]
Uint32 = Annotated[int, Meta(ge=0, lt=2**32)]


class _CdiStruct(Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    """Rejects unknown keys, as the CDI library does."""


class CdiDeviceNode(_CdiStruct):
    """An entry of `deviceNodes`."""

    path: NonEmptyString
    host_path: str = ""
    type: Literal["", "b", "c", "u", "p"] = ""
    major: Uint32 = 0
    minor: Uint32 = 0
    file_mode: Uint32 | None = None
    permissions: Annotated[str, Meta(pattern="^([rwm]*|none)$")] = ""
    uid: Uint32 | None = None
    gid: Uint32 | None = None

    def add_to_draft(self, draft: SpecDraft) -> None:
        """Add this device and its cgroup rule to `draft`."""
        host_path = self.host_path or self.path
        access = "" if self.permissions == "none" else self.permissions or "rwm"
        device = self._build_device(host_path, draft.spec.process.user)
        devices.add_device(draft, device, host_path, access)

    def _build_device(self, host_path: str, user: User) -> Device:
        """Omitted attributes come from the file at `host_path`, and the owner from `user`."""
        device_type = "c" if self.type == "u" else self.type
        path = normalize_container_path(self.path)
        exists = os.path.exists(host_path)
        host_device = devices.build_device_node(path, os.stat(host_path)) if exists else None
        if device_type == "p" or (device_type and self.major):
            mode = host_device.file_mode if host_device else _DEFAULT_FILE_MODE
            device = Device(path, device_type, self.major, self.minor, mode, uid=0, gid=0)
        elif host_device and device_type in ("", host_device.type):
            device = host_device
            if self.major:
                device.major = self.major
                device.minor = self.minor
        else:
            raise InvalidRequest(
                f"hostPath {host_path} is missing, or is not a device of the declared type"
            )
        if self.file_mode is not None:
            device.file_mode = self.file_mode & 0o7777
        device.uid = user.uid if self.uid is None else self.uid
        device.gid = user.gid if self.gid is None else self.gid
        return device


class CdiMount(_CdiStruct):
    """An entry of `mounts`."""

    host_path: NonEmptyString
    container_path: NonEmptyString
    options: list[str] | None = None
    type: str = ""

    def to_spec(self, *, has_user_namespace: bool) -> Mount:
        """Return the spec's mount. Without `type`, it is a bind mount.

        With `has_user_namespace`, a bind mount is idmapped, as by the CDI library.
        """
        fs_type = self.type or "bind"
        options = list(self.options or ())
        if fs_type == "bind" and {"bind", "rbind"}.isdisjoint(options):
            options.insert(0, "rbind")  # runc detects a bind mount by its options only
        if has_user_namespace and {"idmap", "ridmap"}.isdisjoint(options):
            if "rbind" in options:
                options.append("ridmap")
            elif "bind" in options:
                options.append("idmap")
        return Mount(
            normalize_container_path(self.container_path), fs_type, self.host_path, options
        )


class CdiHook(HookCommand, kw_only=True, forbid_unknown_fields=True):
    """An entry of `hooks`."""

    hook_name: HookStage


class CdiNetDevice(_CdiStruct):
    """An entry of `netDevices`."""

    host_interface_name: NonEmptyString
    name: NonEmptyString


class CdiIntelRdt(_CdiStruct):
    """The value of `intelRdt`."""

    clos_id: Annotated[str, Meta(pattern=r"\A(/|(?!\.\.?\Z)[^/\n]*)\Z")] = field(
        default="", name="closID"
    )
    l3_cache_schema: str = ""
    mem_bw_schema: str = ""
    schemata: list[str] | None = None
    enable_monitoring: bool = False
    enable_cmt: bool = field(default=False, name="enableCMT")
    enable_mbm: bool = field(default=False, name="enableMBM")

    def to_spec(self) -> IntelRdt:
        """Return the spec's `linux.intelRdt`."""
        return IntelRdt(
            clos_id=self.clos_id,
            l3_cache_schema=self.l3_cache_schema,
            mem_bw_schema=self.mem_bw_schema,
            schemata=list(self.schemata or ()),
            enable_monitoring=self.enable_monitoring,
            enable_cmt=self.enable_cmt,
            enable_mbm=self.enable_mbm,
        )


class ContainerEdits(_CdiStruct):
    """The changes that a device, or a whole CDI spec, makes to a container."""

    env: list[EnvironmentEntry] | None = None
    device_nodes: list[CdiDeviceNode] | None = None
    net_devices: list[CdiNetDevice] | None = None
    hooks: list[CdiHook] | None = None
    mounts: list[CdiMount] | None = None
    intel_rdt: CdiIntelRdt | None = None
    additional_gids: list[Uint32] | None = None

    def apply_to_draft(self, draft: SpecDraft, features: RuntimeFeatures) -> None:
        """Apply the edits to `draft`. Raise `Unsupported` for one that `features` lacks."""
        spec = draft.spec
        spec.process.env = process.merge_environment(spec.process.env, self.env or ())
        user = spec.process.user
        nonzero_gids = filter(None, self.additional_gids or ())
        user.additional_gids = sorted({*user.additional_gids, *nonzero_gids})
        for device_node in self.device_nodes or ():
            device_node.add_to_draft(draft)
        has_user_namespace = bool(spec.linux.uid_mappings)
        spec.mounts += [
            mount.to_spec(has_user_namespace=has_user_namespace) for mount in self.mounts or ()
        ]
        for hook in self.hooks or ():
            hook.add_to_spec(spec, [hook.hook_name])
        self._apply_optional_edits(spec.linux, features)

    def _apply_optional_edits(self, linux: Linux, features: RuntimeFeatures) -> None:
        """An older runtime would silently ignore these fields."""
        for net_device in self.net_devices or ():
            name = net_device.host_interface_name
            if not features.has_net_devices:
                raise Unsupported(f"{features.version} cannot move the network device {name!r}")
            linux.net_devices[name] = NetDevice(net_device.name)
        if self.intel_rdt:
            features.require_rdt()
            linux.intel_rdt = self.intel_rdt.to_spec()


class CdiDevice(_CdiStruct):
    """An entry of `devices`."""

    name: Annotated[str, Meta(pattern=f"^{_NAME_PATTERN}$")]
    container_edits: ContainerEdits
    annotations: dict[str, str] | None = None


class CdiSpec(_CdiStruct):
    """The top level of a CDI spec file."""

    cdi_version: Annotated[str, Meta(pattern=r"^v?(0\.[1-8]|1\.[01])\.0$")]
    kind: Annotated[str, Meta(pattern=f"^{_KIND_PATTERN}$")]
    devices: Annotated[list[CdiDevice], Meta(min_length=1)]
    container_edits: ContainerEdits | None = None
    annotations: dict[str, str] | None = None


class CdiRegistry:
    """The CDI specs in `directories`. A later directory has priority. All methods block."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self._directories = directories
        self._files = ConfigDirectoryCache(directories, decode_cdi_spec, ".json", ".yaml", ".yml")

    def inject_devices(
        self, draft: SpecDraft, names: Sequence[str], features: RuntimeFeatures
    ) -> None:
        """Apply to `draft` the edits of the devices `names`, each of the form vendor/class=name."""
        files = self._files.load_files() if names else {}
        applied_paths: set[Path] = set()
        for name in names:
            path, cdi_spec, device = self._find_device(name, files)
            try:
                if cdi_spec.container_edits and path not in applied_paths:
                    cdi_spec.container_edits.apply_to_draft(draft, features)
                applied_paths.add(path)
                device.container_edits.apply_to_draft(draft, features)
            except (InvalidRequest, Unsupported) as error:
                raise type(error)(f"the CDI device {name} of {path}: {error}") from error

    def list_errors(self) -> list[str]:
        """Return an error message for each invalid file."""
        return _list_file_errors(self._files.load_files())

    def _find_device(
        self, name: str, files: dict[Path, CdiSpec | InvalidConfigFile]
    ) -> tuple[Path, CdiSpec, CdiDevice]:
        if not re.fullmatch(f"{_KIND_PATTERN}={_NAME_PATTERN}", name):
            raise InvalidRequest(f"the CDI device {name!r} is not of the form vendor/class=name")
        matches = [
            (path, cdi_spec, device)
            for path, cdi_spec in files.items()
            if isinstance(cdi_spec, CdiSpec)
            for device in cdi_spec.devices
            if f"{cdi_spec.kind}={device.name}" == name
        ]
        if not matches:
            directories = ", ".join(map(str, self._directories))
            errors = "".join(f"; cannot read {message}" for message in _list_file_errors(files))
            raise InvalidRequest(f"the CDI device {name} is in no spec in {directories}{errors}")
        last_directory = matches[-1][0].parent
        paths = [str(path) for path, _, _ in matches if path.parent == last_directory]
        if len(paths) > 1:
            raise InvalidRequest(f"the CDI device {name} is defined twice: {' and '.join(paths)}")
        return matches[-1]


def decode_cdi_spec(data: bytes) -> CdiSpec:
    """Decode `data`, the content of a JSON or YAML spec file."""
    return decode_yaml_config(data, CdiSpec)


def get_requested_devices(config: cri.ContainerConfig) -> list[str]:
    """Return the CDI device names in the `CDI_devices` and the annotations of `config`.

    The pod's annotations are ignored: its author writes those, and a device plugin the container's.
    """
    names = [device.name for device in config.CDI_devices]
    for key, value in sorted(config.annotations.items()):
        if key.startswith(_ANNOTATION_PREFIX):
            names += map(str.strip, value.split(","))
    return list(dict.fromkeys(names))


def _list_file_errors(files: dict[Path, CdiSpec | InvalidConfigFile]) -> list[str]:
    return [str(file) for file in files.values() if isinstance(file, InvalidConfigFile)]
