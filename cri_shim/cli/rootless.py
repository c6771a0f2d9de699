"""`cri-shim rootless`."""

import os
import shutil
import sys

import click

from cri_shim.cgroups import hierarchy
from cri_shim.config import xdg
from cri_shim.linux.process import get_search_path

_PACKAGES = {"rootlesskit": "rootlesskit", "slirp4netns": "slirp4netns", "newuidmap": "uidmap"}
_ROOTLESSKIT_OPTIONS = (
    *("--net=slirp4netns", "--mtu=65520", "--disable-host-loopback", "--port-driver=builtin"),
    *("--slirp4netns-sandbox=auto", "--slirp4netns-seccomp=auto"),
    *("--copy-up=/etc", "--copy-up=/run", "--copy-up=/var/lib", "--copy-up=/var/log"),
    *("--propagation=rslave", "--pidns", "--utsns", "--ipcns"),
    *("--cgroupns", "--evacuate-cgroup2=node"),
)
# A copied-up directory has symlinks to the host's entries. The node must create these itself.
_NODE_SETUP_SCRIPT = """
rm -f /run/containerd /run/netns /run/nri /run/xtables.lock /var/lib/cni /var/lib/kubelet
rm -f /var/log/containers /var/log/pods
mount --make-rshared /
exec "$@"
"""


@click.command("rootless", context_settings={"allow_interspersed_args": False})
@click.argument("node_command", metavar="[COMMAND]...", nargs=-1)
def command(node_command: tuple[str, ...]) -> None:
    """Run COMMAND on a node that needs no root.

    RootlessKit gives the node its namespaces, and the cgroup that this is started in becomes its
    own. The node and its pods end with COMMAND, which is `cri-shim serve --network bridge` unless
    another is given.
    """
    if os.geteuid() == 0:
        raise click.ClickException("run this as an ordinary user; root needs only `cri-shim serve`")
    for name, package in _PACKAGES.items():
        if not shutil.which(name, path=get_search_path()):
            raise click.ClickException(f"{name} is missing: apt install {package}")
    _require_delegated_cgroup()
    state_option = f"--state-dir={xdg.get_runtime_directory()}-node"
    node_command = node_command or (sys.argv[0], "serve", "--network", "bridge")
    arguments = [
        "rootlesskit",
        *_ROOTLESSKIT_OPTIONS,
        state_option,
        "sh",
        "-ec",
        _NODE_SETUP_SCRIPT,
        "-",
        *node_command,
    ]
    os.execvpe(arguments[0], arguments, os.environ | {"PATH": get_search_path()})


def _require_delegated_cgroup() -> None:
    """Raise `ClickException` unless this process is alone in a writable cgroup v2 group.

    RootlessKit moves every process of the cgroup, and would continue without controllers.
    """
    cgroups = hierarchy.CgroupManager.detect("cgroupfs")
    if not cgroups.is_unified:
        raise click.ClickException(
            "a rootless node needs cgroup v2: boot with systemd.unified_cgroup_hierarchy=1"
        )
    own_directory = hierarchy.find_own_directory(cgroups, "pids")
    is_writable = os.access(own_directory, os.W_OK)
    if not is_writable or hierarchy.read_member_pids(own_directory) != {os.getpid()}:
        raise click.ClickException(
            "a rootless node needs a delegated cgroup to itself: "
            "systemd-run --user --scope -p Delegate=yes cri-shim rootless"
        )
