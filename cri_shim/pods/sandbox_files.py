"""The files that a pod's containers share: hostname, hosts and resolv.conf, and /dev/shm.

Each container also gets an /etc/mtab of its own.
"""

import errno
import io
import os
import socket
from contextlib import suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest
from cri_shim.linux import syscalls
from cri_shim.linux.filesystem import closing_fd, open_in_root
from cri_shim.oci import selinux
from cri_shim.oci.namespaces import get_id_mappings
from cri_shim.pods.pod import Pod
from cri_shim.snapshots.overlay import create_private_directory

_MAX_HOSTNAME_BYTES = 64
_SHM_SIZE = "65536k"
_SHARED_ETC_FILES = ("hostname", "hosts", "resolv.conf")


def validate_hostname_and_dns(config: cri.PodSandboxConfig) -> None:
    """Raise InvalidRequest if the hostname or DNS values in `config` would corrupt their files."""
    if len(config.hostname.encode()) > _MAX_HOSTNAME_BYTES or not config.hostname.isprintable():
        raise InvalidRequest(
            f"hostname {config.hostname[:100]!r} is invalid; expected at most "
            f"{_MAX_HOSTNAME_BYTES} printable bytes"
        )
    dns = config.dns_config
    for value in (*dns.servers, *dns.searches, *dns.options):
        if not value.isprintable():
            raise InvalidRequest(
                f"dns_config contains {value!r}; expected one line of printable text"
            )


def get_hostname(config: cri.PodSandboxConfig) -> str:
    """Return the hostname in `config`, or the host's if it is empty."""
    return config.hostname or socket.gethostname()


def render_resolv_conf(dns: cri.DNSConfig) -> str:
    """Return the contents of resolv.conf for `dns`."""
    lines = [f"search {' '.join(dns.searches)}"] if dns.searches else []
    lines += [f"nameserver {server}" for server in dns.servers]
    lines += [f"options {' '.join(dns.options)}"] if dns.options else []
    return "".join(line + "\n" for line in lines)


def get_shared_mounts(pod: Pod) -> dict[str, Path]:
    """Return the host path of each shared file of `pod`, by its path in a container."""
    shm_directory = (
        pod.state_directory / layout.SHM_DIRECTORY
        if "ipc" in pod.namespace_types
        else Path("/dev/shm")
    )
    directory = pod.sandbox_directory
    return {f"/etc/{name}": directory / name for name in _SHARED_ETC_FILES} | {
        "/dev/shm": shm_directory
    }


def get_root_owner(config: cri.PodSandboxConfig) -> tuple[int, int]:
    """Return the host UID and GID of the root user of the pod `config`."""
    mappings = get_id_mappings(config)
    return (mappings[0].host_id, mappings[1].host_id) if mappings else (0, 0)


def mount_state_directory(pod: Pod, config: cri.PodSandboxConfig) -> None:
    """Mount the tmpfs of `pod`. Blocking.

    /dev/shm and the pinned namespaces share it, because each unmount waits for an RCU grace period.
    """
    label = selinux.get_mount_label(pod.record.selinux_level)
    options = f"mode=710,size={_SHM_SIZE},gid={get_root_owner(config)[1]}"
    options += f',context="{label}"' if label else ""
    flags = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
    pod.state_directory.mkdir(0o700)
    syscalls.mount("shm", pod.state_directory, "tmpfs", flags, options)


def create_sandbox_files(pod: Pod, config: cri.PodSandboxConfig) -> None:
    """Create the shared files of `pod` from `config`, after `mount_state_directory`. Blocking."""
    owner = get_root_owner(config)
    sources = get_shared_mounts(pod)
    label = selinux.get_mount_label(pod.record.selinux_level)
    has_dns = config.HasField("dns_config")
    contents = {
        "/etc/hostname": f"{get_hostname(config)}\n".encode(),
        "/etc/hosts": _read_host_file("/etc/hosts"),
        "/etc/resolv.conf": (
            render_resolv_conf(config.dns_config).encode()
            if has_dns
            else _read_host_file("/etc/resolv.conf")
        ),
    }
    create_private_directory(pod.sandbox_directory, owner)
    for name, content in contents.items():
        # An unbuffered write to a full disk may be partial, and raise no error.
        with sources[name].open("wb", buffering=io.DEFAULT_BUFFER_SIZE) as file:
            file.write(content)
            os.fchown(file.fileno(), *owner)
    if label:
        selinux.relabel_tree(str(pod.sandbox_directory), label)
    if "ipc" in pod.namespace_types:
        sources["/dev/shm"].mkdir()
        sources["/dev/shm"].chmod(0o1777)
        os.chown(sources["/dev/shm"], *owner)


def create_mtab_link(rootfs: Path, owner: tuple[int, int]) -> None:
    """Link /etc/mtab in `rootfs` to /proc/mounts as `owner`, unless it exists. Blocking."""
    with suppress(FileExistsError):
        (rootfs / "etc").mkdir()
        (rootfs / "etc").chmod(0o755)
        os.chown(rootfs / "etc", *owner)
    try:
        etc_fd = open_in_root(rootfs, "/etc", os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return  # the image's /etc does not resolve to a directory
        raise
    with closing_fd(etc_fd), suppress(FileExistsError):
        os.symlink("/proc/mounts", "mtab", dir_fd=etc_fd)
        if any(owner):
            os.chown("mtab", *owner, dir_fd=etc_fd, follow_symlinks=False)


def _read_host_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError:
        return b""
