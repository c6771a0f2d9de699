"""A registry that misbehaves on demand, and tar archives with exactly the entries given."""

import gzip
import io
import json
import re
import struct
import tarfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from testing.images import ARCHITECTURE, compute_digest

OCI_MEDIA_TYPE_PREFIX = "application/vnd.oci.image"
NET_RAW_CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def build_entry(name, data=b"", *, entry_type=tarfile.REGTYPE, mode=0o644, xattrs=None, **fields):
    info = tarfile.TarInfo(name)
    info.type = entry_type
    info.mode = mode
    info.size = len(data)
    info.mtime = 1_700_000_000
    info.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in (xattrs or {}).items()
    }
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def build_directory(name, mode=0o755, **fields):
    return build_entry(name, entry_type=tarfile.DIRTYPE, mode=mode, **fields)


def build_symlink(name, target):
    return build_entry(name, entry_type=tarfile.SYMTYPE, linkname=str(target))


def build_hard_link(name, target):
    return build_entry(name, entry_type=tarfile.LNKTYPE, linkname=str(target))


def build_archive(*entries):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as tar:
        for info, contents in entries:
            tar.addfile(info, io.BytesIO(contents))
    return data.getvalue()


class FakeRegistryHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.route = urlsplit(self.path).path
        self.name = self.route.rpartition("/")[2]
        self.server.requests.append((self.command, self.path, self.headers))
        self.is_answered = False
        self.server.fault_hook(self)
        if not self.is_answered:
            self.serve_content()

    do_HEAD = do_POST = do_CONNECT = do_GET  # noqa: N815

    def serve_content(self, send=None):
        """Answer as a registry does. `send` takes over writing the body."""
        key = self.route.partition("/v2/")[2]
        if (data := self.server.content.get(key)) is None:
            return self.send_reply(404, b'{"errors": [{"code": "UNKNOWN", "message": "unknown"}]}')
        if "/manifests/" in key and self.server.sends_digest_header:
            return self.send_reply(200, data, {"Docker-Content-Digest": compute_digest(data)}, send)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not byte_range or not self.server.has_range_support:
            return self.send_reply(200, data, send=send)
        first = int(byte_range[1])
        last = int(byte_range[2] or len(data) - 1)
        headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.send_reply(206, data[first : last + 1], headers, send)

    def send_reply(self, status, body=b"", headers=None, send=None):
        self.is_answered = True
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.close_connection = bool(send)
            (send or self.wfile.write)(body)

    def is_download_of(self, blob):
        return self.command == "GET" and self.name == blob["digest"]


class FakeRegistry(ThreadingHTTPServer):
    """`fault_hook` sees each request first, and may answer it."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1", tls=None):
        super().__init__((host, 0), FakeRegistryHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.address = f"{host}:{self.server_port}"
        self.url = f"http{'s' if tls else ''}://{self.address}"
        self.content = {}
        self.requests = []
        self.has_range_support = True
        self.sends_digest_header = False
        self.fault_hook = lambda request: None
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def add_blob(
        self, repository, data, media_type=f"{OCI_MEDIA_TYPE_PREFIX}.layer.v1.tar+gzip", **fields
    ):
        self.content[f"{repository}/blobs/{compute_digest(data)}"] = data
        return {"mediaType": media_type, "digest": compute_digest(data), "size": len(data)} | fields

    def add_manifest(self, repository, body, tag="latest", **fields):
        data = json.dumps({"schemaVersion": 2} | body).encode()
        for name in filter(None, (tag, compute_digest(data))):
            self.content[f"{repository}/manifests/{name}"] = data
        return {"digest": compute_digest(data), "size": len(data)} | fields

    def add_image(self, repository, layers, diff_ids, tag="latest", **config):
        rootfs = {"type": "layers", "diff_ids": diff_ids}
        document = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, "config": config}
        config_descriptor = self.add_blob(
            repository, json.dumps(document).encode(), f"{OCI_MEDIA_TYPE_PREFIX}.config.v1+json"
        )
        self.layers = layers
        self.descriptor = self.add_manifest(
            repository, {"config": config_descriptor, "layers": layers}, tag
        )
        return f"{self.address}/{repository}:{tag}"

    def push_image(
        self, repository, *tars, compress=lambda tar: gzip.compress(tar, 1, mtime=0), **fields
    ):
        """Afterwards `layers` and `descriptor` describe this image."""
        layers = [self.add_blob(repository, compress(tar)) for tar in tars]
        return self.add_image(repository, layers, list(map(compute_digest, tars)), **fields)

    def list_downloads(self, blob):
        return [
            headers
            for method, path, headers in self.requests
            if method == "GET" and blob["digest"] in path
        ]
