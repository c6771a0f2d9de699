"""`containers.max_writable_bytes`. On a kernel without quotas, run it with conformance/guest."""

import json
import os
import re
import signal
from pathlib import Path

import grpc
import pytest

from conformance.differential.scenarios import USER_NAMESPACE
from cri_shim.linux import project_quota
from cri_shim.snapshots import overlay, writable_quota
from testing import node as test_node
from testing.assertions import assert_rpc_error
from testing.images import build_busybox_layer, build_layer, collect_executables
from testing.node import run_command, wait_until
from tests.cli_runner import run_cli

__all__ = ["run_cli"]

MIB = 1 << 20
ANNOTATION = "cri-shim/max-writable-bytes"
FORMAT_COMMANDS = {"ext4": ["mkfs.ext4", "-q", "-O", "quota,project"], "xfs": ["mkfs.xfs", "-q"]}
QUOTA_ERROR = re.compile("quota exceeded|No space left")  # ext4 and XFS


@pytest.fixture(params=FORMAT_COMMANDS)
def quota_directory(request, node):
    """The mount point of a new filesystem that enforces project quotas."""
    command = FORMAT_COMMANDS[request.param]
    if not test_node.find_executable(command[0]):
        pytest.skip(f"not on PATH: {command[0]}")
    directory = test_node.create_temporary_directory(request.param)
    disk_image = directory.with_suffix(".img")
    run_command("truncate", "--size=320M", disk_image)
    run_command(*command, disk_image)
    try:
        run_command("mount", "-o", "loop,prjquota", disk_image, directory)
    except RuntimeError as error:
        pytest.skip(f"this kernel has no project quotas on {request.param}: {error}")
    yield directory
    run_command("umount", "--lazy", directory)
    disk_image.unlink()


def write_file(cri, container, path, mebibytes):
    """Write `path` in `container`, and return whether the quota allowed that."""
    command = ["dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={mebibytes}"]
    response = cri.ExecSync(container_id=container, cmd=command)
    assert not response.exit_code or QUOTA_ERROR.search(response.stderr.decode()), response
    return not response.exit_code


def get_used_mebibytes(cri, container):
    return cri.ContainerStats(container_id=container).stats.writable_layer.used_bytes.value // MIB


