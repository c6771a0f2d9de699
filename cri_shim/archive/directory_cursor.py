"""The current directory in a layer under extraction, which no path or symlink can escape.

Each step opens one name relative to an open directory with O_NOFOLLOW, so the kernel never
resolves a path that an archive chose.
"""

import errno
import os
import stat
from collections.abc import Callable, Sequence

from cri_shim import layout
from cri_shim.archive import layer_metadata
from cri_shim.linux.filesystem import closing_fd
from cri_shim.linux.symlinks import MAX_SYMLINKS, walk_path
from cri_shim.registry.errors import FetchError

MAX_DEPTH = 400
MAX_PATH_BYTES = 4096
IMPLICIT_DIRECTORY_MTIME_NS = 86_399 * 10**9
"""The mtime of a directory that has no entry of its own. It is part of the stored layer format.

A mark on disk keeps a worker's memory use constant, however many such directories there are.
"""
IMPLICIT_DIRECTORY_MODE = 0o755
_OPEN_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

type PathComponents = tuple[bytes, ...]


def split_path(path: bytes) -> PathComponents:
    """Normalize the archive path `path` lexically, and return its components.

    As in a chroot, a leading "/" is the layer's root, and ".." at the root stays there.
    """
    components: list[bytes] = []
    for component in path.split(b"/"):
        if component == b"..":
            del components[-1:]
        elif component and component != b".":
            components.append(component)
    if len(path) > MAX_PATH_BYTES and len(b"/".join(components)) > MAX_PATH_BYTES:
        raise FetchError("refused", f"the path is longer than {MAX_PATH_BYTES} bytes")
    return tuple(components)


def join_path(path: PathComponents) -> bytes:
    """Return the relative path whose components are `path`."""
    return b"/".join(path)


def walk_layer_path(
    path: Sequence[bytes],
    *,
    enter_child: Callable[[bytes], bytes | None],
    enter_parent: Callable[[], object],
    enter_root: Callable[[], object],
) -> None:
    """Call `walk_path` with these arguments, and raise `FetchError` for a symlink loop."""
    try:
        walk_path(path, enter_child=enter_child, enter_parent=enter_parent, enter_root=enter_root)
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        raise FetchError(
            "refused",
            f"too many levels of symbolic links in {format_path(b'/'.join(path))}; "
            f"the limit is {MAX_SYMLINKS}",
        ) from None


def format_path(path: bytes) -> str:
    """Return `path` quoted and truncated, for an error message."""
    return repr(os.fsdecode(path[:200]))


def is_whiteout(stat_result: os.stat_result) -> bool:
    """Return whether `stat_result` describes an overlayfs whiteout."""
    return stat.S_ISCHR(stat_result.st_mode) and stat_result.st_rdev == 0


def is_implicit_directory(stat_result: os.stat_result) -> bool:
    """Return whether `stat_result` describes a directory that had no entry of its own."""
    is_directory = stat.S_ISDIR(stat_result.st_mode)
    return is_directory and stat_result.st_mtime_ns == IMPLICIT_DIRECTORY_MTIME_NS


def has_only_whiteouts(name: bytes, parent_fd: int) -> bool:
    """Return whether `name` in `parent_fd` is a whiteout, or an implicit directory of them."""
    stat_result = os.lstat(name, dir_fd=parent_fd)
    if not is_implicit_directory(stat_result):
        return is_whiteout(stat_result)
    with (
        closing_fd(os.open(name, _OPEN_DIRECTORY_FLAGS, dir_fd=parent_fd)) as dir_fd,
        os.scandir(dir_fd) as entries,
    ):
        return all(has_only_whiteouts(os.fsencode(entry.name), dir_fd) for entry in entries)


class OpenDirectory:
    """An open directory, and the attributes to apply when the cursor leaves it."""

    def __init__(self, fd: int, path: PathComponents) -> None:
        stat_result = os.fstat(fd)
        self.fd = fd
        self.path = path
        self.mtime_ns = stat_result.st_mtime_ns
        self.is_setgid = bool(stat_result.st_mode & stat.S_ISGID)
        self.is_preexisting = True
        self.has_whiteouts = False
        self.default_acl = b""


