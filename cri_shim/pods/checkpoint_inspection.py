"""Finding the state of a pod that separate CRIU dumps of its containers would lose or duplicate."""

import os
import socket
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.hierarchy import list_subtree, read_member_pids
from cri_shim.errors import Unsupported
from cri_shim.keeper import procfs
from cri_shim.linux import namespaces
from cri_shim.network import socket_diag
from cri_shim.network.socket_diag import InetSocket, UnixSocket
from cri_shim.pods.checkpoint_firewall import PortPair
from cri_shim.pods.checkpoint_manifest import TcpMode
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.util import thread_pool

_SYSV_OBJECT_TYPES = {"shm": "shared memory segment", "msg": "message queue", "sem": "semaphore"}


@dataclass
class PodInspection:
    """What a pod's checkpoint must record. A container is identified by its name."""

    connections: list[PortPair] = field(default_factory=list)
    """The ends of the loopback TCP connections that a restore re-creates."""
    tcp_modes: dict[str, TcpMode] = field(default_factory=dict)
    """Only for containers that have TCP connections."""
    last_pid: int = 0
    """The highest ID of a thread in the shared PID namespace, or 0 without one."""
    transient_cause: str = ""
    """A state that CRIU cannot dump, but that normally ends within milliseconds."""


def require_private_namespaces(pod: Pod) -> None:
    """Raise Unsupported if `pod` shares a namespace with the node, whose state is not saved."""
    options = pod.config.linux.security_context.namespace_options
    for name, mode in (("network", options.network), ("PID", options.pid), ("IPC", options.ipc)):
        if mode == cri.NODE:
            raise Unsupported(
                f"the pod uses the node's {name} namespace, which rules out pod checkpoints"
            )


async def inspect_pod(pod: Pod, selected: Collection[Container]) -> PodInspection:
    """Inspect the `selected` containers of `pod`. Raise Unsupported if a restore would break them.

    The result is exact only while they are paused.
    """
    running = [container for container in pod.containers.values() if container.is_running]
    # A descriptor may be on a hung volume.
    return await thread_pool.run_isolated(
        (inspect_pod, pod.id), _inspect_in_namespaces, pod, running, selected
    )


def classify_tcp_sockets(
    sockets: Collection[InetSocket], owners: Mapping[int, str], selected_names: Collection[str]
) -> PodInspection:
    """Decide what a restore does with the TCP `sockets` of the containers `selected_names`.

    `owners` has the container's name for each socket inode. A connection is re-created if it is on
    loopback and within the checkpoint, and is otherwise closed. CRIU does either for a container's
    connections as a whole, so a container that needs both cannot be dumped.
    """
    inspection = PodInspection()
    by_endpoints = {(entry.local, entry.remote): entry for entry in sockets}
    for entry in sockets:
        if (name := owners.get(entry.inode, "")) not in selected_names:
            continue
        if not entry.remote.port:
            _require_portable_address(name, "TCP", entry)
            if entry.is_listening and entry.receive_queue:
                inspection.transient_cause = (
                    f"container {name!r} has not accepted a connection to {entry.local}"
                )
            continue
        description = f"container {name!r} has a TCP connection to {entry.remote}"
        peer = by_endpoints.get((entry.remote, entry.local))
        is_loopback = entry.local.address.is_loopback and entry.remote.address.is_loopback
        if peer and (peer_name := owners.get(peer.inode)):
            _require_restorable_peer(description, peer_name, selected_names, is_loopback)
        # A peer with an inode but no owner belongs to an exec or a port-forward.
        is_internal = is_loopback and (not peer or not peer.inode or peer.inode in owners)
        mode: TcpMode = "established" if is_internal else "close"
        if inspection.tcp_modes.setdefault(name, mode) != mode:
            inspection.transient_cause = (  # as during a probe
                f"container {name!r} has TCP connections both within the pod and to a peer outside "
                f"its containers (one is to {entry.remote})"
            )
        if is_internal:
            inspection.connections.append((entry.local.port, entry.remote.port))
            if entry.is_opening or (peer and not peer.inode and peer.send_queue):
                inspection.transient_cause = f"{description} that is opening or closing"
    return inspection


def _inspect_in_namespaces(
    pod: Pod, running: Collection[Container], selected: Collection[Container]
) -> PodInspection:
    """The calling thread stays in the pod's namespaces."""
    selected_names = {container.config.metadata.name for container in selected}
    pids_by_container = {container: _list_process_tree(container) for container in running}
    socket_owners = _find_socket_owners(pids_by_container, selected_names)
    namespaces.enter_namespace(pod.namespace_paths["ipc"])
    namespaces.enter_namespace(pod.namespace_paths["net"])
    _require_no_ipc_objects(selected)
    inspection = classify_tcp_sockets(
        socket_diag.list_inet_sockets(socket.IPPROTO_TCP), socket_owners, selected_names
    )
    for entry in socket_diag.list_inet_sockets(socket.IPPROTO_UDP):
        if (name := socket_owners.get(entry.inode, "")) not in selected_names:
            continue
        if not entry.remote.port:
            _require_portable_address(name, "UDP", entry)
        elif not entry.local.address.is_loopback:  # as during a DNS query
            inspection.transient_cause = (
                f"container {name!r} has a UDP socket connected to {entry.remote}"
            )
    for unix_socket in socket_diag.list_unix_sockets():
        if (name := socket_owners.get(unix_socket.inode, "")) in selected_names:
            _require_own_peer(name, unix_socket, socket_owners)
            if unix_socket.backlog:
                inspection.transient_cause = (
                    f"container {name!r} has not accepted a connection to a unix socket"
                )
    for container in selected:
        if container.pid_mode == cri.POD and pod.pause_task:
            _require_no_orphans(container, pod.pause_task.pid)
            thread_ids = _list_namespace_thread_ids(pids_by_container.get(container, []))
            inspection.last_pid = max([inspection.last_pid, *thread_ids])
    return inspection


