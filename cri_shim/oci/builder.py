"""Building the OCI spec of a container, and of a pod's pause process."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups import resources
from cri_shim.cgroups.hierarchy import Cgroup, CgroupManager
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidRequest, StartupError, Unsupported
from cri_shim.oci import (
    annotations,
    apparmor,
    capabilities,
    cdi,
    cgroup_access,
    devices,
    hooks,
    mounts,
    namespaces,
    process,
    resource_classes,
    runtime_adaptation,
    seccomp,
    security_profiles,
    selinux,
    spec_resources,
    ulimits,
    users,
)
from cri_shim.oci.context import ContainerContext, PodContext, RuntimeFeatures, SpecDraft
from cri_shim.oci.daemon_limits import DaemonLimits
from cri_shim.oci.spec import OCI_VERSION, Linux, Namespace, Process, Root, Spec
from cri_shim.util import thread_pool
lazy from cri_shim.oci.seccomp import quota_guard

_PAUSE_EXECUTABLE = "/pause"
_PAUSE_UID = 65535
_PAUSE_OOM_SCORE_ADJ = -998  # killing it would end the pod and free almost no memory
_PAUSE_CPU_SHARES = 2

log = structlog.get_logger()


class SpecBuildResult(NamedTuple):
    """A container's encoded spec, and the values that its record stores from that spec."""

    spec: bytes
    """The content of config.json."""
    process: bytes
    """The JSON of the spec's `process`, which is the template for execs."""
    user: cri.LinuxContainerUser
    resources: cri.LinuxContainerResources
    stop_signal: int


