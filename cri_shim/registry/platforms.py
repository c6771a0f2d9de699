"""Platforms, and the ranking of an index's entries for a node."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Self

import msgspec

from cri_shim.errors import InvalidRequest

_ARCHITECTURE_ALIASES = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "aarch64": "arm64",
    "i386": "386",
    "i686": "386",
    "armhf": "arm",
    "armel": "arm",
}
# These aliases determine the variant, whatever the entry's `variant` is.
_ALIAS_VARIANTS = {"i386": "", "armhf": "v7", "armel": "v6"}
_DEFAULT_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}
_COMPATIBLE_32_BIT_ARCHITECTURES = {"amd64": "386", "arm64": "arm"}
# The /proc/cpuinfo flags that the x86-64 levels v2, v3 and v4 each add.
_AMD64_LEVEL_FLAGS = (
    "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
)
_RANK_UNSPECIFIED = 0
_RANK_COMPATIBLE = 1
_RANK_NATIVE = 2


class Platform(msgspec.Struct, frozen=True):
    """The `platform` object of an index entry. Values are compared in lower case."""

    os: str = ""
    architecture: str = ""
    variant: str = ""
    os_features: tuple[str, ...] = msgspec.field(name="os.features", default=())

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as OS/ARCHITECTURE[/VARIANT], or raise `InvalidRequest`."""
        if not (match := re.fullmatch(r"([\w.-]+)/([\w.-]+)(?:/([\w.-]+))?", text.lower())):
            raise InvalidRequest(f"platform {text!r} is not OS/ARCHITECTURE[/VARIANT]")
        return cls(match[1], match[2], match[3] or "")

    @property
    def normalized_architecture(self) -> str:
        architecture = self.architecture.lower()
        return _ARCHITECTURE_ALIASES.get(architecture, architecture)

    @property
    def variant_level(self) -> tuple[int, ...]:
        """The variant as numbers: v8.2 is (8, 2), and v8.0 is (8,)."""
        variant = _ALIAS_VARIANTS.get(self.architecture.lower(), self.variant)
        variant = variant or _DEFAULT_VARIANTS.get(self.normalized_architecture, "")
        return tuple(map(int, re.findall(r"[0-9]{1,4}", variant.removesuffix(".0"))))

    def __str__(self) -> str:
        """Return OS/ARCHITECTURE[/VARIANT][+FEATURE...], which is a key in image records."""
        name = "/".join(filter(None, (self.os, self.normalized_architecture, self.variant)))
        return "+".join((name, *self.os_features))


def get_handler_platform(platform: str) -> Platform:
    """Return the platform of a handler whose setting is `platform`. Empty means the node's."""
    return Platform.parse(platform) if platform else Platform("linux", os.uname().machine)


def rank_platform(offered: Platform | None, requested: Platform) -> tuple[int, ...] | None:
    """Rank an entry for `offered` on the platform `requested`. Greater is better.

    Returns None if it cannot run there. A node provides no `os.features`.
    """
    if offered is None or not offered.architecture:
        return (_RANK_UNSPECIFIED,)
    if (offered.os.lower() or "linux") != requested.os or offered.os_features:
        return None
    architecture = requested.normalized_architecture
    level = offered.variant_level
    if offered.normalized_architecture == architecture:
        if offered.variant and not level and offered.variant.lower() != requested.variant:
            return (_RANK_UNSPECIFIED,)  # an unknown variant
        return (_RANK_NATIVE, *level) if level <= _get_max_variant_level(requested) else None
    if offered.normalized_architecture == _COMPATIBLE_32_BIT_ARCHITECTURES.get(architecture):
        return (_RANK_COMPATIBLE, *level)
    return None


def _get_max_variant_level(platform: Platform) -> tuple[int, ...]:
    if not platform.variant and platform.normalized_architecture == "amd64":
        return (_detect_amd64_level(),)
    return platform.variant_level


@cache
def _detect_amd64_level() -> int:
    with Path("/proc/cpuinfo").open() as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    is_level_supported = [flags.issuperset(level.split()) for level in _AMD64_LEVEL_FLAGS]
    return 1 + [*is_level_supported, False].index(False)
