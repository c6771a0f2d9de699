"""The configuration in effect, with the objects that are derived from it."""

from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.config.settings import Config
from cri_shim.oci.builder import SpecBuilder
from cri_shim.oci.context import PodContext
from cri_shim.oci.seccomp import PulledProfileReader
from cri_shim.pods import sandbox_files
from cri_shim.pods.pod import Pod
from cri_shim.runtime.handlers import HandlerRegistry


class ActiveConfig:
    """A reload replaces `config`, `handlers` and `spec_builder` together, so do not cache them."""

    def __init__(
        self,
        config: Config,
        cgroups: CgroupManager,
        handlers: HandlerRegistry,
        read_pulled_profile: PulledProfileReader,
    ) -> None:
        self.config = config
        self.cgroups = cgroups
        self.handlers = handlers
        self.read_pulled_profile = read_pulled_profile
        self.spec_builder = SpecBuilder(config, cgroups, read_pulled_profile)

    async def build_pod_context(self, pod: Pod) -> PodContext:
        """Return the facts about `pod` that `spec_builder` needs."""
        config = pod.config
        return PodContext(
            id=pod.id,
            config=config,
            features=await self.handlers.get_features(pod.record.runtime_path),
            hostname=sandbox_files.get_hostname(config),
            namespaces=pod.namespace_paths,
            shared_mounts=sandbox_files.get_shared_mounts(pod),
            selinux_level=pod.record.selinux_level,
            privileged_without_host_devices=pod.record.privileged_without_host_devices,
        )
