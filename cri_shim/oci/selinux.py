"""SELinux labels. On a node without SELinux, a pod's options have no effect."""

import errno
import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.context import PodContext

_SELINUXFS = Path("/sys/fs/selinux")
_CONFIG_DIRECTORY = Path("/etc/selinux")
_LABEL_XATTR = "security.selinux"
_CATEGORY_COUNT = 1024
_SENSITIVITY = r"s\d+(:c\d+([.,]c\d+)*)?"
_LEVEL = re.compile(f"{_SENSITIVITY}(-{_SENSITIVITY})?", re.ASCII)
_NAME = re.compile(r"[\w.-]+", re.ASCII)
# Relabelling one of these for a pod would deny the node's own services access to it.
_SYSTEM_DIRECTORIES = re.compile(
    r"/(bin|boot|dev|etc|home|lib|lib64|media|opt|proc|root|run|sbin|srv|sys|tmp|usr|var"
    r"|usr/(bin|lib|lib64|sbin)|var/(lib|log))?"
)

log = structlog.get_logger()


class SelinuxLabels(NamedTuple):
    """The label of a container's processes and that of its files. Empty means unlabelled."""

    process: str = ""
    mount: str = ""


@cache
def load_policy_labels() -> SelinuxLabels | None:
    """Return the container labels of the node's policy, or None without SELinux."""
    if not (_SELINUXFS / "enforce").exists():
        return None
    try:
        name = _read_settings(_CONFIG_DIRECTORY / "config")["SELINUXTYPE"]
        contexts = _read_settings(_CONFIG_DIRECTORY / name / "contexts/lxc_contexts")
        return SelinuxLabels(contexts["process"], contexts["file"])
    except (OSError, KeyError) as error:
        if (_SELINUXFS / "enforce").read_text().strip() == "0":
            log.warning("SELinux is permissive and has no policy for containers: they get no label")
            return None
        raise Unsupported(
            f"this node has SELinux, but no policy for containers (container-selinux): {error}"
        ) from error


def allocate_level(config: cri.PodSandboxConfig, in_use: Collection[str]) -> str:
    """Return the level in the pod's `config`, or else a random one that is not in `in_use`."""
    if load_policy_labels() is None:
        return ""
    options = config.linux.security_context.selinux_options
    _validate_options(options)
    level = options.level
    while not level or (not options.level and level in in_use):
        low, high = sorted(int.from_bytes(os.urandom(4)) % _CATEGORY_COUNT for _ in range(2))
        level = f"s0:c{low},c{high}" if low < high else ""
    return level


def get_mount_label(level: str) -> str:
    """Return the file label with `level`, for the `context` option of a pod's mounts."""
    base = load_policy_labels()
    return _replace_label_fields(base.mount, level=level) if base else ""


def resolve_labels(
    pod: PodContext, options: cri.SELinuxOption, *, privileged: bool
) -> SelinuxLabels:
    """Return the policy's labels, with fields replaced by the options of `pod`, then `options`."""
    base = load_policy_labels()
    if base is None or privileged:
        return SelinuxLabels()
    merged = cri.SELinuxOption(level=pod.selinux_level)
    merged.MergeFrom(pod.config.linux.security_context.selinux_options)
    merged.MergeFrom(options)
    _validate_options(merged)
    if not pod.features.has_selinux:
        is_default = merged == cri.SELinuxOption(level=pod.selinux_level)
        if not (is_default and pod.features.has_builtin_confinement):
            raise Unsupported(f"{pod.features.version} cannot apply an SELinux label")
        return SelinuxLabels()
    namespace_options = pod.config.linux.security_context.namespace_options
    if cri.NODE in (namespace_options.pid, namespace_options.ipc) and not merged.type:
        # The policy denies a confined process access to the node's processes and IPC objects.
        return SelinuxLabels()
    process = _replace_label_fields(
        base.process, merged.user, merged.role, merged.type, merged.level
    )
    return SelinuxLabels(
        process, _replace_label_fields(base.mount, user=merged.user, level=merged.level)
    )


def relabel_shared_file(file: Path, label: str, pod: PodContext) -> None:
    """Make `file` of `pod` accessible to a container whose `label` has other categories."""
    if label and label != get_mount_label(pod.selinux_level):
        relabel_tree(str(file), _replace_label_fields(label, level="s0"))


def relabel_tree(root_path: str, label: str) -> None:
    """Set `label` on `root_path` and everything below it, without following symlinks."""
    if not label:
        return
    if _SYSTEM_DIRECTORIES.fullmatch(root_path):
        raise InvalidRequest(
            f"selinux_relabel: {root_path} is a system directory and cannot be relabelled"
        )
    _set_label(root_path, label)
    if os.path.isdir(root_path):
        # Walk by descriptor: a running container may replace a directory with a symlink.
        for _, directories, files, parent_fd in os.fwalk(root_path):
            for name in directories + files:
                _set_label(f"/proc/self/fd/{parent_fd}/{name}", label)


def _set_label(path: str, label: str) -> None:
    try:
        os.setxattr(path, _LABEL_XATTR, label.encode(), follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTSUP, errno.EROFS):
            raise


def _validate_options(options: cri.SELinuxOption) -> None:
    for field, value in options.ListFields():
        if not (_LEVEL if field.name == "level" else _NAME).fullmatch(value):
            raise InvalidRequest(f"selinux_options.{field.name} {value!r} is malformed")


def _replace_label_fields(
    label: str, user: str = "", role: str = "", label_type: str = "", level: str = ""
) -> str:
    parts = [*label.split(":", 3), ""]
    changed = [new or old for new, old in zip((user, role, label_type, level), parts, strict=False)]
    return ":".join(filter(None, changed))


def _read_settings(path: Path) -> dict[str, str]:
    pairs = (line.partition("=") for line in path.read_text(encoding="utf-8-sig").splitlines())
    return {name.strip(): value.strip().strip('"') for name, _, value in pairs}
