"""One boot of `conformance/power`: verify recovery, then run a workload until the power cut."""

import fcntl
import json
import os
import random
import struct
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cri_shim.api import admin_pb2 as admin
from cri_shim.api import cri_pb2 as api
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.linux.filesystem import closing_fd
from testing import node
from testing.client import Client
from testing.registry import Registry
from testing.runtimes import CriShim

LAZY_PREFIX = "lazy-"
_CNI_STATE_DIRECTORY = Path("/var/lib/cni")
_REGISTRY_PORT = 5000
_EXT4_IOC_SHUTDOWN = 0x8004587D
_EXT4_GOING_FLAGS_NOLOGFLUSH = 2
_MAX_WORKLOAD_SECONDS = node.DEFAULT_TIMEOUT / 50


class BootCycle:
    """The checks and workloads of one boot.

    `shared_directory` persists across power cuts. It has a marker file for each acknowledged pull,
    or for a lazy image, each completed one.
    """

    def __init__(self, shared_directory: Path, daemon: CriShim) -> None:
        self._shared_directory = shared_directory
        self._daemon = daemon
        self._image_names = sorted(path.stem for path in shared_directory.glob("*.sums"))
        self.is_power_cut = False
        self.first_pull_done = {is_lazy: threading.Event() for is_lazy in (False, True)}

    @property
    def _cri(self) -> Client:
        return self._daemon.cri

    def verify_recovery(self) -> str:
        """Assert that pods, addresses and images have recovered, and return a summary."""
        cri = self._cri
        pods = cri.ListPodSandbox().items
        containers = cri.ListContainers().containers
        assert all(pod.state == api.SANDBOX_NOTREADY for pod in pods), pods
        assert all(container.state == api.CONTAINER_EXITED for container in containers), containers
        for pod in pods:
            cri.remove_pod(pod.id)
        node.wait_until(lambda: not _list_leases(), "every address to be released")
        for subdirectory in ("pods", "containers"):
            _wait_until_empty(self._daemon.root / subdirectory)
        present = [
            name for name in self._image_names if cri.ImageStatus(image={"image": name}).image.id
        ]
        lost = {marker.stem for marker in self._shared_directory.glob("*.pulled")} - set(present)
        assert not lost, f"images missing after an acknowledged pull: {lost}"
        self._verify_image_contents(present)
        return f"{len(present)} images intact, {len(pods)} pods not ready, no address held"

    def _verify_image_contents(self, names: list[str]) -> None:
        cri = self._cri
        if not cri.ImageStatus(image={"image": cri.image}).image.id:
            cri.pull_image()
        checksums = "".join((self._shared_directory / f"{name}.sums").read_text() for name in names)
        mounts = [
            {"container_path": f"/images/{name}", "image": {"image": name}, "readonly": True}
            for name in names
        ]
        pod = cri.run_host_network_pod()
        script = 'printf %s "$0" | sha256sum -cs' if names else "true"
        cri.run_and_get_output(pod, ["sh", "-c", script, checksums], mounts=mounts)

    def churn_images(self, rng: random.Random, *, is_lazy: bool = False) -> None:
        """Remove an image that `rng` selects, lazy if `is_lazy`, and usually pull it again."""
        name = rng.choice([x for x in self._image_names if x.startswith(LAZY_PREFIX) == is_lazy])
        marker = self._shared_directory / f"{name}.pulled"
        marker.unlink(missing_ok=True)
        self._cri.RemoveImage(image={"image": name})
        if rng.random() < 0.8:
            self._cri.pull_image(name)
            if is_lazy:
                node.wait_until(lambda: not self._is_downloading(name), f"{name} to complete")
            if not self.is_power_cut:
                marker.touch()
                self.first_pull_done[is_lazy].set()

    def _is_downloading(self, name: str) -> bool:
        stub = AdminStub(self._cri.channel)  # type: ignore[no-untyped-call]
        return any(name in pull.image for pull in stub.ListPulls(admin.ListPullsRequest()).pulls)

    def churn_pods(self, rng: random.Random) -> None:
        """Run a pod with one container, and usually remove it, as `rng` selects."""
        pod = self._cri.run_default_pod()
        self._cri.start_container(pod, "echo written >/file; exec sleep 1000")
        if rng.random() < 0.7:
            self._cri.remove_pod(pod)

    def repeat_in_background(self, operation: Callable[[random.Random], None], seed: str) -> None:
        """Repeat `operation` in a thread, with a generator seeded by `seed`, until it fails."""

        def repeat_operation(rng: random.Random) -> None:
            try:
                while True:
                    operation(rng)
            except Exception:
                if not self.is_power_cut:
                    traceback.print_exc()
                    (self._shared_directory / "result").unlink(missing_ok=True)

        threading.Thread(target=repeat_operation, args=[random.Random(seed)], daemon=True).start()


