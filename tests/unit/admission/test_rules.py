from typing import get_args

import msgspec
import pytest

from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.config.admission import DenyRule
from cri_shim.errors import PermissionDenied


def build_secured_request(request_type, **security):
    return request_type(config={"linux": {"security_context": security}})


def build_pod_target(namespace="default", uid="uid-1"):
    return RequestTarget("p1", cri.PodSandboxConfig(metadata={"namespace": namespace, "uid": uid}))


PRIVILEGES = {
    "privileged": {"privileged": True},
    "host-network": {"namespace_options": {"network": cri.NODE}},
    "host-pid": {"namespace_options": {"pid": cri.NODE}},
    "host-ipc": {"namespace_options": {"ipc": cri.NODE}},
}
CASES = [
    ("exec", cri.ExecRequest()),
    ("exec-sync", cri.ExecSyncRequest()),
    ("attach", cri.AttachRequest()),
    ("port-forward", cri.PortForwardRequest()),
    ("checkpoint", cri.CheckpointContainerRequest()),
    ("checkpoint", cri.CheckpointPodRequest()),
    (
        "debug-containers",
        build_secured_request(cri.CreateContainerRequest, namespace_options={"pid": cri.TARGET}),
    ),
    (
        "host-cgroup",
        build_secured_request(
            cri.CreateContainerRequest, namespace_options={"cgroupns_options": {"mode": cri.NODE}}
        ),
    ),
    (
        "writable-cgroups",
        build_secured_request(
            cri.CreateContainerRequest, cgroup_mount_mode=cri.CGROUP_MOUNT_MODE_READ_WRITE
        ),
    ),
    *[
        (rule, build_secured_request(request_type, **security))
        for rule, security in PRIVILEGES.items()
        for request_type in (cri.RunPodSandboxRequest, cri.CreateContainerRequest)
    ],
    (None, cri.RunPodSandboxRequest()),
    (None, cri.CreateContainerRequest()),
    (None, cri.PullImageRequest()),
    (None, cri.UpdateContainerResourcesRequest()),
]


async def is_allowed(harness, request, target=None):
    rpc = type(request).__name__.removesuffix("Request")
    try:
        await harness.controller.admit_request(rpc, request, target or build_pod_target())
    except PermissionDenied:
        return False
    return True


def build_mount_request(path):
    return cri.CreateContainerRequest(config={"mounts": [{"host_path": str(path)}]})


@pytest.mark.parametrize("rule", get_args(DenyRule))
async def test_rule_denies_only_matching_requests(create_harness, rule):
    harness = create_harness(f"deny = [{rule!r}]")
    for matching_rule, request in CASES:
        assert await is_allowed(harness, request) == (matching_rule != rule)
    assert {record["rule"] for record in harness.read_audit_records()} == {rule}


async def test_exemption_uses_stored_pod_namespace(create_harness):
    harness = create_harness('deny = ["privileged"]\nexempt_namespaces = ["kube-system"]')
    container = build_secured_request(cri.CreateContainerRequest, privileged=True)
    container.sandbox_config.metadata.namespace = "kube-system"
    assert not await is_allowed(harness, container)
    assert await is_allowed(harness, container, build_pod_target("kube-system"))
    pod = build_secured_request(cri.RunPodSandboxRequest, privileged=True)
    assert not await is_allowed(harness, pod, RequestTarget())
    pod.config.metadata.namespace = "kube-system"
    assert await is_allowed(harness, pod, RequestTarget())


async def test_container_is_checked_with_pod_namespaces(create_harness):
    pod = build_secured_request(
        cri.RunPodSandboxRequest, namespace_options={"network": cri.NODE}
    ).config
    harness = create_harness('deny = ["host-network"]')
    assert not await is_allowed(harness, cri.CreateContainerRequest(), RequestTarget("p1", pod))


async def test_reconfigure_applies_new_rules(create_harness):
    relaxed = create_harness()
    strict = create_harness('deny = ["exec"]')
    assert await is_allowed(relaxed, cri.ExecRequest())
    relaxed.controller.reconfigure(strict.config)
    assert not await is_allowed(relaxed, cri.ExecRequest())


