"""A real registry on loopback."""

import fcntl
import gzip
import json
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from compression import zstd
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import urllib3

from testing import fixture_images, images, node
from testing.images import compute_digest

OCI_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"
MANIFEST_MEDIA_TYPE = f"{OCI_MEDIA_TYPE_PREFIX}.manifest.v1+json"
SECCOMP_MEDIA_TYPE = "application/vnd.cncf.seccomp-profile.config.v1+json"
type Descriptor = dict[str, Any]


class Registry:
    """Debian's docker-registry, with its own storage directory. Use it as a context manager."""

    def __init__(
        self, port: int = 0, *, with_fixture_images: bool = True, tls: bool = False
    ) -> None:
        """Listen on `port`, or on a free port. With `tls`, serve only HTTPS."""
        self.port = port or node.find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.directory = node.create_temporary_directory("registry")
        self.storage_directory = self.directory / "store"
        if with_fixture_images:
            self.import_store(get_fixture_store())
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.certificate = self.directory / "certificate.pem"
        """With `tls`, the self-signed certificate that clients must trust."""
        self._tls_config = self._create_certificate() if tls else {}
        self._http = urllib3.PoolManager(ca_certs=str(self.certificate) if tls else None)

    def __enter__(self) -> Self:
        config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self.storage_directory)}},
            "http": {"addr": self.address, "tls": self._tls_config},
        }
        (self.directory / "config.yml").write_text(json.dumps(config))
        command = [
            node.require_executable("docker-registry"),
            "serve",
            f"{self.directory}/config.yml",
        ]
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        node.wait_until(
            lambda: node.is_port_listening(self.port), f"the registry on {self.address}"
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.directory)

    @property
    def pid(self) -> int:
        return self._process.pid

    def import_store(self, store: Path) -> None:
        """Add the images in `store`, another registry's storage directory."""
        shutil.copytree(store, self.storage_directory, dirs_exist_ok=True)

    def push_image(self, name: str, layers: Sequence[bytes], **config: Any) -> str:
        """Push the tar archives `layers` as `name` (REPOSITORY[:TAG]), and return the reference.

        `config` has the keywords of `push_image_manifest`, or image configuration fields such as
        Cmd.
        """
        self.push_image_manifest(name, layers, **config)
        return f"{self.address}/{name if ':' in name else f'{name}:latest'}"

    def push_image_manifest(
        self,
        name: str,
        layers: Sequence[bytes],
        *,
        compression: str = "gzip",
        architecture: str = images.ARCHITECTURE,
        **config: Any,
    ) -> Descriptor:
        """Push `layers` as `name`, and return the manifest's descriptor.

        `compression` is "gzip" or "zstd". `config` has fields of the image configuration.
        """
        repository = name.partition(":")[0]
        platform = {"architecture": architecture, "os": "linux"}
        image = platform | {
            "config": {"Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": ["sh"]} | config,
            "rootfs": {"type": "layers", "diff_ids": [compute_digest(tar) for tar in layers]},
        }
        media_type = f"{OCI_MEDIA_TYPE_PREFIX}.layer.v1.tar+{compression}"
        body = {
            "config": self.push_blob(
                repository, json.dumps(image).encode(), f"{OCI_MEDIA_TYPE_PREFIX}.config.v1+json"
            ),
            "layers": [
                self.push_blob(repository, _compress_layer(tar, compression), media_type)
                for tar in layers
            ],
        }
        return self.put_manifest(name, MANIFEST_MEDIA_TYPE, body) | {"platform": platform}

    def push_seccomp_profile(
        self, repository: str, profile: dict[str, Any] | bytes, **manifest_fields: Any
    ) -> str:
        """Push `profile` to `repository` as an artifact, and return its reference by digest.

        `manifest_fields` replace those of the manifest.
        """
        content = profile if isinstance(profile, bytes) else json.dumps(profile).encode()
        body = {
            "config": self.push_blob(repository, b"{}", SECCOMP_MEDIA_TYPE),
            "layers": [self.push_blob(repository, content, "application/json")],
        }
        descriptor = self.put_manifest(repository, MANIFEST_MEDIA_TYPE, body | manifest_fields)
        return f"{self.address}/{repository}@{descriptor['digest']}"

    def push_index(self, name: str, manifests: Sequence[Descriptor]) -> Descriptor:
        """Push an index of `manifests` as `name`, and return its descriptor."""
        return self.put_manifest(
            name, f"{OCI_MEDIA_TYPE_PREFIX}.index.v1+json", {"manifests": manifests}
        )

    def put_manifest(self, name: str, media_type: str, body: dict[str, Any]) -> Descriptor:
        """Upload the manifest `body` of `media_type` as `name`, and return its descriptor."""
        repository, _, tag = name.partition(":")
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type} | body).encode()
        url = f"{self.url}/v2/{repository}/manifests/{tag or 'latest'}"
        self._send_request("PUT", url, data, media_type)
        return {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)}

    def push_blob(self, repository: str, data: bytes, media_type: str) -> Descriptor:
        """Upload `data` to `repository`, and return a descriptor with `media_type`."""
        upload = self._send_request("POST", f"{self.url}/v2/{repository}/blobs/uploads/")
        self._send_request(
            "PUT", f"{upload.headers['Location']}&digest={compute_digest(data)}", data
        )
        return {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)}

    def _create_certificate(self) -> dict[str, str]:
        key = self.directory / "key.pem"
        node.run_command(
            *("openssl", "req", "-x509", "-nodes", "-days", "1", "-subj", "/CN=registry"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-addext", "subjectAltName=IP:127.0.0.1"),
            *("-addext", "keyUsage=digitalSignature,keyCertSign"),
            *("-keyout", key, "-out", self.certificate),
        )
        return {"certificate": str(self.certificate), "key": str(key)}

    def _send_request(
        self, method: str, url: str, data: bytes = b"", media_type: str = "application/octet-stream"
    ) -> urllib3.BaseHTTPResponse:
        response = self._http.request(method, url, body=data, headers={"Content-Type": media_type})
        if response.status >= 300:
            raise RuntimeError(f"{method} {url}: {response.status} {response.data!r}")
        return response


@lru_cache(maxsize=8)
def _compress_layer(tar: bytes, compression: str) -> bytes:
    return zstd.compress(tar) if compression == "zstd" else gzip.compress(tar, 6, mtime=0)


def get_fixture_store() -> Path:
    """Return the cached storage directory that has the fixture images."""
    cache_key = b"".join(
        Path(str(module.__file__)).read_bytes() for module in (images, fixture_images)
    )
    return get_cached_store(cache_key, fixture_images.build_fixture_images)


def get_cached_store(
    cache_key: bytes, build_images: Callable[[], Iterable[fixture_images.FixtureImage]]
) -> Path:
    """Return a storage directory with the images of `build_images`, built once per `cache_key`."""
    store = node.TOOLS_DIRECTORY / "cache" / f"store-{compute_digest(cache_key)[-12:]}"
    store.parent.mkdir(parents=True, exist_ok=True)
    with store.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not store.exists():
            with Registry(with_fixture_images=False) as registry:
                for name, layers, config in build_images():
                    registry.push_image(name, layers, **config)
                partial_store = store.with_suffix(".partial")
                shutil.copytree(
                    registry.storage_directory, partial_store, dirs_exist_ok=True
                ).rename(store)
    return store
