"""The `[pull]` section."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from cri_shim.config.sections import ConfigSection

_REGISTRY_PATTERN = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:]+\])(?::\d+)?|[\w-]+:\d+"
_PREFIX_PATTERN = re.compile(rf"\*|(?:{_REGISTRY_PATTERN})(?:/[\w.-]+)*/?")


class PullConfig(ConfigSection, frozen=True):
    """The limits and policy of image pulls."""

    max_concurrent: Annotated[int, Meta(ge=1)] = 4
    """Images whose layers are downloaded concurrently on this node. The rest are queued."""
    max_layers: Annotated[int, Meta(ge=1)] = 3
    """Layers downloaded concurrently for one image."""
    max_layer_bytes: Annotated[int, Meta(ge=1)] = 256 << 30
    """A layer that decompresses to more than this is rejected."""
    buffer_kib: Annotated[int, Meta(ge=16, le=16384)] = 512
    """The size of the chunks in which a worker processes a layer."""
    max_connections: Annotated[int, Meta(ge=1, le=16)] = 4
    """Ranged connections for one large layer, used when a single one is the bottleneck."""
    max_bytes_per_second: Annotated[int, Meta(ge=0)] = 0
    """The combined download rate limit of all pulls. 0 means no limit."""
    stall_seconds: Annotated[float, Meta(gt=0)] = 20
    """A connection that receives less than 1 KiB/s for this many seconds is reopened."""
    first_byte_seconds: Annotated[float, Meta(gt=0)] = 300
    """Timeout for a blob's first byte from an endpoint that served the pull's manifest. A
    pull-through cache may send nothing until it has the whole blob."""
    idle_seconds: Annotated[float, Meta(ge=0)] = 1
    """Seconds that an idle worker waits for another job before it exits."""
    cgroup: str = ""
    """The cgroup of pull workers: "pod", a cgroup path or a slice. Empty means the daemon's."""
    keep_blobs: bool = False
    """Keep compressed layers too, so that Spegel can share images and `export` preserves their
    digests. Each layer then takes its download size in addition."""
    preload_dir: Path = Path("/var/lib/cri-shim-preload")
    """Image archives in this directory are imported and pinned at start."""
    prepull: tuple[str, ...] = ()
    """Images to pull at start, if they are absent."""
    pinned: tuple[str, ...] = ()
    """Images that kubelet must not collect: names, or full names with * as a wildcard."""
    signature_keys: dict[str, tuple[Path, ...]] = field(default_factory=dict)
    """Sigstore public keys by registry prefix. An image under it must be signed by one of them."""
    lazy_registries: tuple[str, ...] = ()
    """Name prefixes whose zstd:chunked and eStargz images start before their download ends."""
    lazy_timeout_seconds: Annotated[float, Meta(gt=0)] = 600
    """How long a read of a lazy image waits for its registry before it fails with EIO."""

    def __post_init__(self) -> None:
        # A prefix that can never match would leave its images unverified.
        for key in ("signature_keys", "lazy_registries"):
            for prefix in getattr(self, key):
                if not _PREFIX_PATTERN.fullmatch(prefix):
                    raise ValueError(
                        f"{key}: {prefix!r} is not *, REGISTRY or REGISTRY/PATH, such as "
                        "docker.io/library, with no scheme, tag or wildcard"
                    )
