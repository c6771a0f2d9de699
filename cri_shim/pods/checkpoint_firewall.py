"""Firewall rules in a pod's network namespace, while CRIU dumps or restores its containers.

CRIU handles one container at a time. In between, the loopback lock drops the packets of TCP
connections between containers, so that both ends keep matching sequence numbers and neither is
reset. TCP retransmits them once the lock is removed.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import override

from cri_shim import layout
from cri_shim.errors import NetworkFailed, Unsupported
from cri_shim.linux import process
from cri_shim.pods.container import Container
from cri_shim.pods.hooks import LifecycleHooks
from cri_shim.pods.pod import Pod
from cri_shim.util import tasks, thread_pool

type PortPair = tuple[int, int]
"""The local and the remote port of a loopback TCP socket."""

_TABLE = "inet cri-shim-checkpoint"
_DELETE_TABLE_SCRIPT = f"add table {_TABLE}\ndelete table {_TABLE}\n"
_CRIU_PACKET_MARK = 0xC114  # on the packets with which CRIU restores a half-closed connection


class LoopbackUnlockHooks(LifecycleHooks):
    """Removes the loopback lock of a restored pod once no container waits to be restored."""

    @override
    async def on_state_recovered(
        self, pods: Collection[Pod], containers: Collection[Container]
    ) -> None:
        for pod in pods:
            _schedule_unlock(pod)

    @override
    async def on_container_started(self, container: Container) -> None:
        _schedule_unlock(container.pod)

    @override
    async def on_container_exited(self, container: Container) -> None:
        _schedule_unlock(container.pod)

    @override
    async def on_container_removed(self, container: Container) -> None:
        _schedule_unlock(container.pod)


def has_pending_restore(pod: Pod) -> bool:
    """Return whether `pod` is from RestorePod, and has a container that is not started yet."""
    return bool(pod.record.checkpoint_path) and any(
        container.record.checkpoint_path and container.is_unused
        for container in pod.containers.values()
    )


def require_nft() -> None:
    """Raise Unsupported unless the loopback lock can be applied."""
    if not process.find_executable("nft"):
        raise Unsupported("a pod's checkpoint needs nft: install the nftables package")


async def lock_loopback(pod: Pod, connections: Collection[PortPair]) -> None:
    """Drop the packets of `connections` in `pod`, and each refusal of a loopback connection.

    A client whose server is not restored yet then retransmits, and gets no error.
    """
    rules = [
        'iifname != "lo" accept',
        f"meta mark {_CRIU_PACKET_MARK} accept",
        "tcp flags & rst == rst drop",
        "icmp type destination-unreachable drop",
        "icmpv6 type destination-unreachable drop",
    ]
    if connections:
        pairs = {*connections, *((remote, local) for local, remote in connections)}
        elements = ", ".join(f"{source} . {destination}" for source, destination in sorted(pairs))
        rules.append(f"tcp sport . tcp dport {{ {elements} }} drop")
    # A drop on output would be reported to the sender.
    chain = "\n".join(["type filter hook prerouting priority raw;", *rules])
    await thread_pool.run_in_thread(_get_lock_file(pod).touch)
    await _run_nft(
        pod, f"{_DELETE_TABLE_SCRIPT}table {_TABLE} {{\nchain lock {{\n{chain}\n}}\n}}\n"
    )


async def unlock_loopback(pod: Pod) -> None:
    """Revert `lock_loopback` for `pod`, if it was called."""
    lock_file = _get_lock_file(pod)
    if pod.is_ready and await thread_pool.run_in_thread(lock_file.exists):
        await _run_nft(pod, _DELETE_TABLE_SCRIPT)
        await thread_pool.run_in_thread(lock_file.unlink, missing_ok=True)


async def remove_criu_rules(pod: Pod) -> None:
    """Remove the rules with which a failed or killed CRIU has dropped all packets of `pod`.

    CRIU uses iptables or nftables, depending on its build, so a failure of either is expected.
    """
    if not pod.netns_path:
        return
    for executable in ("iptables", "ip6tables"):
        await _run_in_netns(pod, [executable, "--wait", "--flush", "CRIU"])
    with suppress(NetworkFailed):
        for line in (await _run_nft(pod, "list tables\n")).splitlines():
            if line.startswith("table inet CRIU-"):
                await _run_nft(pod, f"delete {line}\n")


def _schedule_unlock(pod: Pod) -> None:
    async def unlock_pod() -> None:
        async with pod.criu_lock:  # A checkpoint's own loopback lock must stay.
            await unlock_loopback(pod)

    if pod.record.checkpoint_path and not (pod.needs_rollback or has_pending_restore(pod)):
        tasks.start_background_task(tasks.retry_with_backoff(unlock_pod))


def _get_lock_file(pod: Pod) -> Path:
    """The file is created before the rules, and lasts no longer than the network namespace."""
    return pod.state_directory / layout.LOOPBACK_LOCK_FILE


async def _run_nft(pod: Pod, script: str) -> str:
    result = await _run_in_netns(pod, ["nft", "--file", "-"], script)
    if result.exit_code:
        raise NetworkFailed(f"nft failed in pod sandbox {pod.id}: {result.error_message}")
    return result.stdout.decode(errors="replace")


async def _run_in_netns(pod: Pod, command: list[str], stdin: str = "") -> process.ProcessResult:
    return await process.run_process(
        ["nsenter", f"--net={pod.netns_path}", *command], stdin=stdin.encode()
    )