def _list_cgroup_pids(container: Container) -> set[int]:
    pids: set[int] = set()
    root_directory = container.pod.cgroups.get_directory("freezer", container.cgroup.path)
    for directory in list_subtree(root_directory):
        with suppress(FileNotFoundError):
            pids |= read_member_pids(directory)
    return pids


def _list_process_tree(container: Container) -> list[int]:
    """Return the processes that CRIU dumps: the main one and its descendants, but no exec."""
    children: dict[int, list[int]] = {}
    for pid in _list_cgroup_pids(container):
        children.setdefault(procfs.read_parent_pid(pid), []).append(pid)
    tree = [container.task.pid]
    for pid in tree:
        tree.extend(children.pop(pid, ()))
    return tree


def _find_socket_owners(
    pids_by_container: Mapping[Container, list[int]], selected_names: Collection[str]
) -> dict[int, str]:
    """Raise Unsupported if a restore would give two containers separate copies of one object."""
    owners: dict[tuple[str, int, int], str] = {}
    for container, pids in pids_by_container.items():
        name = container.config.metadata.name
        for key in {key for pid in pids for key in _list_copied_objects(pid)}:
            other_name = owners.setdefault(key, name)
            if other_name != name and (name in selected_names or other_name in selected_names):
                raise Unsupported(
                    f"containers {other_name!r} and {name!r} share a {key[0]}, "
                    "which a checkpoint cannot preserve"
                )
    return {inode: name for (file_type, _, inode), name in owners.items() if file_type == "socket"}


def _list_copied_objects(pid: int) -> Iterator[tuple[str, int, int]]:
    """Yield the type, device and inode of each object of `pid` that CRIU stores in its images."""
    for directory in (f"/proc/{pid}/fd", f"/proc/{pid}/map_files"):
        for name in _list_directory(directory):
            try:
                status = os.stat(f"{directory}/{name}")
            except FileNotFoundError, ProcessLookupError:
                continue
            if stat.S_ISSOCK(status.st_mode):
                yield "socket", status.st_dev, status.st_ino
            elif stat.S_ISFIFO(status.st_mode):
                yield "pipe", status.st_dev, status.st_ino
            elif stat.S_ISREG(status.st_mode) and not status.st_nlink:
                yield "deleted file or memfd", status.st_dev, status.st_ino


def _list_directory(path: str) -> list[str]:
    """Return the names in `path` below /proc/PID, or none if the process has exited."""
    try:
        return os.listdir(path)
    except FileNotFoundError, ProcessLookupError:
        return []


def _require_no_ipc_objects(selected: Collection[Container]) -> None:
    """A restored container joins the new pod's IPC namespace, so CRIU restores nothing in it."""
    for file_name, object_type in _SYSV_OBJECT_TYPES.items():
        if len(procfs.read_text(f"/proc/sysvipc/{file_name}").splitlines()) > 1:
            raise Unsupported(
                f"the pod has a System V {object_type}, which a checkpoint cannot preserve"
            )
    for container in selected:
        mqueue_directory = Path(f"/proc/{container.task.pid}/root/dev/mqueue")
        if os.path.ismount(mqueue_directory) and _list_directory(str(mqueue_directory)):
            raise Unsupported(
                "the pod has a POSIX message queue, which a checkpoint cannot preserve"
            )


def _require_portable_address(name: str, protocol: str, entry: InetSocket) -> None:
    address = entry.local.address
    if not (address.is_loopback or address.is_unspecified or address.is_multicast):
        raise Unsupported(
            f"container {name!r} has a {protocol} socket bound to {entry.local}, and the pod's "
            "address changes at a restore; expected a loopback or wildcard address"
        )


def _require_restorable_peer(
    description: str, peer_name: str, selected_names: Collection[str], is_loopback: bool
) -> None:
    if peer_name not in selected_names:
        raise Unsupported(
            f"{description} in container {peer_name!r}, which is not in container_ids"
        )
    if not is_loopback:
        raise Unsupported(
            f"{description} in container {peer_name!r} over the pod's address, which changes at a "
            "restore; expected a loopback address"
        )


def _require_own_peer(name: str, entry: UnixSocket, owners: Mapping[int, str]) -> None:
    if entry.peer_inode and (peer_name := owners.get(entry.peer_inode)) != name:
        peer = f"container {peer_name!r}" if peer_name else "a process outside the pod's containers"
        raise Unsupported(
            f"container {name!r} has a unix socket connected to {peer}, "
            "which a checkpoint cannot preserve"
        )


def _require_no_orphans(container: Container, pause_pid: int) -> None:
    for pid in _list_cgroup_pids(container):
        if procfs.read_parent_pid(pid) == pause_pid:
            raise Unsupported(
                f"process {procfs.read_command_name(pid).strip()!r} of container "
                f"{container.config.metadata.name!r} was reparented to the pause process of the "
                "shared PID namespace, so a checkpoint would omit it"
            )


def _list_namespace_thread_ids(pids: Collection[int]) -> Iterator[int]:
    """Yield the ID that each thread of `pids` has in its own PID namespace."""
    for pid in pids:
        for thread_id in _list_directory(f"/proc/{pid}/task"):
            status = procfs.read_text(f"/proc/{pid}/task/{thread_id}/status")
            if namespace_ids := status.partition("\nNSpid:")[2].partition("\n")[0].split():
                yield int(namespace_ids[-1])
