"""`cri-shim reset`."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from cri_shim import layout
from cri_shim.api import cri_pb2 as cri
from cri_shim.api.cri_pb2_grpc import RuntimeServiceStub
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.cli.config import load_effective_config
from cri_shim.cli.connection import run_temporary_daemon
from cri_shim.cli.flags import add_config_options
from cri_shim.config.settings import Config
from cri_shim.daemon import containerd_socket, instance_lock
from cri_shim.linux import netdev
from cri_shim.linux.filesystem import remove_tree
from cri_shim.network.bridge import veth
from cri_shim.oci import apparmor


@add_config_options
@click.command("reset")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def command(yes: bool, **flags: Any) -> None:
    """Remove every pod, image and record from this node.

    Stop kubelet and the daemon first, and give this the flags that `serve` got. The configuration,
    kubelet's files and pods' logs stay.
    """
    config = load_effective_config(flags)
    instance_lock.check_locks_available(config)
    if not (config.root / layout.DATABASE_FILE).exists():
        click.echo(f"Nothing to remove: {config.root} holds no database of cri-shim.")
        return
    instance_lock.check_ownership(config)
    if not yes:
        question = f"Kill every pod, and delete the images and the audit log in {config.root}?"
        click.confirm(question, abort=True)
    # Without its index, the daemon deletes a lazy layer, and stops its download.
    layers_directory = config.root / layout.IMAGES_DIRECTORY / layout.LAYERS_DIRECTORY
    for index_file in layers_directory.glob(f"*/{layout.LAYER_INDEX_FILE}"):
        index_file.unlink()
    click.echo(f"Pods removed: {_remove_pods(config, flags)}")
    with ExitStack() as locks:
        instance_lock.acquire_locks(config, locks)
        _remove_from_kernel(config)
        for path in (config.socket, Path(f"{config.socket}.lock")):
            path.unlink(missing_ok=True)
        if config.state == config.root:
            _clear_directory(config.root, {*layout.STATE_PATTERNS, *layout.ROOT_PATTERNS})
        else:
            _clear_directory(config.state, layout.STATE_PATTERNS)
            _clear_directory(config.root, layout.ROOT_PATTERNS)
    for shared_directory in (
        containerd_socket.SOCKET_PATH.parent,
        Path(layout.USERNS_ROOTFS_DIRECTORY),
    ):
        with suppress(OSError):
            shared_directory.rmdir()


def _remove_pods(config: Config, flags: Mapping[str, Any]) -> int:
    """Remove all pods through a temporary daemon, and return their count.

    A daemon that exits without pods also stops the keeper and deletes the firewall rules.
    """
    with run_temporary_daemon(config, flags) as channel:
        runtime = RuntimeServiceStub(channel)  # type: ignore[no-untyped-call]
        pods = runtime.ListPodSandbox(cri.ListPodSandboxRequest()).items
        for pod in pods:
            runtime.RemovePodSandbox(cri.RemovePodSandboxRequest(pod_sandbox_id=pod.id))
    return len(pods)


def _remove_from_kernel(config: Config) -> None:
    """Remove the bridge, parent cgroups and AppArmor profile, unless another daemon uses them."""
    ports = Path("/sys/class/net", config.bridge.name, "brif")
    if config.network == "bridge" and ports.is_dir() and not any(ports.iterdir()):
        veth.delete_link(netdev.get_link_index(config.bridge.name) or 0)
    cgroups = CgroupManager.detect(config.cgroup_driver)
    if not cgroups.is_systemd:
        for hierarchy in cgroups.hierarchies:
            with suppress(OSError):
                os.rmdir(f"{hierarchy}{cgroups.resolve_parent_path('')}")
    if apparmor.is_enabled() and apparmor.DEFAULT_PROFILE_NAME not in _list_profiles_in_use():
        with suppress(FileNotFoundError):
            Path("/sys/kernel/security/apparmor/.remove").write_text(apparmor.DEFAULT_PROFILE_NAME)


def _list_profiles_in_use() -> set[str]:
    names = set()
    for label in Path("/proc").glob("[0-9]*/attr/current"):
        with suppress(OSError):
            names.add(label.read_text(errors="replace").partition(" (")[0])
    return names


def _clear_directory(directory: Path, patterns: Collection[str]) -> None:
    """Remove the entries of `directory` that match `patterns`, then `directory` if it is empty."""
    for path in list(directory.iterdir()):
        if not any(map(path.match, patterns)):
            continue
        if path.is_dir() and not path.is_symlink():
            remove_tree(path)
        else:
            path.unlink()
    if foreign_names := sorted(os.listdir(directory)):
        click.echo(f"Kept in {directory}, as not cri-shim's: {', '.join(foreign_names)}")
        return
    with suppress(OSError):  # it may be a mount point
        directory.rmdir()
    click.echo(f"Cleared {directory}")