def _wait_until_empty(directory: Path) -> None:
    node.wait_until(lambda: not os.listdir(directory), f"{directory} to empty")


def _list_leases() -> list[Path]:
    """host-local does not sync a lease, and no DEL can find one whose owner the cut erased."""
    return [
        path
        for path in _CNI_STATE_DIRECTORY.glob("networks/*/10.*")
        if path.read_bytes().strip(b"\0")
    ]


def _mount_disk(image: str) -> Path:
    """Mount the disk `image`, change the boot id, and return the mount point."""
    (boot_id := node.create_temporary_directory("boot") / "id").write_text(f"{uuid.uuid4()}\n")
    node.run_command("mount", "--bind", boot_id, "/proc/sys/kernel/random/boot_id")
    disk = node.create_temporary_directory("disk")
    node.run_command("mount", "-o", "loop", image, disk)
    (disk / "cni").mkdir(exist_ok=True)
    node.run_command("mount", "--bind", disk / "cni", _CNI_STATE_DIRECTORY)
    return disk


def _create_daemon(disk: Path, registry: str, network: str) -> CriShim:
    daemon = CriShim(registry, runtime="crun", network=network, toml='pull.lazy_registries = ["*"]')
    daemon.root = disk / "root"
    # Firewall rules do not persist across boots, and take seconds under emulation.
    (file,) = daemon.cni_conf_dir.iterdir()
    config_list = json.loads(file.read_bytes())
    file.write_text(
        json.dumps(config_list | {"plugins": [config_list["plugins"][0] | {"ipMasq": False}]})
    )
    return daemon


def shut_down_filesystem(directory: Path) -> None:
    """Stop the ext4 filesystem at `directory` without a flush, as a power cut would."""
    with closing_fd(os.open(directory, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, _EXT4_IOC_SHUTDOWN, struct.pack("I", _EXT4_GOING_FLAGS_NOLOGFLUSH))


def main() -> None:
    """Run one boot. The arguments are the shared directory, network, seed and disk image."""
    shared_path, network, seed, image = sys.argv[1:]
    shared_directory = Path(shared_path)
    disk = _mount_disk(image) if image else Path(os.environ["CRI_NODE"])
    registry = Registry(_REGISTRY_PORT, with_fixture_images=False)
    registry.storage_directory = shared_directory / "store"
    daemon = _create_daemon(disk, registry.address, network)
    boot = BootCycle(shared_directory, daemon)
    with registry:
        try:
            daemon.start()
            (shared_directory / "result").write_text(boot.verify_recovery())
        finally:
            print(daemon.log[-4000:])
        if not seed:
            return
        boot.repeat_in_background(boot.churn_images, seed)
        boot.repeat_in_background(partial(boot.churn_images, is_lazy=True), seed)
        boot.repeat_in_background(boot.churn_pods, seed)
        # The first pull is mostly worker start-up, so the random delay begins after it.
        for is_lazy in (False, True)[: random.Random(f"lazy {seed}").randint(1, 2)]:
            boot.first_pull_done[is_lazy].wait(node.DEFAULT_TIMEOUT)
        time.sleep(random.Random(seed).random() * _MAX_WORKLOAD_SECONDS)
        boot.is_power_cut = True
        if image:
            shut_down_filesystem(disk)
            os._exit(0)
        Path("/proc/sysrq-trigger").write_text("b")  # immediate reset, on which QEMU exits


if __name__ == "__main__":
    main()
