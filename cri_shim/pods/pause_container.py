"""A pod's pause container, or the empty cgroup that replaces it for cAdvisor."""

import os
from pathlib import Path

from cri_shim import layout
from cri_shim.errors import Unsupported
from cri_shim.linux.process import find_executable, get_search_path
from cri_shim.oci.builder import SpecBuilder
from cri_shim.oci.context import PodContext
from cri_shim.pods import sandbox_files
from cri_shim.pods.pod import Pod
from cri_shim.snapshots.overlay import bind_mount_for_userns

_CATATONIT_SEARCH_PATH = "/usr/libexec/catatonit:/usr/libexec/podman:/usr/lib/podman"


def find_catatonit() -> Path:
    """Return the real path of catatonit, or raise `Unsupported` if it is not installed."""
    if path := find_executable("catatonit", f"{get_search_path()}:{_CATATONIT_SEARCH_PATH}"):
        return Path(path).resolve()
    raise Unsupported("this pod needs a pause process: install the catatonit package")


def write_pause_bundle(pod: Pod, context: PodContext, spec_builder: SpecBuilder) -> None:
    """Write the empty root filesystem and config.json of the pause container of `pod`. Blocking."""
    rootfs = pod.sandbox_directory / layout.ROOTFS_DIRECTORY
    rootfs.mkdir()
    owner = sandbox_files.get_root_owner(context.config)
    os.chown(rootfs, *owner)  # the runtime creates mount points in it
    if "user" in pod.namespace_types:
        rootfs = bind_mount_for_userns(pod.sandbox_directory, owner)
    spec = spec_builder.build_pause_spec(context, pod.cgroup, rootfs, find_catatonit())
    (pod.sandbox_directory / layout.SPEC_FILE).write_bytes(spec)


def create_sandbox_cgroup(pod: Pod) -> None:
    """Create the empty cgroup by which cAdvisor finds `pod` if it has no pause container."""
    pod.cgroups.create_empty_cgroup(pod.cgroup)


def remove_sandbox_cgroup(pod: Pod) -> None:
    """Remove the cgroup that `create_sandbox_cgroup` created for `pod`."""
    pod.cgroups.remove_empty_cgroup(pod.cgroup)