class SpecBuilder:
    """Builds specs with the `[containers]` settings of `config`, for the node's `cgroups`.

    A container's spec takes four steps: `build_draft`, `adjust_draft`, `prepare_host` and
    `encode_draft`. Only `prepare_host` changes the host, so a rejected request leaves nothing.
    """

    def __init__(
        self,
        config: Config,
        cgroups: CgroupManager,
        read_pulled_profile: seccomp.PulledProfileReader = seccomp.reject_pulled_profile,
    ) -> None:
        self._read_pulled_profile = read_pulled_profile
        self._settings = config.containers
        self._cgroups = cgroups
        self._cdi = cdi.CdiRegistry(self._settings.cdi_dirs)
        self._hooks = hooks.HookManager(self._settings.hooks_dirs)
        self._daemon_limits = DaemonLimits.detect()
        try:
            self._default_capabilities = capabilities.parse_capabilities(
                self._settings.capabilities, "containers.capabilities"
            )
        except InvalidRequest as error:
            raise StartupError(str(error)) from error
        self._ulimits = ulimits.UlimitResolver(self._settings, self._daemon_limits)
        min_oom_score_adj = self._daemon_limits.min_oom_score_adj
        if min_oom_score_adj > _PAUSE_OOM_SCORE_ADJ:
            log.info(
                "container limits are clamped to the daemon's own limits",
                max_open_files=self._daemon_limits.max_open_files,
                min_oom_score_adj=min_oom_score_adj,
            )

    def validate_pod(self, config: cri.PodSandboxConfig, features: RuntimeFeatures) -> None:
        """Reject a pod `config` that is invalid, or that a runtime with `features` cannot run."""
        _reject_host_process(config)
        if self._cgroups.is_systemd and not features.has_systemd_cgroups:
            raise Unsupported(f"{features.version} was built without the systemd cgroup driver")
        namespaces.validate_pod_namespaces(config, features)
        namespaces.validate_user_is_mapped(users.resolve_sandbox_user(config, _PAUSE_UID), config)
        resource_classes.validate_pod_classes(config, self._settings, features)

    async def check_pod_profiles(
        self, config: cri.PodSandboxConfig, features: RuntimeFeatures
    ) -> None:
        """Reject a pod `config` whose seccomp or AppArmor profile `features` cannot apply."""
        security = config.linux.security_context

        def check_profiles() -> None:
            seccomp.build_filter(security, (), features, self._read_pulled_profile)
            apparmor.select_profile(security, features)

        if security_profiles.has_custom_profile(security):
            # A file may hang. The key joins a pod's retries to one thread.
            await thread_pool.run_isolated(config.metadata.uid, check_profiles)
        else:
            check_profiles()

    def list_config_errors(self) -> list[str]:
        """Return an error message for each invalid CDI spec and hook file. Blocking."""
        return self._cdi.list_errors() + self._hooks.list_errors()

    def build_prepared_draft(self, context: ContainerContext) -> SpecDraft:
        """Run the first three steps for the container in `context`. Blocking."""
        draft = self.build_draft(context)
        self.adjust_draft(draft, context)
        self.prepare_host(draft, context)
        return draft

    def build_draft(self, context: ContainerContext) -> SpecDraft:
        """Validate the request in `context` and translate it to a spec, with no side effects."""
        self._validate_container(context)
        security = context.config.linux.security_context
        stop_signal = process.resolve_stop_signal(
            context.config.stop_signal, context.image_config.stop_signal
        )
        labels = selinux.resolve_labels(
            context.pod, security.selinux_options, privileged=security.privileged
        )
        main_process = self._build_process(context, labels.process)
        access = cgroup_access.resolve_cgroup_access(context, self._cgroups)
        spec = Spec(
            oci_version=OCI_VERSION,
            root=Root(str(context.rootfs), security.readonly_rootfs),
            process=main_process,
            mounts=[],
            annotations=annotations.build_container_annotations(
                context, self._settings.pass_annotations
            ),
            linux=self._build_container_linux(
                context, main_process, labels.mount, has_cgroup_namespace=access.has_namespace
            ),
            hostname=_get_spec_hostname(context.pod),
        )
        draft = SpecDraft(spec, stop_signal, spec_resources.convert_to_cri(spec.linux.resources))
        mounts.add_container_mounts(draft, context, access.mount)
        devices.add_container_devices(
            draft, context, owned_by_user=self._settings.devices_owned_by_user
        )
        return draft

    def adjust_draft(self, draft: SpecDraft, context: ContainerContext) -> None:
        """Apply resource classes, hooks, CDI edits and the runtime's edits to `draft`, in order."""
        spec = draft.spec
        resource_classes.apply_resource_classes(spec.linux, context, self._settings)
        match_input = hooks.HookMatchInput(
            executable=spec.process.args[0],
            annotations=annotations.get_requested_annotations(context) | spec.annotations,
            has_bind_mounts=bool(context.config.mounts),
        )
        self._hooks.inject_hooks(spec, match_input)
        self.inject_cdi_devices(draft, context, cdi.get_requested_devices(context.config))
        self.adapt_draft(draft, context)

    def inject_cdi_devices(
        self, draft: SpecDraft, context: ContainerContext, names: Sequence[str]
    ) -> None:
        """Apply the edits of the CDI devices `names` to the `draft` of `context`. Blocking."""
        self._cdi.inject_devices(draft, names, context.pod.features)

    def adapt_draft(self, draft: SpecDraft, context: ContainerContext) -> None:
        """Adapt `draft` to the node, and to the runtime and user namespace in `context`.

        It is idempotent, so call it again after each adjustment.
        """
        spec = draft.spec
        pod = context.pod
        if "user" in pod.namespaces or self._daemon_limits.is_rootless:
            devices.bind_renamed_devices(draft)
        mounts.remove_propagating_defaults(draft)
        spec.process.oom_score_adj = self._clamp_oom_score_adj(spec.process.oom_score_adj)
        runtime_adaptation.adapt_spec(spec, pod.features)
        namespaces.validate_user_is_mapped(spec.process.user, pod.config)

    def prepare_host(self, draft: SpecDraft, context: ContainerContext) -> None:
        """Create and label the mount sources of `draft`, and load its AppArmor profile."""
        mounts.prepare_mounts(draft, context)
        apparmor.ensure_profile_loaded(draft.spec.process.apparmor_profile)

    def encode_draft(self, draft: SpecDraft, context: ContainerContext) -> SpecBuildResult:
        """Encode the final `draft`, and derive the stored process, user and resources from it."""
        spec = draft.spec
        if context.has_disk_quota:  # here, so that no adjustment can remove the rules
            spec.linux.seccomp = quota_guard.restrict_filter(spec.linux.seccomp, context)
        return SpecBuildResult(
            spec=msgspec.json.encode(spec),
            process=msgspec.json.encode(spec.process),
            user=users.convert_user_to_cri(spec.process.user),
            resources=spec_resources.get_final_resources(draft, context.config.linux.resources),
            stop_signal=draft.stop_signal,
        )

    def build_pause_spec(
        self, pod: PodContext, cgroup: Cgroup, rootfs: Path, catatonit: Path
    ) -> bytes:
        """Return the config.json that runs `catatonit` for `pod`, in `cgroup` and `rootfs`.

        The process is the init of the pod's PID namespace and only reaps orphans. Blocking.
        """
        security = pod.config.linux.security_context
        labels = selinux.resolve_labels(
            pod, security.selinux_options, privileged=security.privileged
        )
        pause_process = self._build_pause_process(pod, labels.process)
        limits = resources.Resources(cpu_shares=_PAUSE_CPU_SHARES)
        linux = self._build_linux(pod, cgroup, limits, namespaces.build_pause_namespaces(pod))
        linux.seccomp = seccomp.build_filter(security, (), pod.features, self._read_pulled_profile)
        linux.mount_label = labels.mount
        spec = Spec(
            oci_version=OCI_VERSION,
            root=Root(str(rootfs), readonly=True),
            process=pause_process,
            mounts=[
                *mounts.build_pause_mounts(pod),
                mounts.build_bind_mount(catatonit, _PAUSE_EXECUTABLE, read_only=True),
            ],
            annotations=annotations.build_pause_annotations(pod, self._settings.pass_annotations),
            linux=linux,
            hostname=_get_spec_hostname(pod),
        )
        apparmor.ensure_profile_loaded(pause_process.apparmor_profile)
        return msgspec.json.encode(spec)

    def _validate_container(self, context: ContainerContext) -> None:
        _reject_host_process(context.config)
        is_privileged = context.config.linux.security_context.privileged
        if is_privileged and not context.pod.config.linux.security_context.privileged:
            raise InvalidRequest("a privileged container needs a privileged pod sandbox")
        resources.validate_resources(context.config.linux.resources, self._cgroups)
        mounts.validate_mounts(context)

    def _build_process(self, context: ContainerContext, selinux_label: str) -> Process:
        config = context.config
        image = context.image_config
        security = config.linux.security_context
        databases = users.read_user_databases(context.rootfs)
        return Process(
            user=users.resolve_container_user(security, image.user, databases),
            args=process.build_arguments(config, image),
            env=process.build_environment(config, image, context.pod.hostname),
            cwd=process.get_working_directory(config, image),
            terminal=config.tty,
            capabilities=capabilities.resolve_capabilities(
                security, self._default_capabilities, self._get_available_capabilities(context.pod)
            ),
            no_new_privileges=security.no_new_privs,
            rlimits=self._ulimits.build_rlimits(context),
            oom_score_adj=config.linux.resources.oom_score_adj,
            apparmor_profile=apparmor.select_profile(security, context.pod.features),
            selinux_label=selinux_label,
        )

    def _build_pause_process(self, pod: PodContext, selinux_label: str) -> Process:
        security = pod.config.linux.security_context
        return Process(
            args=[_PAUSE_EXECUTABLE, "-P"],
            env=[f"PATH={process.DEFAULT_PATH}", "HOME=/"],
            cwd="/",
            user=users.resolve_sandbox_user(pod.config, _PAUSE_UID),
            capabilities=capabilities.build_capability_sets(frozenset()),
            no_new_privileges=True,
            oom_score_adj=self._clamp_oom_score_adj(_PAUSE_OOM_SCORE_ADJ),
            apparmor_profile=apparmor.select_profile(security, pod.features),
            selinux_label=selinux_label,
        )

    def _get_available_capabilities(self, pod: PodContext) -> frozenset[str]:
        """The daemon's bounding set does not apply under gVisor or in a user namespace."""
        if pod.features.capabilities is not None:
            return pod.features.capabilities
        if "user" in pod.namespaces:
            return frozenset(capabilities.CAPABILITY_NAMES)
        return self._daemon_limits.capabilities

    def _build_container_linux(
        self,
        context: ContainerContext,
        main_process: Process,
        mount_label: str,
        *,
        has_cgroup_namespace: bool,
    ) -> Linux:
        security = context.config.linux.security_context
        container_namespaces = namespaces.build_container_namespaces(
            context, has_cgroup_namespace=has_cgroup_namespace
        )
        linux = self._build_linux(
            context.pod, context.cgroup, context.config.linux.resources, container_namespaces
        )
        linux.seccomp = seccomp.build_filter(
            security,
            main_process.capabilities.bounding,
            context.pod.features,
            self._read_pulled_profile,
        )
        linux.mount_label = mount_label
        if not security.privileged:
            linux.masked_paths = _validate_paths("masked_paths", security.masked_paths)
            linux.readonly_paths = _validate_paths("readonly_paths", security.readonly_paths)
        return linux

    def _build_linux(
        self,
        pod: PodContext,
        cgroup: Cgroup,
        limits: resources.Resources,
        spec_namespaces: list[Namespace],
    ) -> Linux:
        linux_resources = spec_resources.build_linux_resources(limits, self._cgroups)
        linux_resources.devices = [devices.DENY_ALL]
        linux = Linux(cgroup.oci_path, linux_resources, spec_namespaces)
        if mappings := namespaces.get_id_mappings(pod.config):
            linux.uid_mappings = namespaces.build_id_mappings([mappings.uids])
            linux.gid_mappings = namespaces.build_id_mappings([mappings.gids])
        return linux

    def _clamp_oom_score_adj(self, requested: int) -> int:
        return max(requested, self._daemon_limits.min_oom_score_adj)


def _validate_paths(field_name: str, paths: Sequence[str]) -> list[str]:
    for path in paths:
        if not path.startswith("/") or "\0" in path:
            raise InvalidRequest(f"{field_name}: {path!r} must be an absolute path without NUL")
    return list(paths)


def _get_spec_hostname(pod: PodContext) -> str | None:
    return None if pod.features.reads_uts_namespace else pod.hostname


def _reject_host_process(config: cri.PodSandboxConfig | cri.ContainerConfig) -> None:
    if config.windows.security_context.host_process:
        raise Unsupported("host_process is true, but a HostProcess pod runs only on Windows")
