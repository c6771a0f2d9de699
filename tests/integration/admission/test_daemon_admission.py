"""Admission and audit in the whole daemon, and under a real kubelet."""

import json
import platform
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.linux import syscalls
from cri_shim.linux.mounts import unmount
from testing import streams
from testing.cluster import Cluster
from testing.images import ARCHITECTURE, build_busybox_layer
from testing.node import wait_until


def find_records(daemon, **expected):
    lines = (daemon.root / "audit.log").read_text().splitlines()
    return [record for record in map(json.loads, lines) if expected.items() <= record.items()]


def get_denial_message(call, *arguments, **fields):
    with pytest.raises(grpc.RpcError) as denied:
        call(*arguments, **fields)
    assert denied.value.code() == grpc.StatusCode.PERMISSION_DENIED
    return denied.value.details()


def test_all_admitted_rpcs_are_denied_before_any_effect(daemon, tmp_path):
    response_file = tmp_path / "response.json"
    response_file.write_text('{"allowed": true}')
    daemon = daemon(toml=f'[[admission.plugins]]\ncommand = ["cat", "{response_file}"]')
    cri = daemon.cri
    container = cri.start_container(pod := cri.run_default_pod())
    response_file.write_text('{"allowed": false, "reason": "Closed", "message": "we are closed"}')
    target = {"container_id": container}
    touch = ["touch", "/ran"]
    messages = [
        get_denial_message(cri.run_default_pod),
        get_denial_message(cri.create_container, pod),
        get_denial_message(cri.pull_image),
        get_denial_message(cri.PullSecurityProfile),
        get_denial_message(cri.UpdateContainerResources, **target, linux={"cpu_shares": 5}),
        get_denial_message(cri.Exec, **target, cmd=touch, stdout=True),
        get_denial_message(cri.ExecSync, **target, cmd=touch),
        get_denial_message(cri.Attach, **target, stdout=True),
        get_denial_message(cri.PortForward, pod_sandbox_id=pod.id),
        get_denial_message(
            cri.CheckpointContainer, **target, location=f"{tmp_path}/checkpoint.tar"
        ),
    ]
    assert all("we are closed" in message for message in messages)
    assert len({record["rpc"] for record in find_records(daemon, reason="Closed")}) == 10
    assert (len(cri.ListPodSandbox().items), len(cri.ListContainers().containers)) == (1, 1)
    response_file.write_text('{"allowed": true}')
    assert "ran" not in cri.exec_shell(container, "ls /")


def test_misspelled_rule_fails_startup(daemon):
    daemon = daemon(toml='[admission]\ndeny = ["exce"]', start=False)
    daemon.spawn_process()
    assert daemon.process.wait() != 0
    assert "exce" in daemon.log


def test_allowlists_apply_to_stored_images_and_late_symlinks(daemon, registry, tmp_path):
    daemon = daemon(
        toml=f"""[admission]
        allowed_registries = ["docker.io/library"]
        allowed_host_paths = ["{tmp_path}"]
        exempt_namespaces = ["kube-system"]"""
    )
    cri = daemon.cri
    pause = f"{registry.address}/pause:3.10"
    pod = cri.run_default_pod()
    assert pause.removesuffix(":3.10") in get_denial_message(cri.pull_image, pause)
    image_id = cri.pull_image(pause, sandbox_config={"metadata": {"namespace": "kube-system"}})
    assert "allowed_registries" in get_denial_message(cri.create_container, pod, image=image_id)

    mounts = [{"host_path": f"{tmp_path}/data", "container_path": "/data"}]
    container = cri.create_container(pod, mounts=mounts)
    (tmp_path / "data").rmdir()
    (tmp_path / "data").symlink_to("/etc")
    assert "'/etc'" in get_denial_message(cri.create_container, pod, mounts=mounts)
    assert "'/etc'" in get_denial_message(cri.StartContainer, container_id=container)


def test_registry_rule_checks_image_of_runtime_handler(daemon, registry):
    narrow_architecture = {"x86_64": "386", "aarch64": "arm"}[platform.machine()]
    cri = daemon(
        pull=False,
        toml=f"""handlers.old = {{runtime = "runc", platform = "linux/{narrow_architecture}"}}
        admission.allowed_registries = ["{registry.address}/allowed"]
        admission.exempt_namespaces = ["kube-system"]""",
    ).cri
    variants = (narrow_architecture, ARCHITECTURE)
    registry.push_index(
        "allowed",
        [
            registry.push_image_manifest(
                f"allowed:{variant}", [build_busybox_layer()], architecture=variant
            )
            for variant in variants
        ],
    )
    name = f"{registry.address}/allowed"
    forbidden_name = registry.push_image("forbidden", [build_busybox_layer()], User="1")
    exempt = {"metadata": {"namespace": "kube-system"}}
    for image in (name, forbidden_name):
        cri.PullImage(image={"image": image, "runtime_handler": "old"}, sandbox_config=exempt)
    # kubelet looks the name up without the handler, and so gives the id for the node's platform.
    pod = cri.run_default_pod(handler="old")
    native_image_id = cri.pull_image(name)
    assert cri.create_container(pod, image={"image": native_image_id, "user_specified_image": name})
    mismatched_image = {"image": native_image_id, "user_specified_image": forbidden_name}
    assert "allowed_registries" in get_denial_message(
        cri.create_container, pod, image=mismatched_image
    )


