"""The Dockerfile, on a base from debootstrap: pytest --no-node --slow THIS_FILE

It needs podman, buildah and debootstrap. Set DEBIAN_ROOT to reuse a root built by debootstrap.
"""

import os
import sys

import pytest

from testing import node

pytestmark = [
    pytest.mark.slow,
    pytest.mark.outside_node,
    pytest.mark.needs("podman", "buildah", "debootstrap"),
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to create a temporary node"),
    pytest.mark.timeout(3600),
]

# As in docs/install.md. The other options suit a node with no systemd and low limits.
START_SCRIPT = """
podman() {
  command podman --root "$storage" --runroot /run/storage --storage-driver overlay \
    --cgroup-manager cgroupfs --events-backend none --runtime "$(command -v runc)" "$@"
}
storage=$1
mkdir -p /var/lib/cri-shim /run/cri-shim /var/log/pods
trap 'podman rm --force cri-shim' EXIT
start() {
  podman run -d --name cri-shim --privileged --ulimit host "$@" \
    -v /var/lib/cri-shim:/var/lib/cri-shim -v /run/cri-shim:/run/cri-shim \
    -v /var/log/pods:/var/log/pods cri-shim
  podman exec cri-shim cri-shim demo --wait
}
"""


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    if not (root := os.environ.get("DEBIAN_ROOT")):
        node.run_command("debootstrap", "--variant=minbase", "trixie", root := directory / "debian")

    def run_buildah(*arguments):
        storage_options = [
            f"--root={directory}/storage",
            f"--runroot={directory}/run",
            "--storage-driver=overlay",
        ]
        return node.run_command(
            "unshare", "--mount", "buildah", *storage_options, *arguments
        ).strip()

    base = run_buildah("from", "scratch")
    run_buildah("add", base, root, "/")
    # The official python image installs the interpreter there too.
    run_buildah("add", base, os.path.realpath(sys.base_prefix), "/usr/local")
    # pip needs the host's CA certificates, which may include a proxy's.
    run_buildah("add", base, "/etc/ssl/certs/ca-certificates.crt", "/etc/ca-bundle.pem")
    run_buildah("config", "--env=PIP_CERT=/etc/ca-bundle.pem", base)
    run_buildah("commit", "--rm", base, "base")
    run_buildah(
        "build", "--isolation=chroot", "--build-arg=BASE=base", "-t=cri-shim", node.REPOSITORY_ROOT
    )
    yield directory / "storage"
    node.run_command("rm", "-rf", "--one-file-system", directory)


def run_in_node(storage, script):
    return node.run_command(node.NODE_COMMAND, "bash", "-ec", START_SCRIPT + script, "-", storage)


def test_doctor_runs_a_pod_in_the_container(storage):
    output = run_in_node(storage, "start; podman exec cri-shim cri-shim doctor --pod")
    assert "ok       pod" in output


def test_conformance_suite_passes_in_the_host_namespaces(storage):
    script = f"""
    start --network host --pid host --ipc host --cgroupns host -v "$CRI_NODE:$CRI_NODE:rshared"
    cd {node.REPOSITORY_ROOT}
    # That a mount is private outside does not show in the container's mount namespace.
    pytest -q -p no:cacheprovider --tb=short --cri=/run/cri-shim/cri-shim.sock conformance/suite \
      -k 'not from_private_mount' >&2
    """
    assert "Hello from demo" in run_in_node(storage, script)
