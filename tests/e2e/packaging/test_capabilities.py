"""The capabilities that docs/install.md lists are enough for the daemon."""

import io
import os
import re
import struct
import tarfile

import pytest

from testing import images, node
from testing.runtimes import CriShim

ATTRIBUTE = "security.capability"
FILE_CAPABILITY = struct.pack("<5I", 0x2000001, 1, 0, 0, 0)


def read_documented_capabilities():
    section = (node.REPOSITORY_ROOT / "docs/install.md").read_text().partition("## Privileges")[2]
    cells = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)
    return re.findall(r"`(\w+)`", " ".join(cells))


class LimitedCriShim(CriShim):
    capabilities = tuple(read_documented_capabilities())

    def write_config(self):
        retained = ",".join(["-all", *(f"+{name.lower()}" for name in self.capabilities)])
        return ["setpriv", "--bounding-set", retained, *super().write_config()]


def build_privileged_layer():
    """Return a layer with a device, and another user's set-gid file with a capability."""
    device = tarfile.TarInfo("srv/null")
    executable = tarfile.TarInfo("srv/program")
    device.type = tarfile.CHRTYPE
    device.devmajor = 1
    device.devminor = 3
    executable.uid = 7
    executable.gid = 8
    executable.mode = 0o2755
    executable.pax_headers = {f"SCHILY.xattr.{ATTRIBUTE}": FILE_CAPABILITY.decode()}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(device)
        tar.addfile(executable)
    return archive.getvalue()


@pytest.mark.parametrize(("runtime", "network"), [("runc", "bridge"), ("crun", "cni")])
def test_a_pod_runs_and_is_removed(registry, runtime, network):
    page = images.build_layer({"srv/index.html": "hello"})
    image = registry.push_image(
        "privileged-files", [images.build_busybox_layer(), page, build_privileged_layer()]
    )
    with LimitedCriShim(registry.address, runtime=runtime, network=network) as daemon:
        cri = daemon.cri
        cri.pull_image(image)
        (executable,) = daemon.root.rglob("srv/program")
        assert os.getxattr(executable, ATTRIBUTE) == FILE_CAPABILITY
        pod = cri.run_default_pod(port_mappings=[{"container_port": 80, "host_port": 8080}])
        user = {"security_context": {"run_as_user": {"value": 1000}}}
        server = cri.start_container(
            pod, "httpd -h /srv; echo up; sleep 600", image=image, linux=user
        )
        cri.wait_for_log(server, "up")
        assert node.run_command("busybox", "wget", "-qO-", "127.0.0.1:8080") == "hello"
        assert cri.exec_shell(server, "id -u; touch /tmp/own") == "1000\n"
        assert cri.PodSandboxStats(pod_sandbox_id=pod.id).stats.linux.network.default_interface.name
        assert (
            cri.exec_shell(server, "stat -c '%A %u' /srv/[np]*") == "crw-r--r-- 0\n-rwxr-sr-x 7\n"
        )
        unprivileged = {"security_context": {"capabilities": {"drop_capabilities": ["ALL"]}}}
        capabilities = cri.run_and_get_output(
            pod, "grep CapEff /proc/1/status", image=image, linux=unprivileged
        )
        assert int(capabilities.split()[1], 16) == 0
        cri.StopContainer(container_id=server, timeout=0)
        assert cri.get_container_status(server).exit_code == 137
        cri.remove_pod(pod)
        cri.RemoveImage(image={"image": image})
        assert not cri.ListImages().images


@pytest.mark.parametrize("name", ["SETPCAP", "FSETID", "SETFCAP"])
def test_the_daemon_does_not_start_without_required_capabilities(registry, name):
    daemon = LimitedCriShim(registry.address)
    daemon.capabilities = set(daemon.capabilities) - {name}
    with pytest.raises(RuntimeError, match=f"root lacks CAP_{name}"), daemon:
        pass
