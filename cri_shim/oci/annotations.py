"""The annotations that an OCI runtime and its hooks see."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from cri_shim.oci.context import ContainerContext, PodContext

_CRI_PREFIX = "io.kubernetes.cri."
# These change a runtime's behaviour: org.systemd.property.ExecStartPre would run a host command.
# Older runtimes do not list their unsafe annotations in `features`.
_UNSAFE_PREFIXES = (
    _CRI_PREFIX,
    "bundle",
    "dev.gvisor.",
    "io.katacontainers.",
    "io.kubernetes.cri-o.",
    "krun.",
    "module.wasm.",
    "org.criu.",
    "org.systemd.",
    "run.oci.",
)


def build_pause_annotations(pod: PodContext, patterns: Sequence[str]) -> dict[str, str]:
    """Return the CRI annotations of `pod`, and its own safe ones that match `patterns`."""
    allowed = _filter_annotations(pod.config.annotations, patterns, pod)
    return allowed | _build_cri_annotations(pod, "sandbox", {})


def build_container_annotations(
    context: ContainerContext, patterns: Sequence[str]
) -> dict[str, str]:
    """Return the CRI annotations of `context`, and its own safe ones that match `patterns`."""
    config = context.config
    pod = context.pod
    names = {
        "container-name": config.metadata.name,
        "image-name": config.image.user_specified_image or config.image.image,
    }
    allowed = _filter_annotations(get_requested_annotations(context), patterns, pod)
    return allowed | _build_cri_annotations(pod, "container", names)


def get_requested_annotations(context: ContainerContext) -> dict[str, str]:
    """Return the pod's annotations in `context`, overridden by the container's."""
    return {**context.pod.config.annotations, **context.config.annotations}


def _build_cri_annotations(
    pod: PodContext, container_type: str, extra: dict[str, str]
) -> dict[str, str]:
    values = {
        "container-type": container_type,
        "sandbox-id": pod.id,
        "sandbox-name": pod.config.metadata.name,
        "sandbox-namespace": pod.config.metadata.namespace,
        "sandbox-uid": pod.config.metadata.uid,
    }
    return {_CRI_PREFIX + name: value for name, value in (values | extra).items()}


def _filter_annotations(
    requested: Mapping[str, str], patterns: Sequence[str], pod: PodContext
) -> dict[str, str]:
    unsafe_prefixes = _UNSAFE_PREFIXES + pod.features.unsafe_annotations
    return {
        name: value
        for pattern in patterns
        for name, value in requested.items()
        if fnmatchcase(name, pattern) and not name.startswith(unsafe_prefixes)
    }
