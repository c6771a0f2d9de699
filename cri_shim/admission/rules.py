"""The built-in rules that `deny` and `allowed_registries` configure."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from google.protobuf.message import Message

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget, is_debug_container
from cri_shim.config.admission import DenyRule
from cri_shim.registry.reference import Reference
from cri_shim.security_profiles.artifact import mark_permanent_rejections

_RULES_BY_RPC: dict[str, DenyRule] = {
    "Exec": "exec",
    "ExecSync": "exec-sync",
    "Attach": "attach",
    "PortForward": "port-forward",
    "CheckpointContainer": "checkpoint",
    "CheckpointPod": "checkpoint",
}
_RULE_DESCRIPTIONS: dict[DenyRule, str] = {
    "exec": "exec",
    "exec-sync": "running a command with ExecSync",
    "attach": "attach",
    "port-forward": "port-forward",
    "checkpoint": "taking a checkpoint",
    "privileged": "running privileged",
    "host-network": "using the host's network",
    "host-pid": "using the host's PID namespace",
    "host-ipc": "using the host's IPC namespace",
    "host-cgroup": "using the host's cgroup namespace",
    "writable-cgroups": "mounting cgroups writable",
    "debug-containers": "joining another container's PID namespace",
}


class Denial(NamedTuple):
    """Why a request was denied, and by which `rule` or `plugin`."""

    message: str
    rule: str = ""
    plugin: str = ""
    reason: str = ""

    def to_audit_fields(self) -> dict[str, object]:
        """Return the fields under their documented names."""
        return {
            "message": self.message,
            "rule": self.rule,
            "plugin": self.plugin,
            "reason": self.reason,
        }

    def __str__(self) -> str:
        source = f"rule {self.rule}" if self.rule else f"plugin {self.plugin}"
        # Without the colon, kubelet's "rpc error: ..." is valid YAML. Clients then decode it as an
        # empty Status, and `kubectl exec` prints "unknown error".
        return f"refused: {self.message} (admission {source}{self.reason and ': '}{self.reason})"


def check_deny_rules(
    deny: tuple[DenyRule, ...], rpc: str, request: Message, target: RequestTarget
) -> Denial | None:
    """Return a denial if a rule in `deny` matches the `request` of `rpc` for `target`."""
    for rule in _list_matching_rules(rpc, request, target):
        if rule in deny:
            return Denial(f"{_RULE_DESCRIPTIONS[rule]} is denied on this node", rule)
    return None


def _list_matching_rules(rpc: str, request: Message, target: RequestTarget) -> Iterator[DenyRule]:
    if rpc in _RULES_BY_RPC:
        yield _RULES_BY_RPC[rpc]
    if not isinstance(request, cri.RunPodSandboxRequest | cri.CreateContainerRequest):
        return
    if isinstance(request, cri.CreateContainerRequest) and is_debug_container(request.config):
        yield "debug-containers"
    if request.config.linux.security_context.privileged:
        yield "privileged"
    if isinstance(request, cri.CreateContainerRequest):
        mount_mode = request.config.linux.security_context.cgroup_mount_mode
        if mount_mode == cri.CGROUP_MOUNT_MODE_READ_WRITE:
            yield "writable-cgroups"
    # A container inherits its pod's namespaces, and the pod may predate the rule.
    for config in (request.config, target.pod_config):
        if config is not None:
            yield from _list_host_namespace_rules(config.linux.security_context.namespace_options)


def _list_host_namespace_rules(options: cri.NamespaceOption) -> Iterator[DenyRule]:
    if options.network == cri.NODE:
        yield "host-network"
    if options.pid == cri.NODE:
        yield "host-pid"
    if options.ipc == cri.NODE:
        yield "host-ipc"
    if options.cgroupns_options.mode == cri.NODE:
        yield "host-cgroup"


def check_registries(
    allowed: Sequence[str],
    request: Message,
    get_stored_names: Callable[[cri.ImageSpec], Sequence[str]],
) -> Denial | None:
    """Return a denial if `request` uses an image or profile outside the `allowed` registries.

    A pull is checked by its name, and a container by the names from `get_stored_names`: kubelet
    creates containers by image id, and does not pull what the node already has.
    """
    if isinstance(request, cri.PullImageRequest):
        return _check_image_names(allowed, request.image.image, [request.image.image])
    if isinstance(request, cri.PullSecurityProfileRequest):
        with mark_permanent_rejections():
            return _check_profile_name(allowed, request.image.image)
    if isinstance(request, cri.RunPodSandboxRequest | cri.CreateContainerRequest):
        name = request.config.linux.security_context.seccomp.oci_ref
        if name and (denial := _check_profile_name(allowed, name)):
            return denial
    if isinstance(request, cri.CreateContainerRequest):
        volumes = (mount.image for mount in request.config.mounts if mount.image.image)
        for image in (request.config.image, *volumes):
            if denial := _check_image_names(allowed, image.image, get_stored_names(image)):
                return denial
    return None


def _check_profile_name(allowed: Sequence[str], name: str) -> Denial | None:
    return _check_image_names(allowed, name, [name], "seccomp profile")


def _check_image_names(
    allowed: Sequence[str], image: str, names: Sequence[str], artifact_type: str = "image"
) -> Denial | None:
    repositories = [Reference.parse(name).name for name in names]
    for entry in allowed:
        if any(f"{name}/".lower().startswith(f"{entry}/".lower()) for name in repositories):
            return None
    display_name = repositories[0] if repositories else image
    message = f"{artifact_type} {display_name} is not from a registry that is allowed on this node"
    return Denial(message, "allowed_registries")
