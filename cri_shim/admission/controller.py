"""Applying the admission rules and plugins to a request and its target."""

import asyncio
from collections.abc import Callable, Sequence

from google.protobuf.message import Message

from cri_shim.admission import rules
from cri_shim.admission.rules import Denial
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit import redaction
from cri_shim.audit.fields import RequestTarget
from cri_shim.audit.log import AuditLog
from cri_shim.config.admission import AdmissionConfig
from cri_shim.config.settings import Config
from cri_shim.errors import PermissionDenied
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.util import thread_pool
from cri_shim.util.spans import record_span
lazy from cri_shim.admission import host_paths, plugins

# From an image's name or id, a handler and the user's name for it, to the stored image's names.
type ImageNameResolver = Callable[[str, str, str], Sequence[str]]
MAX_PLUGIN_CALLS = 32  # concurrent calls of each plugin


class PluginFailed(PermissionDenied):
    """A plugin returned no decision, so the request is denied."""

    reason = "PLUGIN_FAILED"
    is_terminal = False


class AdmissionController:
    """Allows or denies requests as `config.admission` specifies, and records denials in `audit`."""

    def __init__(
        self, config: Config, audit: AuditLog, resolve_image_names: ImageNameResolver
    ) -> None:
        self._audit = audit
        self._resolve_image_names = resolve_image_names
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        """Apply the admission settings of `config` to later requests."""
        settings = config.admission
        self._settings = settings
        self._plugin_semaphores = [asyncio.Semaphore(MAX_PLUGIN_CALLS) for _ in settings.plugins]
        allowlists = (settings.allowed_host_paths, settings.allowed_registries)
        self._allows_all = not settings.deny and not settings.plugins and allowlists == (None, None)

    async def admit_request(
        self, rpc: str, request: Message, target: RequestTarget, *, parent_rpc: str = ""
    ) -> None:
        """Apply the rules and the plugins to the `request` of `rpc` for `target`.

        Records a denial, under the `parent_rpc` that implies `request` if there is one, and raises
        `PermissionDenied`.
        """
        if self._allows_all:
            return
        settings = self._settings
        target = _fill_target_from_request(target, request)
        audit_rpc = parent_rpc or rpc
        semaphores = self._plugin_semaphores  # a reload may replace them while the rules run
        if target.pod_metadata.namespace not in settings.exempt_namespaces and (
            denial := await self._apply_rules(settings, rpc, request, target)
        ):
            await self._deny_request(PermissionDenied, denial, audit_rpc, request, target)
        if settings.plugins:
            await self._call_plugins(settings, semaphores, rpc, request, target, audit_rpc)

    async def admit_container_start(
        self, container: cri.ContainerConfig, target: RequestTarget
    ) -> None:
        """Check the host paths of `container` in `target` again. Raises `PermissionDenied`.

        Mounts are resolved at the start, and a symlink may have appeared since the creation.
        """
        settings = self._settings
        if target.pod_metadata.namespace not in settings.exempt_namespaces and (
            denial := await _check_host_paths(settings, container, target)
        ):
            await self._deny_request(PermissionDenied, denial, "StartContainer", container, target)

    async def admit_adjusted_container(
        self, container: Container, config: cri.ContainerConfig
    ) -> None:
        """Apply the rules again to `container`, which NRI plugins have adjusted to `config`."""
        settings = self._settings
        target = get_container_target(container)
        request = cri.CreateContainerRequest(pod_sandbox_id=container.pod.id, config=config)
        if target.pod_metadata.namespace not in settings.exempt_namespaces and (
            denial := rules.check_deny_rules(settings.deny, "CreateContainer", request, target)
            or await _check_host_paths(settings, config, target)
        ):
            denial = denial._replace(message=f"after NRI adjustments, {denial.message}")
            await self._deny_request(PermissionDenied, denial, "CreateContainer", request, target)

    async def _apply_rules(
        self, settings: AdmissionConfig, rpc: str, request: Message, target: RequestTarget
    ) -> Denial | None:
        denial = rules.check_deny_rules(settings.deny, rpc, request, target)
        if not denial and settings.allowed_registries is not None:
            denial = rules.check_registries(
                settings.allowed_registries,
                request,
                lambda spec: self._resolve_image_names(
                    spec.image, target.handler, spec.user_specified_image
                ),
            )
        if not denial and isinstance(request, cri.CreateContainerRequest):
            denial = await _check_host_paths(settings, request.config, target)
        return denial

    async def _call_plugins(
        self,
        settings: AdmissionConfig,
        semaphores: Sequence[asyncio.Semaphore],
        rpc: str,
        request: Message,
        target: RequestTarget,
        audit_rpc: str,
    ) -> None:
        for plugin, semaphore in zip(settings.plugins, semaphores, strict=True):
            if plugin.rpcs is not None and rpc not in plugin.rpcs:
                continue
            try:
                with record_span("ask an admission plugin"):
                    denial = await plugins.call_plugin(plugin, semaphore, rpc, request, target)
                if denial:
                    await self._deny_request(PermissionDenied, denial, audit_rpc, request, target)
            except plugins.PluginError as error:
                failure = Denial(f"a plugin failed: {error}", plugin=plugin.display_name)
                await self._deny_request(PluginFailed, failure, audit_rpc, request, target)

    async def _deny_request(
        self,
        error_type: type[PermissionDenied],
        denial: Denial,
        rpc: str,
        request: Message,
        target: RequestTarget,
    ) -> None:
        fields = _get_audit_fields(request) | denial.to_audit_fields()
        await self._audit.record_denial(rpc, target, redaction.list_secrets(request), **fields)
        raise error_type(str(denial))