@pytest.mark.parametrize(
    ("toml", "expected_message"),
    [
        ('deny = ["exce"]', "exce"),
        ('denny = ["exec"]', "denny"),
        ('allowed_host_paths = ["data"]', "absolute"),
        ('allowed_registries = ["https://quay.io"]', "no scheme"),
        ('allowed_registries = ["*.quay.io"]', "wildcard"),
        ('exempt_namespaces = [""]', "empty"),
        ("[[plugins]]", "exactly one"),
        ('[[plugins]]\ncommand = ["a"]\nsocket = "/b"', "exactly one"),
        ('[[plugins]]\ncommand = ["a"]\nrpcs = ["RunPod"]', "RunPod"),
        ('[[plugins]]\ncommand = ["a"]\nrpcs = []', "rpcs"),
    ],
)
async def test_invalid_configuration_is_rejected(create_harness, toml, expected_message):
    with pytest.raises(msgspec.ValidationError, match=expected_message):
        create_harness(toml)


@pytest.mark.parametrize(
    ("image", "allowed"),
    [
        ("quay.io/any/thing:1", True),
        ("busybox", True),
        ("index.docker.io/library/busybox@sha256:" + "0" * 64, True),
        ("localhost:5000/team/app", True),
        ("someone/busybox", False),
        ("quay.io.example.com/thing", False),
        ("quay.io:8443/thing", False),
        ("example.com/quay.io/thing", False),
        ("localhost:5000/team-b/app", False),
    ],
)
async def test_pulls_are_limited_to_registries(create_harness, image, allowed):
    harness = create_harness(
        'allowed_registries = ["quay.io", "docker.io/library", "localhost:5000/team"]'
    )
    assert await is_allowed(harness, cri.PullImageRequest(image={"image": image})) == allowed


async def test_images_and_image_volumes_are_checked_by_stored_names(create_harness):
    harness = create_harness('allowed_registries = ["quay.io"]')
    harness.images = {
        "good": ["example.com/a:1", "quay.io/a:1"],
        "bad": ["example.com/b:1"],
        "bare": [],
    }

    def build_image_request(image, *volumes):
        image = {"image": image, "user_specified_image": "quay.io/a:1"}
        mounted = [{"image": {"image": volume}} for volume in volumes]
        return cri.CreateContainerRequest(config={"image": image, "mounts": mounted})

    assert await is_allowed(harness, build_image_request("good", "good"))
    for request in (
        build_image_request("bad"),
        build_image_request("bare"),
        build_image_request("good", "bad"),
    ):
        assert not await is_allowed(harness, request)


async def test_host_paths_are_checked_after_symlink_resolution(create_harness, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "out").symlink_to("..")
    (data / "dangling").symlink_to("/not/there")
    (tmp_path / "in").symlink_to(data)
    harness = create_harness(f'allowed_host_paths = ["{tmp_path}/in"]')
    for path in ("data", "data/new/directory", "in/file", "data/out/data"):
        assert await is_allowed(harness, build_mount_request(f"{tmp_path}/{path}")), path
    for path in (
        "",
        "database",
        "data/..",
        "data/out",
        "data/out/../data",
        "data/dangling/x",
        "data/new/../out",
    ):
        assert not await is_allowed(harness, build_mount_request(f"{tmp_path}/{path}")), path
    for path in ("", "data", f"{data}/\0"):
        assert not await is_allowed(harness, build_mount_request(path))


async def test_symlink_loop_is_denied(create_harness, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "out").symlink_to("/etc")
    harness = create_harness(f'allowed_host_paths = ["{tmp_path}"]')
    assert not await is_allowed(harness, build_mount_request(f"{tmp_path}/loop/../out"))


async def test_devices_are_host_paths(create_harness):
    harness = create_harness('allowed_host_paths = ["/dev/null"]')
    for path, allowed in [("/dev/null", True), ("/dev/zero", False), ("/dev", False)]:
        request = cri.CreateContainerRequest(config={"devices": [{"host_path": path}]})
        assert await is_allowed(harness, request) == allowed


async def test_pod_may_mount_only_its_kubelet_directory(create_harness, tmp_path):
    harness = create_harness("allowed_host_paths = []")
    pods = tmp_path / "pods"
    for uid in ("uid-1", "uid-2"):
        (pods / uid / "volumes").mkdir(parents=True)
    (pods / "uid-1/volumes/out").symlink_to("/etc")
    assert await is_allowed(harness, build_mount_request(pods / "uid-1/etc-hosts"))
    for path in ("uid-2/etc-hosts", "uid-1/volumes/out", "invented/pods/uid-1/volumes"):
        assert not await is_allowed(harness, build_mount_request(pods / path))
    for uid in ("", "..", "/"):
        assert not await is_allowed(
            harness, build_mount_request(pods / "uid-2"), build_pod_target(uid=uid)
        )
