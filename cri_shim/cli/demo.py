"""`cri-shim demo`: run one pod from this machine's busybox, without a registry."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click
import grpc

from cri_shim.api import admin_pb2 as admin
from cri_shim.api import cri_pb2 as cri
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.api.cri_pb2_grpc import ImageServiceStub, RuntimeServiceStub
from cri_shim.cli.connection import connect_to_daemon, is_daemon_serving, socket_option, wait_until
from cri_shim.registry import platforms

DEMO_IMAGE = "localhost/cri-shim-demo:latest"
_SCRIPT = 'echo "Hello from $(busybox hostname), as process $$ on Linux $(busybox uname -r)"'


def build_busybox_archive() -> bytes:
    """Return a `docker save` archive of `DEMO_IMAGE`, with this machine's busybox."""
    layer = _build_tar(_read_busybox_files())
    config = {
        "os": "linux",
        "architecture": platforms.get_handler_platform("").architecture,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"], "RepoTags": [DEMO_IMAGE]}]
    documents = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    return _build_tar(
        {"layer.tar": layer} | {name: text.encode() for name, text in documents.items()}
    )


def _read_busybox_files() -> dict[str, bytes]:
    """Return busybox and its shared libraries, by their paths in the image."""
    if not (executable := shutil.which("busybox")):
        raise click.ClickException("the demo pod needs busybox on PATH: apt install busybox-static")
    ldd_output = subprocess.run(["ldd", executable], capture_output=True, text=True).stdout
    paths = {"/bin/busybox": executable} | {path: path for path in re.findall(r"/\S+", ldd_output)}
    return {name.lstrip("/"): Path(path).read_bytes() for name, path in paths.items()}


def _build_tar(files: Mapping[str, bytes]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            entry.mode = 0o755
            tar.addfile(entry, io.BytesIO(data))
    return archive.getvalue()


class DemoResult(NamedTuple):
    """The addresses, output and start-up time of the demo pod."""

    addresses: list[str]
    output: str
    startup_seconds: float
    """From the request for the pod until its container had started."""


def run_demo_pod(channel: grpc.Channel) -> DemoResult:
    """Import this machine's busybox through `channel`, run it in a pod, and remove both."""
    stubs: list[Any] = [RuntimeServiceStub, ImageServiceStub, AdminStub]
    runtime, images, admin_service = (stub(channel) for stub in stubs)
    with ExitStack() as cleanup:
        # /tmp may be private to the daemon's unit.
        directory = Path(tempfile.mkdtemp(dir="/var/tmp", prefix="cri-shim-demo-"))
        cleanup.callback(shutil.rmtree, directory)
        (archive := directory / "image.tar").write_bytes(build_busybox_archive())
        admin_service.ImportImages(admin.ImportImagesRequest(path=str(archive)))
        cleanup.callback(images.RemoveImage, cri.RemoveImageRequest(image={"image": DEMO_IMAGE}))

        config = _build_pod_config(directory)
        start_time = time.perf_counter()
        pod_id = runtime.RunPodSandbox(cri.RunPodSandboxRequest(config=config)).pod_sandbox_id
        cleanup.callback(
            runtime.RemovePodSandbox, cri.RemovePodSandboxRequest(pod_sandbox_id=pod_id)
        )
        container_id = _start_container(runtime, pod_id, config)
        start_seconds = time.perf_counter() - start_time

        output = _wait_for_output(runtime, container_id)
        status = runtime.PodSandboxStatus(cri.PodSandboxStatusRequest(pod_sandbox_id=pod_id)).status
        addresses = [status.network.ip, *(address.ip for address in status.network.additional_ips)]
        return DemoResult(addresses, output, start_seconds)


def _build_pod_config(log_directory: Path) -> cri.PodSandboxConfig:
    return cri.PodSandboxConfig(
        metadata={"name": "demo", "namespace": "cri-shim", "uid": str(uuid.uuid4())},
        hostname="demo",
        log_directory=str(log_directory),
        linux={"security_context": {"namespace_options": {"pid": cri.CONTAINER}}},
    )


def _start_container(runtime: Any, pod_id: str, pod_config: cri.PodSandboxConfig) -> str:
    security = cri.LinuxContainerSecurityContext(
        namespace_options=pod_config.linux.security_context.namespace_options,
        seccomp={"profile_type": cri.SecurityProfile.RuntimeDefault},
    )
    config = cri.ContainerConfig(
        metadata={"name": "hello"},
        image={"image": DEMO_IMAGE},
        command=["busybox", "sh", "-c", _SCRIPT],
        log_path="hello.log",
        linux={"security_context": security},
    )
    request = cri.CreateContainerRequest(
        pod_sandbox_id=pod_id, config=config, sandbox_config=pod_config
    )
    container_id: str = runtime.CreateContainer(request).container_id
    runtime.StartContainer(cri.StartContainerRequest(container_id=container_id))
    return container_id


def _wait_for_output(runtime: Any, container_id: str) -> str:
    request = cri.ContainerStatusRequest(container_id=container_id)
    wait_until(lambda: runtime.ContainerStatus(request).status.finished_at, "the demo pod to exit")
    status = runtime.ContainerStatus(request).status
    records = Path(status.log_path).read_text(errors="replace").splitlines()
    output = "\n".join(record.split(" ", 3)[3] for record in records)
    if status.exit_code:
        raise click.ClickException(f"the demo pod exited with {status.exit_code}: {output}")
    return output


@click.command("demo")
@socket_option
@click.option("--wait", is_flag=True, help="Wait for a daemon that is still starting.")
def command(socket: Path, wait: bool) -> None:
    """Run one pod from this machine's busybox, and show how to use the socket."""
    if wait:
        wait_until(lambda: is_daemon_serving(socket), f"a daemon at {socket}")
    with connect_to_daemon(socket) as channel:
        result = run_demo_pod(channel)
    endpoint = f"unix://{socket.absolute()}"
    click.secho("\ncri-shim ran a pod.", bold=True)
    click.echo(f"  address   {', '.join(result.addresses)}")
    click.echo(f"  output    {result.output}")
    click.echo(f"  started   in {result.startup_seconds * 1000:.0f} ms")
    click.secho("\nTo use it:", bold=True)
    click.echo(f"  crictl --runtime-endpoint {endpoint} pods")
    click.echo(f"  kubelet --container-runtime-endpoint {endpoint} ...\n")
