"""Overlay mounts in a container's bundle: its root filesystem and its image volumes.

All functions that access the filesystem are blocking.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cri_shim import layout
from cri_shim.errors import CriError, InvalidRequest, Unsupported
from cri_shim.linux import mountinfo, mounts, syscalls
from cri_shim.linux.filesystem import closing_fd, open_in_root, remove_tree
from cri_shim.linux.host_info import get_kernel_version

_MIN_VOLATILE_KERNEL = (5, 10)
_USERNS_ROOTFS_DIRECTORY = Path(layout.USERNS_ROOTFS_DIRECTORY)
_UNSUPPORTED_FS_TYPES = ("overlay", "nfs", "nfs4", "cifs", "smb3", "ecryptfs")
_SUGGESTED_FIX = "Give a --root on ext4, xfs or btrfs (in a container: on a volume)"


def check_root_filesystem(root: Path) -> str | None:
    """Return an error message if the filesystem of `root` cannot store writable layers."""
    with suppress(ValueError):  # In a chroot, mountinfo may list no mount that contains `root`.
        fs_type = mountinfo.find_mount(root.resolve(), mountinfo.read_mounts()).fs_type
        if fs_type in _UNSUPPORTED_FS_TYPES:
            return (
                f"overlayfs cannot use the root directory {root}, which is on {fs_type}. "
                f"{_SUGGESTED_FIX}"
            )
    return None


def get_writable_directory(bundle_directory: Path) -> Path:
    """Return the directory of the writable layer in `bundle_directory`."""
    return bundle_directory / layout.UPPER_DIRECTORY


@contextmanager
def wrap_volume_errors() -> Iterator[None]:
    """Prefix errors with `ImageVolumeMountFailed`, by which kubelet counts them."""
    try:
        yield
    except (CriError, OSError) as error:
        error_type = type(error) if isinstance(error, CriError) else CriError
        raise error_type(f"ImageVolumeMountFailed: {error}") from error


class OverlayMounter:
    """Mounts layers in `bundle_directory`, ID-mapped to `user_namespace` and with SELinux `label`.

    `owner` is the host UID and GID of the container's root user.
    """

    def __init__(
        self,
        bundle_directory: Path,
        owner: tuple[int, int],
        user_namespace: Path | None,
        label: str,
    ) -> None:
        self._bundle_directory = bundle_directory
        self._owner = owner
        self._user_namespace = user_namespace
        self._options = [f'context="{label}"'] if label else []

    def mount_rootfs(
        self, layers: Sequence[Path], *, volatile: bool, is_restore: bool = False
    ) -> Path:
        """Mount `layers`, topmost first, below a writable layer. Return the path for the runtime.

        With `volatile`, the kernel ignores sync calls on the mount. With `is_restore`, the
        writable layer exists, and keeps its mode and owner.
        """
        bundle_directory = self._bundle_directory
        upper_directory = get_writable_directory(bundle_directory)
        upper_directory.mkdir(exist_ok=True)  # It exists if a checkpoint was extracted.
        (bundle_directory / layout.WORK_DIRECTORY).mkdir(exist_ok=True)
        # The mount's root has the mode and owner of the upper directory.
        if not is_restore:
            root_stat = layers[0].stat()
            uid, gid = self._owner
            os.chown(upper_directory, root_stat.st_uid + uid, root_stat.st_gid + gid)
            upper_directory.chmod(stat.S_IMODE(root_stat.st_mode))
        options = ["volatile"] if volatile and get_kernel_version() >= _MIN_VOLATILE_KERNEL else []
        rootfs = bundle_directory / layout.ROOTFS_DIRECTORY
        self._mount_overlay(rootfs, layers, bundle_directory, options)
        if self._user_namespace:
            return bind_mount_for_userns(bundle_directory, self._owner)
        return rootfs

    @wrap_volume_errors()
    def mount_image_volume(self, index: int, layers: Sequence[Path], sub_path: str) -> Path:
        """Mount `layers` read-only as volume `index`, and return the resolved `sub_path` in it."""
        if len(layers) == 1:  # A read-only overlay requires two layers.
            empty_directory = self._bundle_directory / layout.EMPTY_DIRECTORY
            empty_directory.mkdir(exist_ok=True)
            layers = [*layers, empty_directory]
        target = self._bundle_directory / f"{layout.MOUNTED_IMAGE_PREFIX}{index}"
        self._mount_overlay(target, layers, None, [])
        try:
            if os.path.isabs(sub_path) or ".." in Path(sub_path).parts or "\0" in sub_path:
                raise OSError(errno.EXDEV, "expected a relative path without ..")
            with closing_fd(open_in_root(target, sub_path or ".")) as fd:
                # The image is immutable, so the resolved path stays valid.
                return Path(os.readlink(f"/proc/self/fd/{fd}"))
        except OSError as error:
            raise InvalidRequest(f"image_sub_path {sub_path!r}: {error.strerror}") from error

    def _mount_overlay(
        self, target: Path, layers: Sequence[Path], writable: Path | None, options: list[str]
    ) -> None:
        target.mkdir()
        if any(map(os.path.ismount, layers)):  # Without it, a lazy layer has its own st_dev.
            options = [*options, "xino=auto"]
        with ExitStack() as exit_stack:
            if self._user_namespace:
                layers = [
                    self._mount_idmapped(layer, self._user_namespace, index, exit_stack)
                    for index, layer in enumerate(layers)
                ]
            try:
                mounts.mount_overlay(target, layers, writable, self._options + options)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENODEV):
                    raise
                raise Unsupported(
                    f"cannot mount overlayfs in {self._bundle_directory.parent}: "
                    f"{error.strerror}. {_SUGGESTED_FIX}"
                ) from error

    def _mount_idmapped(
        self, layer: Path, user_namespace: Path, index: int, exit_stack: ExitStack
    ) -> Path:
        """Bind-mount `layer` until `exit_stack` closes. Overlayfs clones the mount for itself."""
        target = self._bundle_directory / f"{layout.MOUNTED_LAYER_PREFIX}{index}"
        target.mkdir(exist_ok=True)
        exit_stack.callback(mounts.unmount, target)
        mounts.bind_idmapped(layer, target, user_namespace)
        return target


def bind_mount_for_userns(bundle_directory: Path, owner: tuple[int, int]) -> Path:
    """Bind-mount the rootfs of `bundle_directory` where `owner` can reach it, and return the path.

    The runtime resolves the path as root of the user namespace, which may lack search permission
    on the ancestors of `bundle_directory`.
    """
    private_directory = _USERNS_ROOTFS_DIRECTORY / bundle_directory.name
    _USERNS_ROOTFS_DIRECTORY.mkdir(0o711, exist_ok=True)
    create_private_directory(private_directory, owner)
    target = private_directory / layout.ROOTFS_DIRECTORY
    target.mkdir()
    syscalls.mount(bundle_directory / layout.ROOTFS_DIRECTORY, target, flags=syscalls.MS_BIND)
    return target


def replace_writable_layer(bundle_directory: Path, source_directory: Path) -> None:
    """Unmount the rootfs of `bundle_directory`, and move `source_directory`'s writable layer in."""
    mounts.detach_overlay(bundle_directory / layout.ROOTFS_DIRECTORY)
    for name in (layout.ROOTFS_DIRECTORY, layout.UPPER_DIRECTORY, layout.WORK_DIRECTORY):
        remove_tree(bundle_directory / name)
    get_writable_directory(source_directory).rename(get_writable_directory(bundle_directory))


def unmount_bundle(bundle_directory: Path) -> None:
    """Unmount the root filesystem and the image volumes of `bundle_directory`, if it has any."""
    private_directory = _USERNS_ROOTFS_DIRECTORY / bundle_directory.name
    mounts.unmount(private_directory / layout.ROOTFS_DIRECTORY)
    remove_tree(private_directory)
    with suppress(FileNotFoundError):
        for name in os.listdir(bundle_directory):
            if name == layout.ROOTFS_DIRECTORY:
                mounts.detach_overlay(bundle_directory / name)
            elif name.startswith((layout.MOUNTED_IMAGE_PREFIX, layout.MOUNTED_LAYER_PREFIX)):
                mounts.unmount(bundle_directory / name)


def remove_bundle(bundle_directory: Path) -> None:
    """Unmount and delete `bundle_directory`."""
    unmount_bundle(bundle_directory)
    remove_tree(bundle_directory)


def create_private_directory(directory: Path, owner: tuple[int, int]) -> None:
    """Create `directory`, searchable only by root and by the group of `owner`, the pod's root."""
    directory.mkdir(exist_ok=True)
    directory.chmod(0o710)
    os.chown(directory, 0, owner[1])
