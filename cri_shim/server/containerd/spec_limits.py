"""The current limits in a stored spec. Resizing a running container does not change its bundle.

The spec is not decoded to `Spec`, because a wrapper of the runtime may have added fields.
"""

from functools import lru_cache
from typing import Any

import msgspec

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cgroups.resources import Resources
from cri_shim.oci.spec_resources import build_linux_resources

# The keys that the CRI's limits determine, in the sections that also have other keys.
_CRI_KEYS = {"cpu": {"shares", "quota", "period", "cpus", "mems"}, "memory": {"limit", "swap"}}
_CRI_SECTIONS = (*_CRI_KEYS, "unified", "hugepageLimits")


class _PartialLinux(msgspec.Struct):
    resources: dict[str, Any] = {}


class _PartialSpec(msgspec.Struct):
    linux: _PartialLinux


_decode_partial_spec = msgspec.json.Decoder(_PartialSpec).decode
_decode_raw_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def apply_current_limits(spec: bytes, limits: bytes, cgroups: CgroupManager) -> bytes:
    """Return the config.json `spec` with the serialized CRI `limits` that `cgroups` can enforce.

    Raise `msgspec.DecodeError` if `spec` is invalid.
    """
    stored = _decode_partial_spec(spec).linux.resources
    current = {name: value for name, value in stored.items() if name not in _CRI_SECTIONS}
    current |= _convert_limits(limits, cgroups)
    for name, cri_keys in _CRI_KEYS.items():
        section = stored.get(name) or {}
        if extended := {key: value for key, value in section.items() if key not in cri_keys}:
            current[name] = current.get(name, {}) | extended
    if current == stored:
        return spec
    fields = _decode_raw_fields(spec)
    linux = _decode_raw_fields(fields["linux"]) | {"resources": current}
    return msgspec.json.encode(fields | {"linux": linux})


@lru_cache(maxsize=256)
def _convert_limits(limits: bytes, cgroups: CgroupManager) -> dict[str, Any]:
    return dict(msgspec.to_builtins(build_linux_resources(Resources.FromString(limits), cgroups)))
