"""Checks of the user, the kernel and the disk."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from cri_shim import layout
from cri_shim.cgroups import hierarchy
from cri_shim.cli.doctor.result import SKIPPED_WITHOUT_ROOT, CheckResult, CheckResults
from cri_shim.config.settings import Config
from cri_shim.errors import Unsupported
from cri_shim.linux import host_info, mountinfo, mounts
from cri_shim.linux.host_info import get_kernel_version
from cri_shim.oci import capabilities
from cri_shim.oci.daemon_limits import MISSING_CAPABILITY_FIX, REQUIRED_CAPABILITIES, DaemonLimits
from cri_shim.snapshots import writable_quota

_MIN_KERNEL = (5, 6)  # openat2
_MIN_ROOTLESS_KERNEL = (5, 11)  # overlayfs in a user namespace
_DAEMON_CAPABILITIES = REQUIRED_CAPABILITIES | {"CAP_NET_ADMIN", "CAP_SYS_ADMIN", "CAP_SYS_PTRACE"}
_MIN_FREE_FRACTION = 0.15  # where kubelet begins to collect images and evict pods


def check_privileges(config: Config) -> CheckResults:
    """Check for root, and for the capabilities that the daemon and `config` require."""
    if os.geteuid() != 0:
        yield CheckResult(
            "failed",
            f"not root, but user {os.geteuid()}",
            "use sudo, or `cri-shim rootless` for a node without root",
        )
        return
    required = _DAEMON_CAPABILITIES | (
        capabilities.parse_capabilities(config.containers.capabilities, "") - {"ALL"}
    )
    if error_message := DaemonLimits.detect().describe_missing_capabilities(
        required & frozenset(capabilities.CAPABILITY_NAMES)
    ):
        yield CheckResult("failed", error_message, MISSING_CAPABILITY_FIX)
    else:
        yield CheckResult(
            "ok", "root of a user namespace" if host_info.is_in_user_namespace() else "root"
        )


def check_kernel(config: Config) -> CheckResults:
    """Check the kernel's version, namespaces and seccomp support."""
    name = f"Linux {os.uname().release}"
    min_version = _MIN_ROOTLESS_KERNEL if host_info.is_in_user_namespace() else _MIN_KERNEL
    if get_kernel_version() < min_version:
        yield CheckResult(
            "failed", f"{name} is too old", f"boot {min_version[0]}.{min_version[1]} or later"
        )
    elif missing := _format_missing(
        ("net", "ipc", "uts", "pid", "mnt"), os.listdir("/proc/self/ns")
    ):
        yield CheckResult(
            "failed", f"{name} lacks namespaces: {missing}", "boot a kernel with them"
        )
    elif "Seccomp:" not in Path("/proc/self/status").read_text(errors="replace"):
        yield CheckResult(
            "failed", f"{name} lacks seccomp", "boot a kernel with CONFIG_SECCOMP_FILTER"
        )
    else:
        yield CheckResult("ok", name)


def check_cgroups(config: Config) -> CheckResults:
    """Check the cgroup controllers, version and write access for `config.cgroup_driver`."""
    cgroups = hierarchy.CgroupManager.detect(config.cgroup_driver)
    driver = "systemd" if cgroups.is_systemd else "cgroupfs"
    description = f"cgroup v{2 if cgroups.is_unified else 1} with the {driver} driver"
    if missing := _format_missing(("cpu", "memory", "pids"), cgroups.controllers):
        yield CheckResult(
            "failed",
            f"{description} lacks controllers: {missing}",
            "mount /sys/fs/cgroup and boot with cgroup_enable=memory; on a rootless node, "
            "delegate them to user@.service",
        )
    elif cgroups.is_systemd and not hierarchy.is_systemd_running():
        yield CheckResult(
            "failed", f"{description}, but no systemd runs", 'set cgroup_driver = "auto"'
        )
    elif cgroups.is_systemd and not os.path.exists("/run/dbus/system_bus_socket"):
        yield CheckResult("failed", f"{description}, but no D-Bus runs", "install and start dbus")
    elif os.geteuid() == 0 and not os.access(cgroups.get_directory("memory", "/"), os.W_OK):
        yield CheckResult(
            "failed",
            f"{description} is not writable",
            "in a container, run it with --privileged; without root, use `cri-shim rootless`",
        )
    elif not cgroups.is_unified:
        yield CheckResult(
            "warning",
            f"{description}, which kubelet 1.35 and later reject by default",
            "boot with systemd.unified_cgroup_hierarchy=1, or set kubelet's failCgroupV1: false",
        )
    else:
        yield CheckResult("ok", description)


def check_overlayfs(config: Config) -> CheckResults:
    """Check that overlayfs works on the filesystem of `config.root`."""
    if os.geteuid() != 0:
        yield SKIPPED_WITHOUT_ROOT
        return
    try:
        _probe_overlayfs(find_existing_ancestor(config.root))
    except OSError as error:
        yield CheckResult(
            "failed",
            f"overlayfs cannot use the root directory {config.root}: {error.strerror}",
            "give a --root on ext4, xfs or btrfs (in a container: on a volume)"
            if "overlay" in Path("/proc/filesystems").read_text()
            else "load the kernel's module: modprobe overlay",
        )
    else:
        yield CheckResult("ok", f"works in {config.root}")


def check_disk_space(config: Config) -> CheckResults:
    """Check the free space on the filesystem of `config.root`."""
    usage = shutil.disk_usage(find_existing_ancestor(config.root))
    description = f"{usage.free / 2**30:.1f} GiB free for {config.root}"
    if usage.free < _MIN_FREE_FRACTION * usage.total:
        yield CheckResult(
            "warning", f"only {description}", "free some space, as with crictl rmi --prune"
        )
    else:
        yield CheckResult("ok", description)


def check_project_quotas(config: Config) -> CheckResults:
    """Check that the root directory can enforce `containers.max_writable_bytes`, if that is set."""
    if not config.containers.max_writable_bytes:
        return
    try:
        writable_quota.require_enforcement(find_existing_ancestor(config.root))
    except Unsupported as error:
        suggested_fix = "enable project quotas, or remove `containers.max_writable_bytes`"
        yield CheckResult("failed", str(error), suggested_fix)
    else:
        yield CheckResult("ok", "project quotas are enforced")


def check_mount_propagation(config: Config) -> CheckResults:
    """Check that / is a shared mount."""
    if "shared" not in mountinfo.find_mount(Path("/"), mountinfo.read_mounts()).propagation_tags:
        yield CheckResult(
            "warning",
            "/ is not a shared mount, so volumes with mount propagation are rejected",
            "mount --make-rshared /",
        )


def _probe_overlayfs(parent: Path) -> None:
    """Mount an overlay in `parent` and delete a file: some filesystems cannot store whiteouts."""
    with ExitStack() as cleanup:
        directory = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".probe", dir=parent))
        )
        for name in ("lower", layout.UPPER_DIRECTORY, layout.WORK_DIRECTORY, "merged"):
            (directory / name).mkdir()
        (directory / "lower/file").touch()
        mounts.mount_overlay(directory / "merged", [directory / "lower"], directory)
        cleanup.callback(mounts.unmount, directory / "merged")
        (directory / "merged/file").unlink()


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(ancestor for ancestor in (path, *path.parents) if os.path.exists(ancestor))


def _format_missing(expected: Iterable[str], present: Iterable[str]) -> str:
    return ", ".join(sorted(set(expected) - set(present)))
