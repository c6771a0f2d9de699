"""The RuntimeService's RPCs about the runtime itself."""

from collections.abc import Mapping
from typing import Any

import msgspec
import structlog

from cri_shim import __version__
from cri_shim.api import cri_pb2 as cri
from cri_shim.network.provider import NetworkProvider
from cri_shim.nri.service import NriService
from cri_shim.pods.active_config import ActiveConfig
from cri_shim.runtime.keeper_client import KeeperClient
from cri_shim.snapshots import overlay

log = structlog.get_logger()

_KUBELET_API_VERSION = "0.1.0"  # kubelet accepts no other value.


class RuntimeInfoService:
    """Handlers that report the version, readiness and features. `flags` is the command line."""

    def __init__(
        self,
        active_config: ActiveConfig,
        keeper: KeeperClient,
        network: NetworkProvider,
        nri: NriService,
        flags: Mapping[str, Any],
    ) -> None:
        self._active_config = active_config
        self._keeper = keeper
        self._network = network
        self._nri = nri
        self._flags = flags
        self._has_nsdelegate = active_config.cgroups.has_nsdelegate()
        self._root_error = overlay.check_root_filesystem(active_config.config.root)
        if self._root_error:
            log.error(self._root_error)

    async def Version(self, request: cri.VersionRequest) -> cri.VersionResponse:
        """Return the runtime's name and version."""
        return cri.VersionResponse(
            version=_KUBELET_API_VERSION,
            runtime_name=self._active_config.config.runtime_name,
            runtime_version=__version__,
            runtime_api_version="v1",
        )

    async def Status(self, request: cri.StatusRequest) -> cri.StatusResponse:
        """Return the readiness conditions and features, and the settings if `request.verbose`."""
        response = cri.StatusResponse(info=self._build_info() if request.verbose else None)
        network_error = self._network.get_not_ready_reason()
        response.status.conditions.extend(
            [
                self._build_runtime_condition(),
                _build_condition("NetworkReady", "NetworkPluginNotReady", network_error),
            ]
        )
        handlers = self._active_config.handlers.available
        for name, (_, features, _) in handlers.items():
            handler = response.runtime_handlers.add(name=name)
            handler.features.recursive_read_only_mounts = features.has_recursive_read_only
            handler.features.user_namespaces = features.has_user_namespaces
            handler.features.cgroup_namespaces = features.has_host_cgroups
        # The CRI has only node-wide flags for the rest, so they describe the default handler.
        default_features = handlers[""].features
        response.features.supplemental_groups_policy = True
        response.features.user_namespaces_host_network = default_features.has_user_namespaces
        response.features.mount_options = True
        response.features.seccomp_profile_oci = default_features.has_seccomp
        response.features.pod_network_isolated = True
        response.features.container_ulimits = default_features.has_ulimits
        response.features.cgroup_mount_mode = (
            self._has_nsdelegate and default_features.has_host_cgroups
        )
        return response

    async def RuntimeConfig(self, request: cri.RuntimeConfigRequest) -> cri.RuntimeConfigResponse:
        """Return the cgroup driver."""
        driver = cri.SYSTEMD if self._active_config.cgroups.is_systemd else cri.CGROUPFS
        return cri.RuntimeConfigResponse(linux=cri.LinuxRuntimeConfiguration(cgroup_driver=driver))

    def _build_runtime_condition(self) -> cri.RuntimeCondition:
        if self._root_error:
            return _build_condition("RuntimeReady", "RootFolderUnusable", self._root_error)
        keeper_error = None if self._keeper.is_healthy else "no keeper answers"
        return _build_condition("RuntimeReady", "KeeperNotReady", keeper_error)

    def _build_info(self) -> dict[str, str]:
        config = self._active_config.config
        cgroups = self._active_config.cgroups
        settings = {
            "rootDir": str(config.root),
            "stateDir": str(config.state),
            "network": config.network,
            "awaitingPodCIDR": self._network.is_awaiting_pod_cidr,
            "cgroupDriver": "systemd" if cgroups.is_systemd else "cgroupfs",
            "cgroupVersion": 2 if cgroups.is_unified else 1,
            "handlers": {
                name: {"program": handler.runtime_path, "version": handler.features.version}
                for name, handler in self._active_config.handlers.available.items()
            },
        }
        documents = {"config": settings, "flags": self._flags, "nri": self._nri.build_info()}
        return {name: msgspec.json.encode(value).decode() for name, value in documents.items()}


def _build_condition(
    condition_type: str, reason: str, error_message: str | None
) -> cri.RuntimeCondition:
    if error_message:
        return cri.RuntimeCondition(
            type=condition_type, status=False, reason=reason, message=error_message
        )
    return cri.RuntimeCondition(type=condition_type, status=True)
