"""Pulls through the daemon's socket, and the commands that go with them."""

import json
import os
import pickle
import platform
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import grpc
import pytest

from cri_shim.cgroups.hierarchy import CGROUP_ROOT
from cri_shim.images import worker_protocol
from cri_shim.linux.interpreter import build_python_command
from testing.assertions import assert_rpc_error
from testing.images import ARCHITECTURE, build_busybox_layer, build_layer
from testing.node import DEFAULT_TIMEOUT, find_free_port, run_command, wait_until
from testing.processes import get_process, list_processes

CRI_SHIM = Path(sys.executable).with_name("cri-shim")


def read_peak_memory(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def list_worker_pids(daemon):
    return [
        process.pid
        for process in list_processes()
        if process.parent_pid == daemon.pid and "images.worker" in process.command
    ]


def push_blocked_image(daemon, fake_registry):
    """Return an image's name, and an event until which its download stops halfway."""
    (daemon.hosts_dir / fake_registry.address).mkdir()  # or the default mirror would be asked
    name = fake_registry.push_image("blocked", build_layer({"f": os.urandom(4 << 20)}))
    unblock = threading.Event()

    def block_halfway(request):
        def send(body):
            for offset in range(0, len(body), 1 << 16):
                request.wfile.write(body[offset : offset + (1 << 16)])
                if offset >= 2 << 20:
                    unblock.wait(DEFAULT_TIMEOUT)

        if request.is_download_of(fake_registry.layers[0]):
            request.serve_content(send)

    fake_registry.fault_hook = block_halfway
    return name, unblock


def test_each_runtime_class_runs_its_own_image(daemon, registry):
    other_architecture = {"x86_64": "386", "aarch64": "arm"}[platform.machine()]
    cri = daemon(
        toml=f'handlers.old = {{runtime = "runc", platform = "linux/{other_architecture}"}}'
    ).cri
    entries = [
        registry.push_image_manifest(
            f"classes:{architecture}",
            [build_busybox_layer(), build_layer({"which": architecture})],
            architecture=architecture,
        )
        for architecture in (other_architecture, ARCHITECTURE)
    ]
    registry.push_index("classes", entries)
    name = f"{registry.address}/classes"
    ids = {
        cri.PullImage(image={"image": name, "runtime_handler": handler}).image_ref
        for handler in ("old", "")
    }
    assert len(ids) == 2
    output = [
        cri.run_and_get_output(cri.run_default_pod(handler=handler), "cat /which", image=name)
        for handler in ("old", "")
    ]
    assert [text.strip() for text in output] == [other_architecture, ARCHITECTURE]


def test_pulls_command_lists_running_and_queued_pulls(daemon, fake_registry):
    node = daemon(toml="pull.max_concurrent = 1")
    queued_name = fake_registry.push_image("queued", build_layer({"f": "data"}))
    name, unblock = push_blocked_image(node, fake_registry)

    def list_pulls():
        return json.loads(run_command(CRI_SHIM, "pulls", "--socket", node.socket, "--json"))

    with ThreadPoolExecutor() as threads:
        first = threads.submit(node.cri.pull_image, name)
        wait_until(lambda: any(pull["bytes"] >= 1 << 20 for pull in list_pulls()), "some bytes")
        second = threads.submit(node.cri.pull_image, queued_name)
        wait_until(
            lambda: [pull["stage"] for pull in list_pulls()][1:] == ["queued"], "the queued pull"
        )
        running, queued = list_pulls()
        table = run_command(CRI_SHIM, "pulls", "--socket", node.socket)
        unblock.set()
        assert first.result() != second.result()
    assert (running["image"], running["stage"], queued["stage"]) == (name, "downloading", "queued")
    assert running["bytes"] < running["total_bytes"] == fake_registry.layers[0]["size"]
    assert running["endpoint"] == f"{fake_registry.url}/v2"
    assert all(
        word in table for word in (running["endpoint"], name, "downloading", "queued", "4.2 MB")
    )
    assert list_pulls() == []


def test_import_command_reads_a_pipe(shared_daemon, cri, registry, tmp_path):
    source = registry.push_image(
        "to-save", [build_busybox_layer(), build_layer({"note": "imported"})]
    )
    copy = ["skopeo", "--insecure-policy", "copy", "--src-tls-verify=false", f"docker://{source}"]
    run_command(*copy, f"docker-archive:{tmp_path}/saved")
    command = [
        CRI_SHIM,
        "import",
        "--socket",
        shared_daemon.socket,
        "--name",
        "piped:1",
        "--pin",
        "-",
    ]
    output = subprocess.check_output(command, input=(tmp_path / "saved").read_bytes()).decode()
    image = cri.ImageStatus(image={"image": "piped:1"}).image
    assert (output.split(), image.pinned) == ([image.id, "docker.io/library/piped:1"], True)
    assert (
        cri.run_and_get_output(cri.run_default_pod(), "cat /note", image="piped:1").strip()
        == "imported"
    )
    failed = subprocess.run(command, input=b"junk" * 999, capture_output=True)
    assert (failed.returncode, b"tar archive" in failed.stderr) == (1, True)


def test_deadline_and_daemon_exit_terminate_workers(daemon, fake_registry):
    node = daemon(pull=False, toml="pull.idle_seconds = 600")
    name, unblock = push_blocked_image(node, fake_registry)
    layers = node.root / "images/layers"
    with assert_rpc_error(grpc.StatusCode.DEADLINE_EXCEEDED):
        node.cri.pull_image(name, deadline=1)
    wait_until(lambda: not os.listdir(layers), "the clean-up")
    with ThreadPoolExecutor() as threads:
        threads.submit(node.cri.pull_image, name)
        wait_until(lambda: list(layers.glob("*/fs/f")), "half a layer")
        [worker] = list_worker_pids(node)
        node.kill()
        wait_until(lambda: not get_process(worker), "the worker's exit", DEFAULT_TIMEOUT / 2)
    unblock.set()
    node.start()
    wait_until(lambda: not os.listdir(layers), "garbage collection")
    assert not node.cri.ListImages().images
    assert node.cri.pull_image(name)


def test_next_daemon_removes_the_cgroups_of_a_pull(daemon, fake_registry):
    node = daemon(pull=False, toml='cgroup_driver = "cgroupfs"\npull.cgroup = "/killed/pulls"')
    name, unblock = push_blocked_image(node, fake_registry)

    def list_cgroups():
        return [*CGROUP_ROOT.glob("killed"), *CGROUP_ROOT.glob("*/killed")]

    with ThreadPoolExecutor() as threads:
        threads.submit(node.cri.pull_image, name)
        wait_until(lambda: fake_registry.list_downloads(fake_registry.layers[0]), "the download")
        [worker] = list_worker_pids(node)
        node.kill()
        wait_until(lambda: not get_process(worker), "the worker's exit")
    unblock.set()
    assert list_cgroups()
    node.start()
    assert (list_cgroups(), os.listdir(node.state / "pull-cgroups")) == ([], [])


@pytest.mark.slow
def test_nested_indexes_are_not_all_held_in_memory(daemon, fake_registry):
    node = daemon(pull=False)
    (node.hosts_dir / fake_registry.address).mkdir()  # or the default mirror would be asked
    name = fake_registry.push_image("x", build_layer({"f": "data"}))
    descriptor = fake_registry.descriptor
    for _ in range(20):
        descriptor = fake_registry.add_manifest("x", {"manifests": [descriptor] * 20_000})

    before = read_peak_memory(node)
    assert node.cri.pull_image(name)
    assert read_peak_memory(node) - before < 50 << 20


@pytest.mark.parametrize("sent_length", [-1, None])
def test_worker_exits_cleanly_when_the_daemon_disconnects(sent_length):
    parent_end, child_end = socket.socketpair()
    with parent_end:
        parent_end.sendall(pickle.dumps(worker_protocol.FixupJob([], ""))[:sent_length])
    with child_end:
        command = build_python_command("cri_shim.images.worker.main", *sys.path)
        result = subprocess.run(command, stdin=child_end, stdout=child_end, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_https_pull_follows_a_redirect_to_a_signed_url(daemon, start_fake_registry, server_tls):
    context, pem = server_tls
    node = daemon(pull=False, env={"SSL_CERT_FILE": str(pem)})
    registry = start_fake_registry(tls=context)
    storage = start_fake_registry(tls=context)
    (node.hosts_dir / registry.address).mkdir()  # or the default mirror would be asked
    name = registry.push_image("x", build_layer({"f": "data"}))
    storage.content = registry.content
    signed = "?Signature=a%2Fb%3D&Expires=1"

    def redirect_blobs(request):
        if "/blobs/" in request.route:
            request.send_reply(
                307, b"moved", {"Location": f"//{storage.address}{request.route}{signed}"}
            )

    def send_without_length(request):
        data = storage.content[request.route.removeprefix("/v2/")]
        request.send_reply(200, data, {"Content-Length": None}, request.wfile.write)

    registry.fault_hook = redirect_blobs
    storage.fault_hook = send_without_length
    assert node.cri.pull_image(name)
    assert [path.endswith(signed) for _, path, _ in storage.requests] == [True, True]


def test_the_daemon_loads_no_worker_code(cri, shared_daemon):
    maps = Path(f"/proc/{shared_daemon.pid}/maps").read_text()
    assert not [name for name in ("isal/", "zstd/", "cryptography/") if name in maps]


def test_failed_pulls_do_not_leak_memory(daemon, fake_registry):
    node = daemon(pull=False)
    (node.hosts_dir / fake_registry.address).mkdir()  # or the default mirror would be asked
    name = fake_registry.push_image("x", build_layer({"f": "data"}), Env=["a="] * 300_000)

    def measure_peak_after(pull_count):
        for _ in range(pull_count):
            with assert_rpc_error(grpc.StatusCode.UNKNOWN, "the limit is"):
                node.cri.pull_image(name)
        return read_peak_memory(node)

    first = measure_peak_after(1)
    assert measure_peak_after(5) - first < 20 << 20


def test_metrics_count_fallbacks_by_endpoint(daemon, fake_registry, start_fake_registry):
    address = f"127.0.0.1:{find_free_port()}"
    node = daemon(pull=False, toml=f'metrics.address = "{address}"')
    mirror = start_fake_registry()
    (hosts_directory := node.hosts_dir / fake_registry.address).mkdir()
    (hosts_directory / "hosts.toml").write_text(f'[host."{mirror.url}"]')
    node.cri.pull_image(fake_registry.push_image("x", build_layer({"f": "data"})))
    with urlopen(f"http://{address}/metrics", timeout=DEFAULT_TIMEOUT) as response:
        metrics = response.read().decode()
    labels = f'endpoint="{mirror.url}/v2",registry="{fake_registry.address}"'
    # The tag, the manifest, the config and the layer.
    assert f"cri_shim_pull_fallbacks_total{{{labels}}} 4.0" in metrics
    assert "pull fallback" in node.log
