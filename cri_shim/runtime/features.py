"""Probing the features that an OCI runtime supports on this kernel."""

import asyncio
import errno
import os
import re
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from cri_shim import layout
from cri_shim.errors import Unsupported
from cri_shim.linux import process
from cri_shim.linux.filesystem import remove_tree
from cri_shim.linux.host_info import get_kernel_version
from cri_shim.oci.capabilities import CAPABILITY_NAMES
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.spec import OCI_VERSION
from cri_shim.runtime.oci_cli import is_runc_or_crun
from cri_shim.util import thread_pool

type _JsonObject = dict[str, Any]

_RECURSIVE_READ_ONLY_MIN_KERNEL = (5, 12)  # mount_setattr
_IDMAPPED_LAYERS_MIN_KERNEL = (5, 19)
_RESCTRL_DIRECTORY = Path("/sys/fs/resctrl")
_KNOWN_VERSION_PREFIXES = ("runc", "crun", "runsc", "kata", "Kata")
# Older releases of gVisor fail to start with the capabilities that Linux 5.8 added.
_GVISOR_CAPABILITIES = frozenset(CAPABILITY_NAMES[: CAPABILITY_NAMES.index("CAP_PERFMON")])
_OCI_OPERATIONS = frozenset({b"create", b"start", b"state", b"kill", b"delete"})


async def probe_features(runtime_path: str, temporary_directory: Path) -> RuntimeFeatures:
    """Run `runtime_path` to detect its features. Raise Unsupported if it is not a usable runtime.

    The probe may create a directory in `temporary_directory`, replacing that of a killed probe.
    """
    try:
        version, report = await asyncio.gather(
            process.run_process([runtime_path, "--version"]),
            process.run_process([runtime_path, "features"]),
        )
    except OSError as error:
        raise Unsupported(f"cannot run the OCI runtime {runtime_path}: {error}") from error
    if version.exit_code:
        raise Unsupported(f"the OCI runtime {runtime_path} does not work: {version.error_message}")
    try:
        declared_features = msgspec.json.decode(report.stdout, type=_JsonObject)
    except msgspec.DecodeError:  # Older runtimes have no `features` command.
        declared_features = {}
    features = parse_features(
        version.stdout.decode(errors="replace"), declared_features, get_kernel_version()
    )
    if not (
        declared_features
        or features.version.startswith(_KNOWN_VERSION_PREFIXES)
        or await _has_oci_operations(runtime_path)
    ):
        raise Unsupported(
            f"{runtime_path} is not an OCI runtime: its --help does not offer create, start, "
            "state, kill and delete. Name one such as runc or crun"
        )
    # Fill the cache, so that no container start reads the executable on the event loop.
    await thread_pool.run_in_thread(is_runc_or_crun, runtime_path)
    if features.version.startswith("crun") and await _lacks_mount_syscalls(
        runtime_path, temporary_directory
    ):
        return replace(features, has_user_namespaces=False, has_recursive_read_only=False)
    return features


async def check_arguments(runtime_path: str, arguments: Sequence[str]) -> None:
    """Raise Unsupported if `runtime_path` rejects the global options `arguments`."""
    try:
        result = await process.run_process([runtime_path, *arguments, "--version"])
    except OSError as error:
        raise Unsupported(f"cannot run the OCI runtime {runtime_path}: {error}") from error
    if result.exit_code:
        raise Unsupported(
            f"the OCI runtime {runtime_path} rejects `arguments` {list(arguments)}: "
            f"{result.error_message}"
        )


