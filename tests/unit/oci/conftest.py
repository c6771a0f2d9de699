import json
from dataclasses import replace

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.config.containers import ContainersConfig
from cri_shim.config.settings import Config
from cri_shim.oci import apparmor, capabilities, selinux
from cri_shim.oci.builder import SpecBuilder
from cri_shim.oci.context import ContainerContext, PodContext, RuntimeFeatures
from cri_shim.oci.daemon_limits import DaemonLimits
from cri_shim.oci.image_config import ImageConfig

FEATURES = RuntimeFeatures(
    has_user_namespaces=True, has_recursive_read_only=True, version="runc version 1"
)


@pytest.fixture
def unrestricted_node(monkeypatch):
    """Simulate a node with all capabilities, and without AppArmor or SELinux."""
    daemon_limits = DaemonLimits(frozenset(capabilities.CAPABILITY_NAMES), 1 << 20, -1000)
    monkeypatch.setattr(DaemonLimits, "detect", lambda: daemon_limits)
    monkeypatch.setattr(apparmor, "is_enabled", lambda: False)
    monkeypatch.setattr(selinux, "load_policy_labels", lambda: None)


@pytest.fixture
def create_builder_and_context(tmp_path, unrestricted_node):
    """Return a factory of a builder and a context. Extra keywords are `ContainerConfig` fields."""
    (tmp_path / "rootfs/etc").mkdir(parents=True)
    cgroups = CgroupManager(is_unified=False, is_systemd=False)
    builders = {}

    def create(*, image=None, pod=None, settings=None, features=None, security=None, **config):
        containers = ContainersConfig(
            cdi_dirs=(tmp_path / "cdi", tmp_path / "cdi-run"),
            **{"hooks_dirs": (tmp_path / "hooks", tmp_path / "hooks-etc")} | (settings or {}),
        )
        builder = builders.setdefault(
            repr(containers), SpecBuilder(Config(containers=containers), cgroups)
        )
        pod_config = api.PodSandboxConfig(**(pod or {}))
        runtime_features = replace(FEATURES, **features or {})
        builder.validate_pod(pod_config, runtime_features)
        config = {"metadata": {"name": "main"}, "linux": {"security_context": security}} | config
        context = ContainerContext(
            id="c1",
            config=api.ContainerConfig(**config),
            pod=PodContext("p1", pod_config, runtime_features, "host", {}, {}, "s0:c1,c2"),
            image_config=ImageConfig(**{"cmd": ["sh"]} | (image or {})),
            cgroup=cgroups.get_child_cgroup("/pods", "c1"),
            rootfs=tmp_path / "rootfs",
            volumes_directory=tmp_path / "volumes",
            image_mounts={},
            pid_namespace=None,
        )
        return builder, context

    return create


@pytest.fixture
def build_spec(create_builder_and_context):
    """Return a function that builds a container's config.json and decodes it."""

    def build(**options):
        builder, context = create_builder_and_context(**options)
        draft = builder.build_prepared_draft(context)
        return json.loads(builder.encode_draft(draft, context).spec)

    return build


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes a string, or any other value as JSON, below `tmp_path`."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return path

    return write_file
