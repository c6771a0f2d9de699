"""Device nodes in a container, and the cgroup rules that allow access to them."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.oci import mounts
from cri_shim.oci.context import ContainerContext, SpecDraft
from cri_shim.oci.spec import Device, DeviceRule, normalize_container_path

# The runtime adds rules for the default devices: null, zero, random, the terminals and so on.
DENY_ALL = DeviceRule(allow=False, access="rwm")
_ALLOW_ALL = DeviceRule(allow=True, access="rwm")
_DEVICE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}
# Entries of the host's /dev that each container has its own instance of.
_EXCLUDED_NAMES = {"console", "ptmx", "pts", "shm", "mqueue", "fd", ".lxc", ".lxd-mounts", ".udev"}


def add_container_devices(
    draft: SpecDraft, context: ContainerContext, *, owned_by_user: bool
) -> None:
    """Add the devices that `context` requests to `draft`, and all host devices if privileged.

    The pod's handler can withhold the host devices.
    With `owned_by_user`, the container's uid and gid, unless 0, own each requested device.
    """
    linux = draft.spec.linux
    linux.devices = []
    is_privileged = context.config.linux.security_context.privileged
    pod = context.pod
    if is_privileged and pod.features.has_host_devices and not pod.privileged_without_host_devices:
        linux.devices = [device for _, device in _find_devices("/dev", "/dev")]
        linux.resources.devices = [_ALLOW_ALL]
    user = draft.spec.process.user
    for request in context.config.devices:
        for host_path, device in _resolve_request(request):
            if owned_by_user:
                device.uid = user.uid or device.uid
                device.gid = user.gid or device.gid
            add_device(draft, device, host_path, request.permissions or "rwm")


def add_device(draft: SpecDraft, device: Device, host_path: str, access: str) -> None:
    """Add `device`, a copy of `host_path`, to `draft`, replacing any device at the same path.

    `access` is any of the letters r, w and m. If it is empty, no cgroup rule is added.
    """
    linux = draft.spec.linux
    linux.devices = [other for other in linux.devices or () if other.path != device.path]
    linux.devices.append(device)
    draft.device_sources[device.path] = host_path
    rules = linux.resources.devices
    if device.type in ("b", "c") and access and _ALLOW_ALL not in rules:
        rules.append(
            DeviceRule(
                allow=True, access=access, type=device.type, major=device.major, minor=device.minor
            )
        )


def bind_renamed_devices(draft: SpecDraft) -> None:
    """Replace each device of `draft` whose host path differs from its path by a bind mount.

    In a user namespace the runtime cannot call mknod, and binds the host file of the same path.
    """
    spec = draft.spec
    remaining = []
    for device in spec.linux.devices or ():
        host_path = draft.device_sources.get(device.path, device.path)
        if host_path == device.path:
            remaining.append(device)
        else:
            spec.mounts.append(mounts.build_bind_mount(host_path, device.path, read_only=False))
    spec.linux.devices = remaining


def build_device_node(path: str, status: os.stat_result) -> Device | None:
    """Return a device at container `path` with the attributes in `status`, if it is a device."""
    if (device_type := _DEVICE_TYPES.get(stat.S_IFMT(status.st_mode))) is None:
        return None
    return Device(
        path=path,
        type=device_type,
        major=os.major(status.st_rdev),
        minor=os.minor(status.st_rdev),
        file_mode=stat.S_IMODE(status.st_mode),
        uid=status.st_uid,
        gid=status.st_gid,
    )


def _resolve_request(request: cri.Device) -> list[tuple[str, Device]]:
    """Return the device that `request` names, or all those in its directory, with host paths."""
    host_path = request.host_path
    prefix = f"the device {host_path!r}"
    if not host_path.startswith("/"):
        raise InvalidRequest(f"{prefix}: host_path must be an absolute path")
    if "\0" in host_path + request.container_path:
        raise InvalidRequest(f"{prefix}: host_path or container_path contains a NUL character")
    if set(request.permissions) - set("rwm"):
        raise InvalidRequest(
            f"{prefix}: permissions {request.permissions!r} may contain only r, w and m"
        )
    path = normalize_container_path(request.container_path or host_path)
    try:
        device = build_device_node(path, os.stat(host_path))
        devices = [(host_path, device)] if device else list(_find_devices(host_path, path))
    except NotADirectoryError:
        devices = []
    except OSError as error:
        raise InvalidRequest(f"{prefix}: {error.strerror}") from error
    if not devices:
        raise InvalidRequest(f"{prefix} is neither a device nor a directory of devices")
    return devices


def _find_devices(host_directory: str, container_directory: str) -> Iterator[tuple[str, Device]]:
    """Yield each block or character device below `host_directory`, after its host path."""
    with os.scandir(host_directory) as entries:
        for entry in entries:
            if host_directory == "/dev" and entry.name in _EXCLUDED_NAMES:
                continue
            path = f"{container_directory}/{entry.name}"
            with suppress(FileNotFoundError, PermissionError):  # a device may be unplugged
                if entry.is_dir(follow_symlinks=False):
                    yield from _find_devices(entry.path, path)
                    continue
                device = build_device_node(path, entry.stat(follow_symlinks=False))
                if device and device.type != "p":
                    yield entry.path, device
