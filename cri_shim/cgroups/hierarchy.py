"""Cgroup paths and directories, for cgroup v1 and v2 and the cgroupfs and systemd drivers."""

import errno
import os
import re
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from cri_shim.errors import InvalidRequest

CGROUP_ROOT = Path("/sys/fs/cgroup")
SCOPE_PREFIX = "cri-containerd"
"""The prefix of new systemd scopes. Node agents find containers only by their known prefixes."""
_DEFAULT_CGROUPFS_PARENT = "cri-shim"
_DESTROY_TIMEOUT_SECONDS = 10
# Printable ASCII, at most 255 bytes in a component and 1024 in total.
_VALID_PARENT = re.compile(r"(?=[ -~]{0,1024}\Z)(?!.*[^/]{256}).*")
_VALID_SLICE = re.compile(r"-\.slice|[\w:.\\]+(-[\w:.\\]+)*\.slice", re.ASCII)


@dataclass(frozen=True)
class Cgroup:
    """The location of one cgroup."""

    path: str
    """The path below the root of a hierarchy, such as /kubepods/pod1/ID."""
    oci_path: str
    """The value of `linux.cgroupsPath` in an OCI spec."""


@dataclass(frozen=True)
class CgroupManager:
    """The node's cgroup version and cgroup driver."""

    is_unified: bool
    is_systemd: bool

    @classmethod
    def detect(cls, driver: Literal["auto", "systemd", "cgroupfs"]) -> Self:
        """Detect the cgroup version. The `driver` "auto" selects systemd if it is running."""
        systemd = driver == "systemd" or (driver == "auto" and is_systemd_running())
        return cls(is_unified=(CGROUP_ROOT / "cgroup.controllers").exists(), is_systemd=systemd)

    @cached_property
    def controllers(self) -> frozenset[str]:
        """The names of the available controllers."""
        if self.is_unified:
            return frozenset((CGROUP_ROOT / "cgroup.controllers").read_text().split())
        return frozenset(os.listdir(CGROUP_ROOT)) - {"unified"}

    @cached_property
    def hierarchies(self) -> tuple[Path, ...]:
        """The mount point of each hierarchy."""
        if self.is_unified:
            return (CGROUP_ROOT,)
        return tuple(path for path in sorted(CGROUP_ROOT.iterdir()) if not path.is_symlink())

    def has_nsdelegate(self) -> bool:
        """Return whether cgroup v2 keeps a cgroup namespace from changing its own limits."""
        if not self.is_unified:
            return False
        entries = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().split(b"\n"))
        # The option belongs to the single cgroup2 superblock, so any mount of it shows the option.
        return any(
            entry[2:3] == [b"cgroup2"] and b"nsdelegate" in entry[3].split(b",")
            for entry in entries
        )

    def get_directory(self, controller: str, path: str) -> Path:
        """Return the directory that has the files of `controller` for the cgroup at `path`."""
        return (CGROUP_ROOT if self.is_unified else CGROUP_ROOT / controller) / path.lstrip("/")

    def resolve_parent_path(self, parent: str) -> str:
        """Return the cgroup path of a pod's `parent`, which must be in the driver's format."""
        if not _VALID_PARENT.fullmatch(parent):
            raise InvalidRequest(
                f"cgroup_parent {parent[:200]!r} cannot be the name of a cgroup; expected at most"
                " 1024 printable ASCII characters, and 255 in a component"
            )
        if self.is_systemd:
            return _expand_slice(self._get_slice_name(parent))
        if parent.endswith(".slice") or ".." in parent.split("/"):
            raise InvalidRequest(
                f"cgroup_parent {parent!r} is not a plain path, as the cgroupfs driver needs"
            )
        return os.path.normpath("/" + (parent or _DEFAULT_CGROUPFS_PARENT).lstrip("/"))

    def get_child_cgroup(self, parent: str, name: str, scope_prefix: str = SCOPE_PREFIX) -> Cgroup:
        """Return the cgroup of the container or sandbox `name` below the pod's `parent`.

        With the systemd driver, it is a scope whose name starts with `scope_prefix`.
        """
        if self.is_systemd:
            path = os.path.join(self.resolve_parent_path(parent), f"{scope_prefix}-{name}.scope")
            return Cgroup(path, f"{self._get_slice_name(parent)}:{scope_prefix}:{name}")
        path = os.path.join(self.resolve_parent_path(parent), name)
        return Cgroup(path, path)

    def get_oom_counter_path(self, path: str) -> Path:
        """Return the file that counts OOM kills for the cgroup at `path`."""
        name = "memory.events" if self.is_unified else "memory.oom_control"
        return self.get_directory("memory", path) / name

    def has_v1_freezer(self, cgroup: Cgroup) -> bool:
        """Return whether `cgroup` exists in a cgroup v1 freezer hierarchy."""
        return not self.is_unified and self.get_directory("freezer", cgroup.path).exists()

    def thaw_cgroup(self, cgroup: Cgroup) -> None:
        """Thaw `cgroup` on cgroup v1, where SIGKILL does not end a frozen process. Blocking."""
        if self.has_v1_freezer(cgroup):
            for directory in list_subtree(self.get_directory("freezer", cgroup.path)):
                with suppress(OSError):  # removed concurrently
                    (directory / "freezer.state").write_text("THAWED")

    def create_empty_cgroup(self, cgroup: Cgroup) -> None:
        """Create `cgroup` in each hierarchy in which its parent exists. Blocking."""
        for hierarchy in self.hierarchies:
            with suppress(OSError):
                os.mkdir(f"{hierarchy}{cgroup.path}")

    def remove_empty_cgroup(self, cgroup: Cgroup) -> None:
        """Remove `cgroup` from each hierarchy in which it exists. Blocking."""
        for hierarchy in self.hierarchies:
            # A parent such as /tasks is a file, under which rmdir would fail with ENOTDIR.
            if os.path.isdir(directory := f"{hierarchy}{cgroup.path}"):
                with suppress(FileNotFoundError):
                    os.rmdir(directory)

    def destroy_cgroup(self, cgroup: Cgroup) -> None:
        """Kill the processes in `cgroup` and remove it with its descendants. Blocking."""
        deadline = time.monotonic() + _DESTROY_TIMEOUT_SECONDS
        for hierarchy in self.hierarchies:
            for directory in reversed(list_subtree(hierarchy / cgroup.path.lstrip("/"))):
                _kill_and_remove(directory, deadline)

    @staticmethod
    def _get_slice_name(parent: str) -> str:
        name = os.path.basename(parent.rstrip("/")) or "system.slice"
        if not _VALID_SLICE.fullmatch(name):
            raise InvalidRequest(
                f"cgroup_parent {parent!r} is not a slice, as the systemd driver needs"
            )
        return name