class DirectoryCursor:
    """Creates `layer_directory`, and keeps open each directory from its root to the current one."""

    def __init__(self, layer_directory: str) -> None:
        self.layer_directory = layer_directory
        self.directory_count = 1
        self.has_implicit_directories = False
        root = os.path.join(layer_directory, layout.LAYER_FILES_DIRECTORY)
        os.mkdir(layer_directory, 0o700)
        os.mkdir(root, 0o755)
        self._stack = [OpenDirectory(os.open(root, _OPEN_DIRECTORY_FLAGS), ())]

    @property
    def root_fd(self) -> int:
        return self._stack[0].fd

    def change_directory(
        self, path: PathComponents, *, replace_whiteouts: bool = True
    ) -> OpenDirectory:
        """Move to `path`, creating missing directories. Symlinks resolve as in a container.

        Raises `NotADirectoryError` if a component is a file, or if it is a whiteout and
        `replace_whiteouts` is false.
        """
        stack = self._stack
        if stack[-1].path == path:  # as for most entries
            return stack[-1]
        while stack[-1].path != path[: len(stack) - 1]:
            self._close_directory()
        if len(stack) <= len(path):
            self._descend_path(path[len(stack) - 1 :], replace_whiteouts)
        return stack[-1]

    def create_directory(self, name: bytes) -> OpenDirectory:
        """Enter the child directory `name`, creating it in place of any other file type."""
        parent = self._stack[-1]
        try:
            os.mkdir(name, IMPLICIT_DIRECTORY_MODE, dir_fd=parent.fd)
        except FileExistsError:
            existing = os.lstat(name, dir_fd=parent.fd)
            if stat.S_ISDIR(existing.st_mode):
                return self._open_directory(name)
            os.unlink(name, dir_fd=parent.fd)
            os.mkdir(name, IMPLICIT_DIRECTORY_MODE, dir_fd=parent.fd)
            if is_whiteout(existing):  # the lower layers' contents stay deleted
                self.mark_opaque((*parent.path, name))
        self.directory_count += 1
        directory = self._open_directory(name)
        directory.is_preexisting = False
        return directory

    def mark_opaque(self, path: PathComponents) -> None:
        """Record that the directory `path` hides the lower layers' contents."""
        layer_metadata.append_paths(self.layer_directory, "opaque", join_path(path))

    def close(self) -> None:
        """Apply the pending attributes of all open directories, and close them."""
        while self._stack:
            self._close_directory()

    def _descend_path(self, path: PathComponents, replace_whiteouts: bool) -> None:
        walk_layer_path(
            path,
            enter_child=lambda name: self._enter_child(name, replace_whiteouts),
            enter_parent=lambda: self.change_directory(self._stack[-1].path[:-1]),
            enter_root=lambda: self.change_directory(()),
        )

    def _enter_child(self, name: bytes, replace_whiteouts: bool) -> bytes | None:
        """Enter the directory `name`, or return its target if it is a symlink."""
        parent_fd = self._stack[-1].fd
        try:
            self._open_directory(name)
        except FileNotFoundError:
            self._create_implicit_directory(name)
        except NotADirectoryError:
            stat_result = os.lstat(name, dir_fd=parent_fd)
            if stat.S_ISLNK(stat_result.st_mode):
                return os.readlink(name, dir_fd=parent_fd)
            if not (replace_whiteouts and is_whiteout(stat_result)):
                raise
            # Not marked as implicit: it must not inherit the deleted directory's attributes.
            self._create_implicit_directory(name).mtime_ns = 0
        return None

    def _create_implicit_directory(self, name: bytes) -> OpenDirectory:
        directory = self.create_directory(name)
        if directory.is_setgid:  # inherited from its parent
            os.chown(directory.fd, 0, 0)
            os.chmod(directory.fd, IMPLICIT_DIRECTORY_MODE)
        directory.mtime_ns = IMPLICIT_DIRECTORY_MTIME_NS
        directory.is_setgid = False
        self.has_implicit_directories = True
        return directory

    def _open_directory(self, name: bytes) -> OpenDirectory:
        if len(self._stack) > MAX_DEPTH:
            raise FetchError("refused", f"directories are nested more than {MAX_DEPTH} levels deep")
        parent = self._stack[-1]
        fd = os.open(name, _OPEN_DIRECTORY_FLAGS, dir_fd=parent.fd)
        self._stack.append(OpenDirectory(fd, (*parent.path, name)))
        return self._stack[-1]

    def _close_directory(self) -> None:
        directory = self._stack.pop()
        if directory.has_whiteouts:
            layer_metadata.append_paths(
                self.layer_directory, "whiteouts", join_path(directory.path)
            )
        if directory.default_acl:  # set last, or the directory's contents would inherit it
            os.setxattr(directory.fd, "system.posix_acl_default", directory.default_acl)
        os.utime(directory.fd, ns=(directory.mtime_ns, directory.mtime_ns))
        os.close(directory.fd)
