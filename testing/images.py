"""Image layers, built from this machine's files."""

import hashlib
import io
import platform
import re
import subprocess
import tarfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from testing.node import TOOLS_DIRECTORY, require_executable, run_command

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
PASSWD = """\
root:x:0:0::/root:/bin/sh
www-data:x:33:33::/var/www:/bin/false
nobody:x:65534:65534::/home:/bin/false
"""
GROUP = "root:x:0:\nwheel:x:10:root\nwww-data:x:33:\nnogroup:x:65534:\n"


class File(NamedTuple):
    """A regular file in a layer."""

    data: bytes
    mode: int = 0o644


class Symlink(NamedTuple):
    """A symbolic link in a layer."""

    target: str


class HardLink(NamedTuple):
    """A hard link in a layer."""

    target: str


type LayerEntry = str | bytes | File | Symlink | HardLink | None


def compute_digest(data: bytes) -> str:
    """Return the OCI SHA-256 digest of `data`."""
    return "sha256:" + hashlib.sha256(data).hexdigest()


def build_layer(files: Mapping[str, LayerEntry]) -> bytes:
    """Return a tar archive of `files` and their parents. An entry of None is a directory."""
    entries: dict[str, LayerEntry] = {}
    for name, entry in files.items():
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            entries.setdefault(str(parent), None)
        entries[name] = entry
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, entry in entries.items():
            _add_entry(tar, tarfile.TarInfo(name), entry)
    return archive.getvalue()


def _add_entry(tar: tarfile.TarFile, info: tarfile.TarInfo, entry: LayerEntry) -> None:
    data = b""
    match entry:
        case None:
            info.type = tarfile.DIRTYPE
            info.mode = 0o1777 if info.name == "tmp" else 0o755
        case Symlink(target):
            info.type = tarfile.SYMTYPE
            info.linkname = target
            info.mode = 0o777
        case HardLink(target):
            info.type = tarfile.LNKTYPE
            info.linkname = target
            info.mode = 0o755
        case File():
            data, info.mode = entry
        case str():
            data = entry.encode()
        case bytes():
            data = entry
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))


def collect_executables(*names: str) -> dict[str, LayerEntry]:
    """Return layer entries for the host's executables `names`, in bin/, and their libraries."""
    files: dict[str, LayerEntry] = {}
    for path in map(require_executable, names):
        files[f"bin/{Path(path).name}"] = File(Path(path).read_bytes(), 0o755)
        ldd_output = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        for library in re.findall(r"/\S+", ldd_output):
            files[library.lstrip("/")] = File(Path(library).read_bytes(), 0o755)
    return files


@cache
def build_busybox_layer() -> bytes:
    """Return a base layer like that of the public busybox image."""
    # The static build's shell runs its own applets without looking at the files.
    path = require_executable(str(next(TOOLS_DIRECTORY.glob("busybox/**/bin/busybox"), "busybox")))
    files = collect_executables(path, "pgrep", "ipcs")
    for applet in run_command(path, "--list").split():
        files.setdefault(f"bin/{applet}", HardLink("bin/busybox"))
    files |= {"etc/passwd": PASSWD, "etc/group": GROUP}
    return build_layer(files | dict.fromkeys(["tmp", "root", "home", "var/run"]))
