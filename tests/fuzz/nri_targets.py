"""Invariants and seeds for what an NRI plugin sends."""

import struct
from contextlib import suppress

import msgspec
from google.protobuf.message import DecodeError

from cri_shim.api import nri_pb2 as nri
from cri_shim.cgroups.resources import Resources
from cri_shim.errors import CriError
from cri_shim.nri import resources, spec_edits
from cri_shim.nri.framing import FramingError, MessageDecoder
from cri_shim.nri.merge import AdjustmentMerger, UpdateMerger
from cri_shim.oci import spec as oci
from cri_shim.oci.context import SpecDraft

FRAME_SEEDS = [
    struct.pack(">IIIIBB", 1, 12, 2, 1, 2, 0) + b"hi" + struct.pack(">II", 3, 1) + b"x",
    struct.pack(">IIIIBB", 2, 10, 3, 1, 1, 0) + struct.pack(">II", 2, 3) + b"abc",
]
_RESOURCES = {"cpu": {"shares": {"value": 2**63}}, "memory": {"limit": {"value": -1}}}
RESPONSE_SEEDS = [
    nri.CreateContainerResponse(
        adjust={
            "annotations": {"-a": "", "b": "c"},
            "env": [{"key": "A", "value": "1"}],
            "args": ["", "sh"],
            "mounts": [{"destination": "/a", "source": "/b", "type": "bind"}],
            "hooks": {"prestart": [{"path": "/a", "timeout": {"value": 1}}]},
            "rlimits": [{"type": "RLIMIT_CORE", "hard": 2, "soft": 1}],
            "linux": {
                "devices": [{"path": "/dev/a", "type": "c", "major": 1, "minor": 3}],
                "namespaces": [{"type": "-pid"}],
                "resources": _RESOURCES | {"devices": [{"allow": True}], "pids": {"limit": 1}},
                "io_priority": {"priority_class": 2},
                "scheduler": {"policy": 4, "flags": [1]},
                "memory_policy": {"mode": 2, "nodes": "0"},
                "rdt": {"schemata": {"value": ["L3:0=f"]}},
                "seccomp_policy": {"default_action": "a", "syscalls": [{"args": [{"op": "b"}]}]},
            },
        },
        update=[{"container_id": "other", "linux": {"resources": _RESOURCES}}],
    ).SerializeToString()
]


def check_nri_frames(data: bytes) -> None:
    """The messages decoded from `data` do not depend on the chunk size."""

    def decode_in_chunks(size: int) -> list[object]:
        decoder = MessageDecoder()
        results: list[object] = []
        try:
            for offset in range(0, len(data), size):
                results += decoder.decode_messages(data[offset : offset + size])
        except FramingError as error:
            results.append(str(error))
        return results

    assert decode_in_chunks(3) == decode_in_chunks(len(data) + 1)


def check_nri_response(data: bytes) -> None:
    """The CreateContainer response `data` gives a valid spec, or an error for the client."""
    capabilities = oci.Capabilities([], [], [])
    process = oci.Process(
        args=["true"],
        env=["A=0"],
        cwd="/",
        user=oci.User(0, 0, []),
        capabilities=capabilities,
        no_new_privileges=True,
        oom_score_adj=0,
    )
    linux = oci.Linux("/a", oci.LinuxResources(), [oci.Namespace("pid")])
    spec = oci.Spec(oci.OCI_VERSION, oci.Root("/", False), process, [], {"a": "b"}, linux)
    with suppress(DecodeError, CriError):
        response = nri.CreateContainerResponse.FromString(data)
        adjustments = AdjustmentMerger()
        adjustments.add_adjustment(response.adjust, "10-fuzz")
        spec_edits.apply_adjustment(SpecDraft(spec, 15, Resources()), adjustments.adjustment)
        assert oci.decode_spec(msgspec.json.encode(spec)).process == spec.process
        resources.adjust_limits(Resources(), adjustments.adjustment.linux.resources)
        updates = UpdateMerger("id")
        updates.add_updates(response.update, "10-fuzz")
        for update in updates.updates.values():
            resources.build_resource_change(update.linux.resources)
