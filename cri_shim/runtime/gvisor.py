"""The backend for gVisor's runsc.

The pause container is the gVisor sandbox itself. The processes of the other containers do not exist
on the host, so the keeper monitors a proxy process that exits with each one's exit code.
"""

import re
import shlex
import signal
from pathlib import Path
from typing import override

from cri_shim.errors import RuntimeFailed
from cri_shim.keeper.exec_process import INTERNAL_PID_PLACEHOLDER
from cri_shim.keeper.runtime_process import INTERNAL_PID_FILE_PLACEHOLDER, PID_FILE_PLACEHOLDER
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.runtime.backend import BackendCapabilities, StartOptions, Task
from cri_shim.runtime.oci_backend import OciBackend, wait_for_event

# `wait_command` is shell-quoted. It prints {"id": "...", "exitStatus": N}, or fails if the whole
# sandbox has exited.
_START_WITH_PROXY_SCRIPT = """
pid_file=$1 wait_command=$2; shift 2
"$@" || exit
(
  report=$(eval "exec $wait_command") || exit 255
  code=${report##*:}
  exit $((${code%\\}}))
) </dev/null >/dev/null 2>&1 &
echo $! >"$pid_file"
"""
# Releases before this date treat a network namespace as the host's if it has
# net.core.rmem_default, which every namespace has on recent kernels. With /proc/sys/net hidden,
# they use their own network stack.
_NETNS_DETECTION_FIX_DATE = 2024_09_01
_HIDE_NETWORK_SYSCTLS_SCRIPT = 'mount -t tmpfs -o ro tmpfs /proc/sys/net && exec "$@"'
_REPLACE_NULL_STDIN_SCRIPT = '[ -c /proc/self/fd/0 ] || exec "$@"; : | "$@"'


class GvisorBackend(OciBackend):
    """Runs a pod's containers inside one user-space kernel."""

    capabilities = BackendCapabilities(
        requires_pause_container=True,
        has_container_cgroups=False,
        has_host_network_stack=False,
        can_set_sysctls=False,
        can_join_pid_namespace=False,
        can_update_resources=False,
        can_checkpoint=False,
        can_create_task=False,
    )

    @override
    async def start_pause_task(
        self, task: Task, bundle_directory: Path, features: RuntimeFeatures, *, has_netns: bool
    ) -> None:
        global_options = [] if has_netns else ["--network=host"]
        command = self._cli.build_create_start_command(
            task.id, bundle_directory, tty=False, global_options=global_options
        )
        release_date = re.search(r"20\d{6}", features.version)
        if has_netns and release_date and int(release_date[0]) < _NETNS_DETECTION_FIX_DATE:
            unshare = ["/usr/bin/env", "unshare", "--mount", "--propagation=slave"]
            command = [*unshare, "sh", "-c", _HIDE_NETWORK_SYSCTLS_SCRIPT, "sh", *command]
        options = StartOptions(bundle_directory=bundle_directory)
        await self._run_start_command(task, _replace_null_stdin(command), options)

    @override
    def _build_start_command(self, task: Task, options: StartOptions) -> list[str]:
        cli = self._cli
        command = cli.build_create_start_command(
            task.id, options.bundle_directory, tty=options.tty, pid_file=""
        )
        command = _replace_null_stdin(command)
        arguments = [PID_FILE_PLACEHOLDER, shlex.join([*cli.build_base_command(), "wait", task.id])]
        return ["/bin/sh", "-c", _START_WITH_PROXY_SCRIPT, "cri-shim-proxy", *arguments, *command]

    @override
    def _build_exec_command(self, task: Task, *, tty: bool) -> list[str]:
        *command, container_id = super()._build_exec_command(task, tty=tty)
        options = ["--internal-pid-file", INTERNAL_PID_FILE_PLACEHOLDER]
        return _replace_null_stdin([*command, *options, container_id])

    @override
    def _build_exec_kill_command(self, task: Task) -> list[str]:
        """Kill an exec by its PID in the sandbox: killing its proxy leaves it running."""
        runtime = self._cli.build_base_command()
        return [*runtime, "kill", "--pid", INTERNAL_PID_PLACEHOLDER, task.id, "KILL"]

    @override
    async def signal_task(self, task: Task, signal_number: int) -> None:
        """Signal through runsc, since a proxy process forwards no signals."""
        if task.pid and not task.is_pause:
            try:
                await self._cli.kill_container(task.id, signal_number)
                return
            except RuntimeFailed:  # The container or its whole sandbox has just exited.
                if await wait_for_event(task.exited, 1) or signal_number != signal.SIGKILL:
                    return
        await super().signal_task(task, signal_number)


def _replace_null_stdin(command: list[str]) -> list[str]:
    """Give `command` an empty pipe, since runsc would change the owner of the host's /dev/null."""
    return ["/bin/sh", "-c", _REPLACE_NULL_STDIN_SCRIPT, "sh", *command]
