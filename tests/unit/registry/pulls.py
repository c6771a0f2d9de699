"""The requests of a whole pull, and assertions on its result."""

import json

import pytest

from cri_shim.registry.errors import FetchError
from cri_shim.registry.types import Blob

SIZE_LIMIT = 1 << 20


def assert_pull_succeeds(client):
    """Fetch the manifest, config and layer of x:latest, and check the layer's contents."""
    digest = client.resolve_digest("latest", SIZE_LIMIT)
    manifest = json.loads(client.read_manifest(f"manifests/{digest}", SIZE_LIMIT))
    config, layer = (
        Blob(entry["digest"], entry["size"]) for entry in (manifest["config"], *manifest["layers"])
    )
    client.read_blob(config, SIZE_LIMIT)
    assert b"".join(client.stream_blob(layer, 1 << 16, "")) == b"layer" * 1000


def assert_pull_fails(client):
    """Return the message of the FetchError that the pull raises."""
    with pytest.raises(FetchError) as raised:
        assert_pull_succeeds(client)
    return str(raised.value)


def list_header_values(server, name):
    """Return the values of the header `name` in all requests that `server` received."""
    return [headers[name] for _, _, headers in server.requests if headers[name]]
