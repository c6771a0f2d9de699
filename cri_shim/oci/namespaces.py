"""The namespaces that a container joins or creates, and their id mappings."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, Unsupported
from cri_shim.oci.context import ContainerContext, PodContext, RuntimeFeatures
from cri_shim.oci.spec import IdMapping, Namespace, User

_OCI_NAMESPACE_TYPES = {"net": "network", "ipc": "ipc", "uts": "uts", "user": "user"}
_ID_COUNT = 2**32 - 1


class IdMappings(NamedTuple):
    """The uid range and the gid range of a pod's user namespace."""

    uids: cri.IDMapping
    gids: cri.IDMapping


def get_id_mappings(config: cri.PodSandboxConfig) -> IdMappings | None:
    """Return the id mappings in the pod's `config`, or None if it has no user namespace."""
    return _parse_id_mappings(config.linux.security_context.namespace_options)


def validate_pod_namespaces(config: cri.PodSandboxConfig, features: RuntimeFeatures) -> None:
    """Reject namespace options in `config` that are invalid or that `features` lacks."""
    options = config.linux.security_context.namespace_options
    for field_name in ("network", "ipc", "pid"):
        if (mode := getattr(options, field_name)) not in (cri.POD, cri.CONTAINER, cri.NODE):
            raise InvalidRequest(
                f"a pod's {field_name} namespace mode must be POD, CONTAINER or NODE, not {mode}"
            )
    if options.HasField("cgroupns_options"):
        raise InvalidRequest("cgroupns_options is set for a pod; expected it only for a container")
    if _parse_id_mappings(options):
        if not features.has_user_namespaces:
            raise Unsupported(
                f"user namespaces need idmapped mounts, which {features.version} lacks on this node"
            )
        if cri.NODE in (options.pid, options.ipc):
            raise InvalidRequest(
                "a pod in a user namespace cannot share the node's PID or IPC namespace"
            )


def validate_user_is_mapped(user: User, pod: cri.PodSandboxConfig) -> None:
    """Raise `InvalidRequest` if an id of `user` is outside the user namespace of `pod`."""
    if mappings := get_id_mappings(pod):
        groups = [("group", gid, mappings.gids) for gid in user.additional_gids]
        for id_type, value, mapping in [("user", user.uid, mappings.uids), *groups]:
            if value >= mapping.length:
                raise InvalidRequest(
                    f"the {id_type} id {value} is outside the pod's user namespace,"
                    f" which ends at {mapping.length - 1}"
                )


def build_container_namespaces(
    context: ContainerContext, *, has_cgroup_namespace: bool
) -> list[Namespace]:
    """Return `linux.namespaces` for the container in `context`."""
    options = context.config.linux.security_context.namespace_options
    pod = context.pod
    if options.HasField("userns_options") and (
        _parse_id_mappings(options) != get_id_mappings(pod.config)
    ):
        raise InvalidRequest("the container's userns_options differ from its pod's")
    namespaces = [
        Namespace("mount"),
        *_build_pid_namespace(options.pid, context.pid_namespace, pod),
    ]
    if has_cgroup_namespace:
        namespaces.append(Namespace("cgroup"))
    return namespaces + _build_shared_namespaces(pod)


def build_pause_namespaces(pod: PodContext) -> list[Namespace]:
    """Return `linux.namespaces` for the pause process of `pod`."""
    pid_namespace = _build_pid_namespace(cri.POD, None, pod)
    return [Namespace("mount"), *pid_namespace, *_build_shared_namespaces(pod)]


def build_id_mappings(mappings: Iterable[cri.IDMapping]) -> list[IdMapping]:
    """Convert the CRI's `mappings` to those of a spec."""
    return [IdMapping(entry.container_id, entry.host_id, entry.length) for entry in mappings]


def _build_shared_namespaces(pod: PodContext) -> list[Namespace]:
    return [
        Namespace(_OCI_NAMESPACE_TYPES[namespace_type], str(path))
        for namespace_type, path in pod.namespaces.items()
        if namespace_type in _OCI_NAMESPACE_TYPES
    ]


def _build_pid_namespace(mode: int, shared_path: Path | None, pod: PodContext) -> list[Namespace]:
    """Return one entry, or none for the node's PID namespace."""
    if mode not in cri.NamespaceMode.values():
        raise InvalidRequest(f"the pid namespace mode {mode} is unknown")
    if shared_path and mode in (cri.POD, cri.TARGET):
        return [Namespace("pid", str(shared_path))]
    pod_uses_node = pod.config.linux.security_context.namespace_options.pid == cri.NODE
    if mode == cri.NODE and not pod_uses_node:
        raise InvalidRequest("a container can share the node's PID namespace only if its pod does")
    return [] if pod_uses_node and mode != cri.CONTAINER else [Namespace("pid")]


def _parse_id_mappings(options: cri.NamespaceOption) -> IdMappings | None:
    if not options.HasField("userns_options"):
        return None
    userns = options.userns_options
    if userns.mode == cri.NODE:
        if userns.uids or userns.gids:
            raise InvalidRequest("userns_options: the mode NODE takes no id mappings")
        return None
    if userns.mode != cri.POD:
        raise InvalidRequest(f"userns_options: the mode must be POD or NODE, not {userns.mode}")
    return IdMappings(
        _get_single_mapping(userns.uids, "userns_options.uids"),
        _get_single_mapping(userns.gids, "userns_options.gids"),
    )


def _get_single_mapping(mappings: Sequence[cri.IDMapping], field_name: str) -> cri.IDMapping:
    if len(mappings) != 1:
        raise InvalidRequest(f"{field_name} needs one mapping, not {len(mappings)}")
    mapping = mappings[0]
    if mapping.container_id != 0:
        raise InvalidRequest(
            f"{field_name} must start at container id 0, not {mapping.container_id}"
        )
    max_length = _ID_COUNT - mapping.host_id
    if not 0 < mapping.length <= max_length:
        raise InvalidRequest(
            f"{field_name}: length must be between 1 and {max_length}, not {mapping.length}"
        )
    return mapping
