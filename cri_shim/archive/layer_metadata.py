"""A layer's totals, and the lists of NUL-terminated paths stored beside its `fs` directory."""

import os
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cri_shim import layout

_READ_BYTES = 1 << 16

type PathListName = Literal["opaque", "whiteouts", "links"]
"""`opaque` lists the directories that hide lower layers' contents, and `whiteouts` those that
contain whiteouts. `links` lists hard links to lower layers, each followed by its target."""

OVERLAY_XATTRS: tuple[tuple[PathListName, str, bytes], ...] = (
    ("opaque", "opaque", b"y"),
    ("whiteouts", "origin", b""),
)
"""A path list, and the overlayfs attribute and value that each directory in it gets. Without an
origin, a directory that exists in only one layer would list its whiteouts."""

_FILE_NAMES: dict[PathListName, str] = {
    "opaque": layout.LAYER_OPAQUE_FILE,
    "whiteouts": layout.LAYER_WHITEOUTS_FILE,
    "links": layout.LAYER_LINKS_FILE,
}


class LayerInfo(NamedTuple):
    """The result of an extraction. It is stored as an array, so the field order is fixed."""

    size: int = 0
    inode_count: int = 0
    needs_fixup: bool = False
    """Whether it has implicit directories or hard links that depend on the lower layers."""
    is_opaque: bool = False
    """Not read. Existing records have this element, so it keeps its position."""


def append_paths(layer_directory: str, list_name: PathListName, *paths: bytes) -> None:
    """Append `paths` to the list `list_name` of the layer in `layer_directory`."""
    with open(os.path.join(layer_directory, _FILE_NAMES[list_name]), "ab") as file:
        file.write(b"".join(path + b"\0" for path in paths))


def read_paths(layer_directory: str, list_name: PathListName) -> Iterator[bytes]:
    """Yield the paths in the list `list_name` of the layer in `layer_directory`."""
    if not os.path.exists(list_path := os.path.join(layer_directory, _FILE_NAMES[list_name])):
        return
    with open(list_path, "rb") as file:
        partial_path = b""
        while block := file.read(_READ_BYTES):
            *paths, partial_path = (partial_path + block).split(b"\0")
            yield from paths