def test_sessions_are_recorded_by_default(shared_daemon, cri):
    container = cri.start_container(pod := cri.run_default_pod("audited"), name="main")
    streams.start_exec(cri, container[:20], "exit 3").wait_for_result()
    (end,) = wait_until(lambda: find_records(shared_daemon, event="end", pod_id=pod.id))
    assert (end["pod"], end["container"], end["container_id"]) == ("audited", "main", container)
    assert (end["command"], end["tty"], end["exit_code"]) == (["sh"], False, 3)

    for _ in range(3):
        cri.exec_shell(container, "true")
    with streams.attach_container(cri, container), streams.open_port_forward(cri, pod.id) as tunnel:
        tunnel.connect_to_port(81).error.read_all()
    security_context = {"namespace_options": {"pid": api.TARGET, "target_id": container}}
    cri.start_container(pod, "exit 4", linux={"security_context": security_context})

    def list_session_types():
        return sorted(
            record["kind"] for record in find_records(shared_daemon, event="end", pod_id=pod.id)
        )

    wait_until(
        lambda: (
            list_session_types()
            == ["attach", "debug-container", "exec", "exec-sync", "port-forward"]
        )
    )
    wait_until(lambda: find_records(shared_daemon, event="exit", pod_id=pod.id, exit_code=4))
    assert find_records(shared_daemon, event="connect", pod_id=pod.id, port=81)


def test_execs_work_on_a_full_root_and_are_recorded(daemon, request):
    daemon = daemon(start=False)
    daemon.root.mkdir()
    syscalls.mount("tmpfs", daemon.root, "tmpfs", data="size=32m")
    request.addfinalizer(lambda: unmount(daemon.root))
    cri = daemon.start().cri
    cri.pull_image()
    container = cri.start_container(pod := cri.run_default_pod())
    with suppress(OSError):
        (daemon.root / "filler").write_bytes(bytes(32 << 20))
    for _ in range(14):
        streams.start_exec(cri, container, "exit 3").wait_for_result()
    assert (daemon.state / "audit.backlog").exists()
    (daemon.root / "filler").unlink()
    wait_until(lambda: len(find_records(daemon, event="end", exit_code=3)) == 14)
    cri.remove_pod(pod)


@pytest.mark.slow
def test_kubelet_reports_denials_while_probes_pass(daemon):
    daemon = daemon(
        toml="""[admission]
        deny = ["exec", "privileged"]
        allowed_host_paths = []
        exempt_namespaces = ["kube-system"]"""
    )

    def build_pod(name, namespace="default", volumes=(), **container):
        main = {"name": "main", "image": daemon.cri.image, "command": ["sleep", "1000"]}
        spec = {"containers": [main | container], "volumes": volumes}
        metadata = {"name": name, "namespace": namespace}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def build_sub_path_pod(name, volume, **container_fields):
        mounts = [{"name": "v", "mountPath": "/v", "subPath": "etc"}]
        return build_pod(
            name, volumes=[{"name": "v"} | volume], volumeMounts=mounts, **container_fields
        )

    manifests = Path(tempfile.mkdtemp(dir=daemon.directory))
    static = build_pod("static", securityContext={"privileged": True})
    (manifests / "static.json").write_text(json.dumps(static))
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 1}
    with Cluster(daemon, kubelet_config={"staticPodPath": str(manifests)}) as cluster:
        cluster.apply_objects(
            build_sub_path_pod("probed", {"emptyDir": {}}, readinessProbe=probe),
            build_sub_path_pod("host-root", {"hostPath": {"path": "/"}}),
            build_pod("exempt", "kube-system"),
        )
        for text in ("running privileged is denied on this node", "rule allowed_host_paths"):
            cluster.wait_until(lambda text=text: text in cluster.run_kubectl("get", "events"), text)
        cluster.run_kubectl("wait", "--for=condition=Ready", "--timeout=90s", "pod/probed")
        denied = subprocess.run(
            cluster.build_kubectl_command("exec", "probed", "--", "true"), capture_output=True
        )
        assert denied.returncode
        assert b"exec is denied on this node" in denied.stderr
        exempt = ("--namespace=kube-system", "pod/exempt")
        cluster.run_kubectl("wait", "--for=condition=Ready", "--timeout=90s", *exempt)
        assert cluster.run_kubectl("exec", *exempt, "--", "echo", "hello").strip() == "hello"
    assert find_records(daemon, event="end", pod="exempt", command=["echo"], exit_code=0)
    assert {record["pod"] for record in find_records(daemon, rule="allowed_host_paths")} == {
        "host-root"
    }
