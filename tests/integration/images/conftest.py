"""The image service in this process, with real workers and real overlay mounts."""

import asyncio
import os
import ssl
import tomllib
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.config.settings import Config
from cri_shim.errors import CriError
from cri_shim.images import writeback
from cri_shim.images.manager import ImageManager
from cri_shim.linux import mounts
from cri_shim.pods.state import RuntimeState
from cri_shim.pods.trash import Trash
from cri_shim.server.images import ImageService
from cri_shim.stats.disk_usage import DiskUsageCache
from cri_shim.store import Store
from cri_shim.util import tasks
from testing.node import DEFAULT_TIMEOUT, run_command
from testing.processes import list_processes
from tests.integration.images.fakes import FakeRegistry


class ImageServiceHarness:
    """An `ImageService` whose root, hosts and preload directories are below `directory`."""

    def __init__(self, directory, exit_stack):
        self.directory = directory
        self._exit_stack = exit_stack
        self.root = directory / "root"
        self.hosts_dir = directory / "hosts"
        self.root.mkdir()
        self.apply_config("")

    def apply_config(self, toml):
        settings = tomllib.loads(toml) | {"root": self.root, "hosts_dir": self.hosts_dir}
        settings["pull"] = {"preload_dir": self.directory / "preload"} | settings.get("pull", {})
        self.config = msgspec.convert(settings, Config, dec_hook=lambda _, value: Path(value))
        if hasattr(self, "images"):
            self.images.reconfigure(self.config)

    def write_hosts_toml(self, registry, toml):
        (self.hosts_dir / registry).mkdir(parents=True, exist_ok=True)
        (self.hosts_dir / registry / "hosts.toml").write_text(toml)

    async def open(self, *leases):
        self.store = Store(self.root)
        self.images = await ImageManager.open(self.config, self.store)
        disk_usage_cache = DiskUsageCache(self.config.stats)
        self.service = ImageService(
            self.images, RuntimeState(self.store, Trash(self.config.root)), disk_usage_cache
        )
        for lease in leases:
            self.images.restore_lease(lease)
        await self.images.start()

    async def close(self):
        await self.images.close()
        await tasks.wait_for_tasks(DEFAULT_TIMEOUT)
        self.store.close()

    async def restart(self, *leases):
        await self.close()
        await self.open(*leases)

    async def pull_image(self, name, handler="", annotations=None, **fields):
        image = {"image": name, "runtime_handler": handler, "annotations": annotations}
        return (await self.service.PullImage(api.PullImageRequest(image=image, **fields))).image_ref

    async def assert_pull_fails(self, name, **fields):
        """Assert that pulling `name` fails and stores no image. Return the error."""
        await self.collect_garbage()
        before = self.list_layer_directories(), await self.list_images()
        with pytest.raises(CriError) as raised:
            await self.pull_image(name, **fields)
        await self.collect_garbage()
        assert (self.list_layer_directories(), await self.list_images()) == before
        assert raised.value.code != "INTERNAL"
        assert name in str(raised.value)
        return raised.value

    async def collect_garbage(self):
        """Delete all unreferenced layers, including those retained from failed pulls."""
        self.images.puller.retained_layers.release_all_layers()
        await self.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)

    async def get_image_status(self, name, handler="", **spec):
        request = api.ImageStatusRequest(image={"image": name, "runtime_handler": handler} | spec)
        reply = await self.service.ImageStatus(request)
        return reply.image if reply.HasField("image") else None

    async def list_images(self, **spec):
        data = await self.service.ListImages(api.ListImagesRequest(filter={"image": spec}))
        return list(api.ListImagesResponse.FromString(data).images)

    async def remove_image(self, name, handler=""):
        request = api.RemoveImageRequest(image={"image": name, "runtime_handler": handler})
        await self.service.RemoveImage(request)
        await self.images.layer_store.wait_for_garbage_collection(DEFAULT_TIMEOUT)

    async def mount_image(self, name, handler=""):
        """Mount the image `name` as a container's root filesystem, and return the mount point."""
        lease = self.images.acquire_lease(name, handler)
        target = self.directory / os.urandom(4).hex()
        for subdirectory in ("upper", "work", "fs"):
            (target / subdirectory).mkdir(parents=True)
        lower = await self.images.activate_lease(lease)
        await asyncio.to_thread(mounts.mount_overlay, target / "fs", lower, target)
        self._exit_stack.callback(mounts.unmount, target / "fs")
        return target / "fs"

    async def pull_and_mount(self, name):
        await self.pull_image(name)
        return await self.mount_image(name)

    def list_layer_directories(self):
        return sorted(os.listdir(self.root / "images/layers"))

    @staticmethod
    def list_worker_pids():
        children = (process for process in list_processes() if process.parent_pid == os.getpid())
        return [child.pid for child in children if "images.worker" in child.command]

    @staticmethod
    async def wait_until(predicate):
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            while not (result := predicate()):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return result


@pytest.fixture
async def harness(node, tmp_path, monkeypatch):
    monkeypatch.setattr(writeback, "read_dirty_bytes", lambda: 0)  # it selects the sync call
    with ExitStack() as exit_stack:
        image_harness = ImageServiceHarness(tmp_path, exit_stack)
        await image_harness.open()
        yield image_harness
        await image_harness.close()


@pytest.fixture
def start_fake_registry():
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(FakeRegistry(*arguments, **options))


@pytest.fixture
def fake_registry(start_fake_registry):
    registry = start_fake_registry()
    registry.sends_digest_header = True
    return registry


@pytest.fixture
def server_tls(tmp_path):
    """A server's SSL context, and a PEM file with its self-signed certificate and its key."""
    key_path = tmp_path / "key"
    certificate_path = tmp_path / "crt"
    options = (
        "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1,DNS:registry.test"
    )
    run_command("openssl", "req", *options.split(), "-keyout", key_path, "-out", certificate_path)
    pem_path = tmp_path / "all.pem"
    pem_path.write_text(certificate_path.read_text() + key_path.read_text())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem_path)
    context.load_cert_chain(pem_path)
    return context, pem_path
