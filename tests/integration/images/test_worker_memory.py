"""The pull worker's memory bound in docs/images.md."""

from pathlib import Path

import pytest

from tests.integration.images.fakes import build_archive, build_entry, build_hard_link
from tests.integration.images.helpers import create_key, format_policy, sign_image
from tests.integration.images.test_registries import LOGIN, BearerAuthHook

WORKER_BASE_KIB = 36 << 10
SIGNATURE_LIBRARY_KIB = 11 << 10


def read_peak_memory_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


@pytest.mark.parametrize("is_signed", [False, True])
async def test_worker_that_loads_all_libraries_stays_within_the_memory_bound(
    harness, start_fake_registry, server_tls, tmp_path, monkeypatch, is_signed
):
    """One worker uses TLS, renews a token, and builds a fix-up layer with SQLite."""
    context, ca_path = server_tls
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
    registry = start_fake_registry(tls=context)
    registry.fault_hook = BearerAuthHook(registry.url, max_uses=1)
    deep_path = "dd/" * 100
    name = registry.push_image(
        "x",
        build_archive(*(build_entry(f"{deep_path}{index}/.wh..wh..opq") for index in range(4000))),
        build_archive(build_entry("old")),
        build_archive(build_hard_link("new", "old")),
    )
    config = "pull.idle_seconds = 60\npull.max_layers = 1\npull.buffer_kib = 16\n"
    if is_signed:
        sign_image(registry, "x", create_key(tmp_path / "signing-key"))
        config += format_policy(tmp_path / "signing-key")
    harness.apply_config(config)
    await harness.pull_image(name, auth=LOGIN)
    assert (await harness.mount_image(name) / "new").exists()
    [pid] = harness.list_worker_pids()
    limit_kib = WORKER_BASE_KIB + 16 * 16 + is_signed * SIGNATURE_LIBRARY_KIB
    assert read_peak_memory_kib(pid) < limit_kib