async def _check_host_paths(
    settings: AdmissionConfig, container: cri.ContainerConfig, target: RequestTarget
) -> Denial | None:
    if (allowed := settings.allowed_host_paths) is None:
        return None
    key = target.pod_metadata.uid, container.metadata.name  # a path may be on a hung volume
    return await thread_pool.run_isolated(
        key, host_paths.check_host_paths, allowed, container, target.pod_metadata.uid
    )


def _fill_target_from_request(target: RequestTarget, request: Message) -> RequestTarget:
    """Return `target` with the pod or container that `request` is about to create."""
    match request:
        case cri.RunPodSandboxRequest() | cri.RestorePodRequest():
            return target._replace(pod_config=request.config)
        case cri.PullImageRequest() | cri.PullSecurityProfileRequest():
            if request.HasField("sandbox_config"):
                return target._replace(pod_config=request.sandbox_config)
        case cri.CreateContainerRequest():
            return target._replace(container_name=request.config.metadata.name)
    return target


def _get_audit_fields(request: Message) -> dict[str, object]:
    """Return the audit fields of a denied `request`, never its environment or credentials."""
    match request:
        case cri.ExecRequest():
            return {"command": list(request.cmd), "tty": request.tty}
        case cri.ExecSyncRequest():
            return {"command": list(request.cmd), "tty": False}
        case cri.AttachRequest():
            return {"tty": request.tty}
        case cri.PortForwardRequest():
            return {"ports": list(request.port)}
        case cri.PullImageRequest() | cri.PullSecurityProfileRequest():
            return {"image": request.image.image}
        case cri.CreateContainerRequest():
            image = request.config.image
            return {"image": image.user_specified_image or image.image}
    return {}


def get_pod_target(pod: Pod) -> RequestTarget:
    """Return `pod` as the target of a request."""
    return RequestTarget(pod_id=pod.id, pod_config=pod.config, handler=pod.record.handler)


def get_container_target(container: Container) -> RequestTarget:
    """Return `container` and its pod as the target of a request."""
    name = container.config.metadata.name
    return get_pod_target(container.pod)._replace(container_id=container.id, container_name=name)
