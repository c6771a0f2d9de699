"""The verbose part of a status, with the keys that containerd and CRI-O use."""

from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import Message
lazy from google.protobuf.json_format import MessageToDict

from cri_shim.pods.bundle import read_spec
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.snapshots.layer_store import LayerStore
from cri_shim.snapshots.overlay import get_writable_directory


async def build_pod_info(pod: Pod) -> dict[str, str]:
    """Return the `info` field of the verbose status of `pod`."""
    return _encode_info(
        pid=pod.pause_task.pid if pod.pause_task else 0,
        runtimeHandler=pod.record.handler,
        runtimeType=pod.record.runtime_path,
        namespaces={
            namespace_type: str(path) for namespace_type, path in pod.namespace_paths.items()
        },
        config=_convert_to_dict(pod.config),
        runtimeSpec=await _read_raw_spec(pod.sandbox_directory) or build_placeholder_spec(pod),
        overhead={"linux": _convert_limits(pod.config.linux.overhead)},
        resources={"linux": _convert_limits(pod.config.linux.resources)},
        cniResult=msgspec.Raw(pod.record.network_result or b"null"),
    )


async def build_container_info(container: Container, layer_store: LayerStore) -> dict[str, str]:
    """Return the verbose status's `info` for `container`, with paths from `layer_store`."""
    return _encode_info(
        pid=container.task.pid,
        sandboxID=container.pod.id,
        runtimeType=container.pod.record.runtime_path,
        config=_convert_to_dict(container.config),
        runtimeSpec=await _read_raw_spec(container.bundle_directory),
        writableLayerPath=str(get_writable_directory(container.bundle_directory)),
        layerPaths=layer_store.list_files_paths(container.record.image_lease.lower_layers),
    )


def build_placeholder_spec(pod: Pod) -> dict[str, Any]:
    """Return a spec for a `pod` without a pause process. Tools look there for its namespaces."""
    namespaces = [
        {"type": "network" if namespace_type == "net" else namespace_type, "path": str(path)}
        for namespace_type, path in pod.namespace_paths.items()
    ]
    return {"linux": {"namespaces": namespaces, "cgroupsPath": pod.cgroup.oci_path}}


async def _read_raw_spec(bundle_directory: Path) -> msgspec.Raw | None:
    try:
        spec = await read_spec(bundle_directory)
        return msgspec.json.decode(spec.decode(errors="replace"), type=msgspec.Raw)
    except FileNotFoundError, msgspec.DecodeError:
        return None


def _convert_to_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True, use_integers_for_enums=True)


def _convert_limits(limits: Message) -> dict[str, Any]:
    """Go clients decode these as numbers, and `MessageToDict` gives 64-bit integers as strings."""
    fields = _convert_to_dict(limits)
    for descriptor, value in limits.ListFields():
        if isinstance(value, int):
            fields[descriptor.name] = value
        elif descriptor.name == "hugepage_limits":
            fields[descriptor.name] = list(map(_convert_limits, value))
    return fields


def _encode_info(**fields: object) -> dict[str, str]:
    return {"info": msgspec.json.encode(fields).decode()}
