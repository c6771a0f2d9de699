"""Lazy images whose download a test controls, and ways to observe it."""

import hashlib
import os
import random
from dataclasses import dataclass
from functools import cache

import pytest

from cri_shim.api import admin_pb2 as admin
from cri_shim.api.admin_pb2_grpc import AdminStub
from cri_shim.snapshots.erofs_mount import probe_kernel
from testing import chunked_layers, images, node
from testing.processes import list_processes
from testing.registry_proxy import RegistryProxy

LAZY_TOML = '[pull]\nlazy_registries = ["*"]\n'
FILE_BYTES = 2_500_000


def require_lazy_kernel():
    """Skip the test unless this kernel supports lazy layers."""
    if cause := probe_kernel(node.create_temporary_directory("probe") / "layer"):
        pytest.skip(cause)


@cache
def get_base_layer():
    """Return busybox as a layer that is never lazy."""
    return chunked_layers.compress_layer(images.build_busybox_layer())


@dataclass
class LazyImage:
    """busybox, and a lazy layer with the incompressible files /first, /second and /third."""

    proxy: RegistryProxy
    repository: str
    files: dict[str, bytes]
    layer: chunked_layers.Layer
    manifest: dict

    @classmethod
    def push(cls, proxy, layer_format=chunked_layers.ZSTD_CHUNKED, extra_files=None, **options):
        """Push a new image through `proxy`. `options` are those of `convert_layer`."""
        repository = f"lazy/{os.urandom(6).hex()}"
        generator = random.Random(repository)
        files = {name: generator.randbytes(FILE_BYTES) for name in ("first", "second", "third")}
        archive = images.build_layer(files | (extra_files or {}))
        layer = chunked_layers.convert_layer(archive, layer_format, **options)
        layers = [get_base_layer(), layer]
        manifest = chunked_layers.push_layers(proxy.registry, repository, layers)
        return cls(proxy, repository, files, layer, manifest)

    @property
    def name(self):
        return f"{self.proxy.address}/{self.repository}:latest"

    @property
    def blob_digest(self):
        return images.compute_digest(self.layer.blob)

    def locate_file(self, name):
        """Return a range of the blob in the middle of the file `name`."""
        middle = list(self.files).index(name) * FILE_BYTES + FILE_BYTES // 2
        return range(middle, middle + 100)

    def withhold_file(self, name):
        """Make the registry fail to send the middle of the file `name`."""
        self.proxy.withheld_ranges[self.blob_digest] = self.locate_file(name)

    def release_files(self):
        """Undo `withhold_file`."""
        self.proxy.withheld_ranges.pop(self.blob_digest)

    def format_checksum(self, name):
        """Return the line that `sha256sum` prints for the file `name`."""
        return f"{hashlib.sha256(self.files[name]).hexdigest()}  /{name}\n"


def list_pulls(cri):
    """Return the pulls of the daemon behind `cri`."""
    return AdminStub(cri.channel).ListPulls(admin.ListPullsRequest()).pulls


def list_fetcher_pids():
    """Return the pids of the node's span fetchers."""
    return [process.pid for process in list_processes() if ".span_main" in process.command]


def wait_for_completion(cri):
    """Wait until the daemon behind `cri` has no download and no fetcher."""
    node.wait_until(lambda: not list_pulls(cri) and not list_fetcher_pids(), "the download to end")


def wait_for_blocked_read(cri, container):
    """Wait until the process of `container` waits for a span."""
    path = f"/proc/{cri.get_container_pid(container)}/wchan"

    def is_blocked():
        with open(path) as file:
            return "fanotify" in file.read()

    node.wait_until(is_blocked, "a read to wait for its span")


def read_checksum(cri, image, name):
    """Return the output of `sha256sum` for the file `name` of `image`, in a container of `cri`."""
    pod = cri.run_host_network_pod()
    return cri.run_and_get_output(pod, ["sha256sum", f"/{name}"], image=image.name)


def start_blocked_reader(cri, image, name):
    """Return a container of `cri` that waits for the withheld file `name` of `image`."""
    pod = cri.run_host_network_pod()
    container = cri.start_container(pod, ["sha256sum", f"/{name}"], image=image.name)
    wait_for_blocked_read(cri, container)
    return container


def assert_reader_finishes(cri, container, image, name):
    """Assert that `container`, from `start_blocked_reader`, reads the file `name` of `image`."""
    assert cri.wait_for_exit(container).exit_code == 0, cri.read_logs(container)
    assert cri.read_logs(container) == image.format_checksum(name)
