"""A daemon that runs with a converted configuration."""

import subprocess

import pytest

from testing.node import require_executable


def test_converted_mirror_and_handler_run_a_pod(daemon, registry, run_cli, tmp_path):
    runtime = daemon(start=False)
    (runtime.hosts_dir / "_default/hosts.toml").unlink()
    (tmp_path / "config.toml").write_text(f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        containerd.runtimes.gpu.options.BinaryName = "{require_executable("crun")}"
        registry.mirrors."registry.test".endpoint = ["http://{registry.address}"]
    """)
    runtime.toml = run_cli(
        "config", "convert", tmp_path / "config.toml", "--hosts-dir", runtime.hosts_dir
    )
    cri = runtime.start().cri
    image = cri.pull_image("registry.test/library/busybox")
    pod = cri.run_default_pod(handler="gpu")
    assert cri.run_and_get_output(pod, "echo converted", image=image) == "converted\n"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["containerd", "config", "default"], marks=pytest.mark.needs("containerd")),
        pytest.param(["crio", "config", "--default"], marks=pytest.mark.needs("crio")),
    ],
)
def test_default_output_of_a_peer_converts(node, run_cli, tmp_path, command):
    (tmp_path / "peer").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    converted = run_cli("config", "convert", tmp_path / "peer")
    assert "would reject" not in converted
    (tmp_path / "config.toml").write_text(converted)
    assert "valid" in run_cli("config", "check", tmp_path / "config.toml")
