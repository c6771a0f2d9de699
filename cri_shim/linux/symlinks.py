"""Path resolution in user space, for trees and missing paths that `openat2` cannot resolve."""

import errno
import os
lazy from collections.abc import Callable, Sequence

MAX_SYMLINKS = 40  # the kernel's MAXSYMLINKS


def walk_path(
    components: Sequence[bytes],
    *,
    enter_child: Callable[[bytes], bytes | None],
    enter_parent: Callable[[], object],
    enter_root: Callable[[], object],
) -> None:
    """Move the caller's current directory along `components`, following symlinks.

    `enter_child(name)` either enters `name` and returns None, or returns its symlink target.
    `enter_parent` handles ".." and must do nothing at the root. `enter_root` handles an absolute
    target. Raise `OSError` with ELOOP after `MAX_SYMLINKS` symlinks.
    """
    pending = list(reversed(components))
    symlink_count = 0
    while pending:
        name = pending.pop()
        if name == b"..":
            enter_parent()
        elif name not in (b"", b".") and (target := enter_child(name)):
            symlink_count += 1
            if symlink_count > MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if target.startswith(b"/"):
                enter_root()
            pending += reversed(target.split(b"/"))