@pytest.mark.slow
def test_quota_limits_each_container_alone(quota_directory, daemon, registry, run_cli):
    toml = f"containers.max_writable_bytes = {8 * MIB}\nstats.disk_interval = 0.1"
    toml += '\nhandlers.crun.runtime = "crun"'
    shim = daemon(toml=toml, start=False)
    shim.root = quota_directory / "root"
    cri = shim.start().cri
    tools = build_layer(collect_executables("chattr") | {"data/seed": "seed", "lower": None})
    image = registry.push_image("quota", [build_busybox_layer(), tools], Volumes={"/data": {}})
    cri.pull_image(image)
    unconfined = {"security_context": {"seccomp": None}}
    raising_pod = cri.run_host_network_pod(annotations={ANNOTATION: "1Gi"})
    first = cri.start_container(raising_pod, image=image, linux=unconfined)
    lowering_pod = cri.run_host_network_pod(annotations={ANNOTATION: "4Mi"}, handler="crun")
    second = cri.start_container(lowering_pod, image=image)

    # The writable layer and the volume share one limit, which an annotation cannot raise.
    assert write_file(cri, first, "/file", 5)
    assert write_file(cri, first, "/data/small", 2)
    assert not write_file(cri, first, "/data/file", 2)
    assert not write_file(cri, first, "/other", 2)
    assert write_file(cri, second, "/file", 3)
    assert not write_file(cri, second, "/other", 2)

    for container in (first, second):
        script = """rm /other /data/file; for path in /file /lower /data; do
            chattr -p 0 $path && echo changed; chattr -P $path && echo changed; done; true"""
        assert cri.exec_shell(container, script) == ""
        assert not write_file(cri, container, "/lower/file", 2)
        cri.exec_shell(container, "rm -f /lower/file /data/small")

    # A directory walk would not find a file that is deleted but open.
    cri.exec_shell(first, "exec 3</file; rm /file; sleep 86400 >/dev/null 2>&1 &")
    shim.kill()
    shim.start()
    wait_until(lambda: get_used_mebibytes(cri, first) == 5, "the usage from the quota")
    usage = json.loads(run_cli("df", "--json", "--socket", shim.socket))
    assert {item["id"]: item["writable_bytes"] // MIB for item in usage["containers"]}[first] == 5

    bundles = shim.root / "containers"
    project_id = project_quota.get_project_id(bundles / first / "upper")
    cri.remove_pod(raising_pod)
    wait_until(lambda: project_quota.read_usage(bundles, project_id) == (0, 0), "a free project")
    third = cri.start_container(cri.run_default_pod(**USER_NAMESPACE), image=image)
    assert project_quota.get_project_id(bundles / third / "upper") == project_id
    assert cri.exec_shell(third, "chattr -p 0 /lower && echo changed; cat /data/seed") == "seed"
    assert write_file(cri, third, "/lower/file", 7)
    assert not write_file(cri, third, "/data/file", 2)


@pytest.mark.slow
def test_root_cannot_exceed_the_limit_through_the_overlay(quota_directory):
    bundle_directory = quota_directory / "bundle"
    layer_directory = quota_directory / "layer"
    for directory in (bundle_directory, layer_directory):
        directory.mkdir()
    writable_quota.create_quota(bundle_directory, 4 * MIB)
    mounter = overlay.OverlayMounter(bundle_directory, (0, 0), None, "")
    rootfs = mounter.mount_rootfs([layer_directory], volatile=False)
    (bundle_directory / "volumes/file").write_bytes(bytes(2 * MIB))
    (rootfs / "small").write_bytes(bytes(MIB))
    with pytest.raises(OSError, match=QUOTA_ERROR):
        (rootfs / "large").write_bytes(bytes(2 * MIB))
    assert 3 * MIB <= writable_quota.read_usage(bundle_directory).size <= 4 * MIB
    (layer_directory / "outside").write_bytes(bytes(8 * MIB))
    overlay.remove_bundle(bundle_directory)


@pytest.mark.slow
def test_files_from_a_checkpoint_are_charged(quota_directory):
    bundle_directory = quota_directory / "bundle"
    (upper_directory := bundle_directory / "upper").mkdir(parents=True)
    (upper_directory / "file").write_bytes(bytes(MIB))
    (upper_directory / "opaque").mkdir()
    os.setxattr(upper_directory / "opaque", "trusted.overlay.opaque", b"y")
    run_command("mknod", upper_directory / "whiteout", "c", "0", "0")
    assert writable_quota.read_usage(bundle_directory) is None
    writable_quota.create_quota(bundle_directory, 2 * MIB)
    usage = writable_quota.read_usage(bundle_directory)
    assert (usage.size // MIB, usage.inode_count) == (1, 6)
    assert os.getxattr(upper_directory / "opaque", "trusted.overlay.opaque") == b"y"
    assert (upper_directory / "whiteout").is_char_device()
    assert sorted(os.listdir(bundle_directory)) == ["upper", "volumes", "work"]


@pytest.mark.slow
def test_project_of_the_whole_root_directory_is_not_a_containers(quota_directory):
    project_quota.set_project_id(quota_directory, 7)
    (quota_directory / "bundle/work").mkdir(parents=True)
    assert writable_quota.read_usage(quota_directory / "bundle") is None


def test_node_without_project_quotas_rejects_a_limit(node, daemon):
    if project_quota.is_enforced(Path(node)):
        pytest.skip("the node's filesystem enforces project quotas")
    toml = f"containers.max_writable_bytes = {MIB}"
    shim = daemon(toml=toml, start=False)
    with pytest.raises(RuntimeError, match=r"max_writable_bytes.*prjquota"):
        shim.start()
    shim.toml = ""
    shim.start()
    shim.config.write_text(toml)
    os.kill(shim.pid, signal.SIGHUP)
    wait_until(lambda: re.search("reload failed.*prjquota|prjquota.*reload failed", shim.log))
    with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "prjquota"):
        shim.cri.run_default_pod(annotations={ANNOTATION: "1Mi"})
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT, ANNOTATION):
        shim.cri.run_default_pod(annotations={ANNOTATION: "large"})