def parse_features(
    version: str, declared_features: _JsonObject, kernel: tuple[int, int]
) -> RuntimeFeatures:
    """Return the features on `kernel`, from the output of `--version` and any of `features`."""
    lines = [line.strip() for line in version.split("\n")]
    version_line = next(
        (line for line in lines if line.startswith(_KNOWN_VERSION_PREFIXES)), lines[0]
    )
    if version_line.lower().startswith("kata"):
        raise Unsupported(
            f"Kata Containers ({version_line}) is not supported: it needs containerd's shim "
            "API. For a sandboxed runtime, use gVisor's runsc"
        )
    if version_line.startswith("runsc"):
        # A gVisor too old for the `features` command may ignore devices, as Debian 12's does.
        return RuntimeFeatures(
            is_vm_isolated=True,
            has_builtin_confinement=True,
            has_seccomp=False,
            has_apparmor=False,
            has_selinux=False,
            has_host_cgroups=False,
            has_devices=bool(declared_features),
            has_host_devices=False,
            has_ulimits=False,
            has_masked_paths=False,
            reads_uts_namespace=False,
            clears_capabilities=False,
            capabilities=_GVISOR_CAPABILITIES,
            version=version_line,
        )
    is_crun = version_line.startswith("crun")

    def is_enabled(build_flag: str, *path: str) -> bool:
        if declared_features:
            return bool(_get_nested_value(declared_features, "linux", *path))
        return build_flag in version.split() or not is_crun

    return RuntimeFeatures(
        has_user_namespaces="user"
        in (_get_nested_value(declared_features, "linux", "namespaces") or ())
        and bool(
            _get_nested_value(declared_features, "linux", "mountExtensions", "idmap", "enabled")
        )
        and kernel >= _IDMAPPED_LAYERS_MIN_KERNEL
        and Path("/proc/self/ns/user").exists(),
        # crun supported "rro" before it had the `features` command.
        has_recursive_read_only=("rro" in (declared_features.get("mountOptions") or ()) or is_crun)
        and kernel >= _RECURSIVE_READ_ONLY_MIN_KERNEL,
        has_seccomp=is_enabled("+SECCOMP", "seccomp", "enabled"),
        has_apparmor=is_enabled("+APPARMOR", "apparmor", "enabled"),
        has_selinux=is_enabled("+SELINUX", "selinux", "enabled"),
        has_systemd_cgroups=is_enabled("+SYSTEMD", "cgroup", "systemd"),
        has_net_devices=bool(
            _get_nested_value(declared_features, "linux", "netDevices", "enabled")
        ),
        has_rdt=_get_nested_value(declared_features, "linux", "intelRdt", "enabled") is not False
        and _RESCTRL_DIRECTORY.exists(),
        unsafe_annotations=tuple(declared_features.get("potentiallyUnsafeConfigAnnotations") or ()),
        version=version_line,
    )


async def _has_oci_operations(runtime_path: str) -> bool:
    """Return whether `--help` lists the OCI operations, which identifies an unknown runtime."""
    with suppress(OSError):
        usage = await process.run_process([runtime_path, "--help"])
        return _OCI_OPERATIONS.issubset(re.findall(rb"\w+", usage.stdout + usage.stderr))
    return False


async def _lacks_mount_syscalls(crun: str, temporary_directory: Path) -> bool:
    """Return whether `crun` fails a recursive read-only mount with ENOSYS.

    Built on old kernel headers, crun declares mount options whose system calls it lacks. The trial
    container has an empty root, so it exits when its executable is not found.
    """
    directory = f"{temporary_directory}/{layout.PROBE_PREFIX}{zlib.crc32(os.fsencode(crun)):08x}"
    with suppress(OSError), ExitStack() as cleanup:
        remove_tree(Path(directory))
        os.mkdir(directory, 0o700)
        cleanup.callback(remove_tree, Path(directory))
        mount = {
            "destination": "/m",
            "type": "bind",
            "source": directory,
            "options": ["rbind", "rro"],
        }
        spec = {
            "ociVersion": OCI_VERSION,
            "root": {"path": directory},
            "process": {"args": ["/absent"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": [{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}, mount],
            "linux": {"namespaces": [{"type": "mount"}]},
        }
        options = [f"--root={directory}/state", "--cgroup-manager=disabled"]
        command = [crun, *options, "run", f"--bundle={directory}", "--config=/dev/stdin", "probe"]
        result = await process.run_process(command, stdin=msgspec.json.encode(spec), timeout=5)
        return os.strerror(errno.ENOSYS) in result.error_message
    return False


def _get_nested_value(document: _JsonObject, *path: str) -> Any:
    for name in path[:-1]:
        document = document.get(name) or {}
    return document.get(path[-1])
