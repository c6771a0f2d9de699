"""Removes from the probe's output what depends on the host, so that recordings hold elsewhere."""

import os
import re
import stat
from pathlib import Path

type Properties = dict[str, str]

_INHERITED = "inherited"
_ACCESS_MODES = {os.O_RDONLY: "read", os.O_WRONLY: "write", os.O_RDWR: "read-write"}
_STATUS_FLAGS = {os.O_NONBLOCK: "nonblocking", os.O_APPEND: "append"}
# The host decides which cgroup controllers exist, and runc links /dev/core if /proc/kcore exists.
_HOST_SPECIFIC = re.compile(r"mount\./sys/fs/cgroup.*|file\./dev/core")
# Filesystems that are mounted for the pod. The other mounts have the options of a host filesystem.
_POD_FILESYSTEMS = re.compile(r"/proc|/proc/sys|/sys|/dev|/dev/(pts|mqueue|shm)")
_FILESYSTEM_OPTIONS = ("size=", "mode=", "ptmxmode=")
_RUNTIME_DEVICES = {"console", "fd", "mqueue", "ptmx", "pts", "shm", "stderr", "stdin", "stdout"}


def normalize_properties(properties: Properties, *, privileged: bool) -> Properties:
    """Return `properties` without host-specific values. `privileged` is the container's flag."""
    inherited = _read_inherited_values(privileged=privileged)
    result = {
        name: _INHERITED if inherited.get(name) == value else _normalize_value(name, value)
        for name, value in properties.items()
        if not _HOST_SPECIFIC.fullmatch(name)
    }
    result["cgroup.access"] = _get_cgroup_access(properties)
    return _summarize_host_devices(result) if privileged else result


def _normalize_value(name: str, value: str) -> str:
    if name.startswith("fd.") and name.endswith(".flags"):
        flags = int(value, 8)
        status_flags = [text for flag, text in _STATUS_FLAGS.items() if flags & flag]
        return " ".join([_ACCESS_MODES[flags & os.O_ACCMODE], *status_flags])
    if name == "mount./proc/version":
        return "masked"  # the method depends on the OCI runtime's version
    if name.startswith("mount."):
        return _normalize_mount(name.removeprefix("mount."), value)
    if name == "file./dev/console":
        return value.rpartition(" ")[0]  # without the terminal's number
    return value


def _normalize_mount(path: str, value: str) -> str:
    fs_type, mount_options, fs_options, *tags = value.split()
    propagation = [tag.partition(":")[0] for tag in tags]
    if not _POD_FILESYSTEMS.fullmatch(path):
        return mount_options[:2]  # "ro" or "rw"
    flags = [flag for flag in mount_options.split(",") if not flag.endswith("atime")]
    options = [option for option in fs_options.split(",") if option.startswith(_FILESYSTEM_OPTIONS)]
    return " ".join([fs_type, *flags, *options, *propagation])


def _get_cgroup_access(properties: Properties) -> str:
    """Whether the cgroup mounts are "ro" or "rw", under either cgroup version."""
    mounts = [value.split() for name, value in properties.items() if name.startswith("mount.")]
    return " ".join(sorted({mount[1][:2] for mount in mounts if mount[0].startswith("cgroup")}))


def _read_inherited_values(*, privileged: bool) -> Properties:
    """The properties that a container may inherit from this process, which launched the runtime."""
    limits = re.findall(r"\nMax (.{21}) (\S+) +(\S+)", Path("/proc/self/limits").read_text())
    status = dict(re.findall(r"(\w+):\t(.*)", Path("/proc/self/status").read_text()))
    values = {f"limit.{name.strip()}": f"{soft} {hard}" for name, soft, hard in limits}
    values["process.nice"] = str(os.getpriority(os.PRIO_PROCESS, 0))
    values["status.NoNewPrivs"] = status["NoNewPrivs"]
    if privileged:
        values["status.Seccomp"] = status["Seccomp"]
        values |= {f"status.{name}": status["CapEff"] for name in ("CapBnd", "CapEff", "CapPrm")}
    return values


def _summarize_host_devices(properties: Properties) -> Properties:
    """Replace a privileged container's host devices by the list of those that it lacks."""
    host_entries = {path.name: path.lstat().st_mode for path in Path("/dev").iterdir()}
    host_names = {f"file./dev/{name}" for name in host_entries.keys() - _RUNTIME_DEVICES}
    missing = [
        name
        for name, mode in host_entries.items()
        if (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))
        and f"file./dev/{name}" in host_names - properties.keys()
    ]
    remaining = {name: value for name, value in properties.items() if name not in host_names}
    return remaining | {"devices.missing": " ".join(sorted(missing))}
