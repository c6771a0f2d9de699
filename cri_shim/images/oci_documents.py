"""Encoding the manifests and configs of images whose original ones are not stored."""

import json
from collections.abc import Sequence
from typing import Any

from cri_shim.registry import manifests
from cri_shim.registry.manifests import Descriptor, ManifestFile, compute_digest
from cri_shim.registry.platforms import Platform

_HISTORY_COMMENT = "repacked by cri-shim export"


def encode_json(document: object) -> bytes:
    """Return `document` as compact JSON."""
    return json.dumps(document, separators=(",", ":")).encode()


def convert_descriptor(descriptor: Descriptor) -> dict[str, object]:
    """Return the JSON object of `descriptor`."""
    fields: dict[str, object] = {
        "mediaType": descriptor.media_type,
        "digest": descriptor.digest,
        "size": descriptor.size,
    }
    return fields | ({"annotations": descriptor.annotations} if descriptor.annotations else {})


def encode_manifest(config_file: bytes, layers: Sequence[Descriptor]) -> ManifestFile:
    """Return the OCI manifest of `config_file` and `layers`, which are lowest first."""
    config = Descriptor(compute_digest(config_file), len(config_file), manifests.CONFIG_MEDIA_TYPE)
    data = encode_json(
        {
            "schemaVersion": 2,
            "mediaType": manifests.MANIFEST_MEDIA_TYPE,
            "config": convert_descriptor(config),
            "layers": list(map(convert_descriptor, layers)),
        }
    )
    return ManifestFile(compute_digest(data), manifests.MANIFEST_MEDIA_TYPE, data)


def replace_diff_ids(config_file: bytes, diff_ids: list[str], platform: Platform) -> bytes:
    """Return `config_file` for the layers `diff_ids`, with `platform` if it states none.

    Tools require one history entry for each layer. If the counts differ, the old entries are
    marked as empty, and each layer gets a new one.
    """
    fields: dict[str, Any] = json.loads(config_file.decode(errors="replace"))
    if fields.get("rootfs") == {"type": "layers", "diff_ids": diff_ids}:
        return config_file
    # Go matches keys without regard to case, so another spelling would override the new value.
    config = {key: value for key, value in fields.items() if key.casefold() != "rootfs"}
    config["rootfs"] = {"type": "layers", "diff_ids": diff_ids}
    if not fields:  # an artifact
        config |= {"architecture": platform.architecture, "os": platform.os}
    if isinstance(history := config.get("history"), list):
        entries = [entry for entry in history if isinstance(entry, dict)]
        if sum(not entry.get("empty_layer") for entry in entries) != len(diff_ids):
            config["history"] = [
                *(entry | {"empty_layer": True} for entry in entries),
                *({"comment": _HISTORY_COMMENT} for _ in diff_ids),
            ]
    return encode_json(config)