def is_systemd_running() -> bool:
    """Return whether systemd runs as our root: a rootless node cannot manage the host's."""
    try:
        return os.stat("/run/systemd/system").st_uid == 0
    except OSError:
        return False


def list_subtree(root_directory: Path) -> list[Path]:
    """Return `root_directory`, if it exists, and its descendant cgroups, parents first."""

    def on_error(error: OSError) -> None:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise error  # `os.walk` would treat the cgroup as removed

    return [Path(directory) for directory, _, _ in os.walk(root_directory, onerror=on_error)]


def read_member_pids(directory: Path) -> set[int]:
    """Return the pids in the cgroup at `directory`. Blocking."""
    return set(map(int, (directory / "cgroup.procs").read_text().split()))


def find_own_directory(cgroups: CgroupManager, controller: str) -> Path:
    """Return the directory of this process's cgroup for `controller`.

    Raise `FileNotFoundError` if the process is in no hierarchy that has `controller`.
    """
    expected = "" if cgroups.is_unified else controller
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if expected in controllers.split(","):
            return cgroups.get_directory(controller, path)
    raise FileNotFoundError(f"/proc/self/cgroup has no entry for controller {controller!r}")


def _kill_and_remove(directory: Path, deadline: float) -> None:
    with suppress(FileNotFoundError):
        while True:
            try:
                directory.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
            # The kernel lists a process outside our PID namespace as 0.
            for pid in read_member_pids(directory) - {0}:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)


def _expand_slice(name: str) -> str:
    """Return the cgroup path of slice `name`: /a.slice/a-b.slice for a-b.slice."""
    components = [part for part in name.removesuffix(".slice").split("-") if part]
    return "/" + "/".join(
        "-".join(components[: index + 1]) + ".slice" for index in range(len(components))
    )
