"""Running CNI plugins."""

import asyncio
import errno
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from cri_shim.errors import NetworkFailed, NetworkNotReady
from cri_shim.linux import namespaces, process, syscalls
from cri_shim.network.cni.arguments import filter_declared_capabilities
from cri_shim.network.cni.config_list import JsonObject, NetworkConfigList
from cri_shim.network.provider import POD_INTERFACE
from cri_shim.util import thread_pool
from cri_shim.util.go_json import decode_json

_MAINTENANCE_TIMEOUT_SECONDS = 10.0  # short, since new pods wait while GC runs
# CNI's library sets these for STATUS and GC too, and Multus requires them.
_EMPTY_VARIABLES = dict.fromkeys(("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME", "CNI_ARGS"), "")
_ETXTBSY_RETRY_COUNT = 50


class CniAttachment(msgspec.Struct):
    """All that DEL needs for one pod, even after the pod or the configuration is gone."""

    pod_id: str = msgspec.field(name="pod_id")
    config_list: NetworkConfigList = msgspec.field(name="chain")
    netns: str = msgspec.field(name="netns")
    args: str = msgspec.field(name="args")
    capability_args: JsonObject = msgspec.field(name="capabilities")
    result: JsonObject | None = msgspec.field(name="result", default=None)
    """None until ADD has succeeded."""


class _CniError(msgspec.Struct):
    msg: str
    details: str = ""


class PluginRunner:
    """Runs the plugins in `bin_directories`. `timeout` is in seconds, for ADD and DEL."""

    def __init__(self, bin_directories: Sequence[Path], timeout: float) -> None:
        self._search_path = ":".join(map(str, bin_directories))
        self._timeout = timeout

    def find_plugin(self, plugin: JsonObject) -> str:
        """Return the executable for `plugin`. Raise `NetworkNotReady` if it is not installed."""
        if executable := process.find_executable(plugin["type"], self._search_path):
            return executable
        raise NetworkNotReady(
            f"CNI plugin {plugin['type']} is not installed in {self._search_path}"
        )

    async def add_attachment(self, attachment: CniAttachment) -> JsonObject:
        """Run ADD for `attachment` with each plugin in order, and return the last result."""
        result = None
        for plugin in attachment.config_list.plugins:
            output = await self._run_plugin_for_pod("ADD", plugin, attachment, result)
            try:
                result = decode_json(output, dict[str, Any])
            except ValueError as error:
                raise _create_plugin_error(
                    "ADD", attachment.config_list, plugin, f"invalid result: {error}"
                ) from error
        return result or {}

    async def delete_attachment(self, attachment: CniAttachment) -> None:
        """Run DEL for `attachment` in reverse order. After a failed ADD, continue past errors."""
        result = attachment.result if attachment.config_list.supports_version("0.4.0") else None
        failures = []
        for plugin in reversed(attachment.config_list.plugins):
            try:
                await self._run_plugin_for_pod("DEL", plugin, attachment, result)
            except NetworkFailed as error:
                if attachment.result is not None:
                    raise
                failures.append(str(error))
        if failures:
            raise NetworkFailed("; ".join(failures))

    async def check_status(self, config_list: NetworkConfigList) -> None:
        """Run STATUS for each plugin in `config_list`. Raise `NetworkFailed`."""
        for plugin in config_list.plugins:
            await self._run_plugin("STATUS", config_list, plugin, {}, {})

    async def collect_garbage(
        self, config_list: NetworkConfigList, plugin: JsonObject, pod_ids: Iterable[str]
    ) -> None:
        """Run GC for `plugin`, keeping the attachments of `pod_ids`."""
        valid = [{"containerID": pod_id, "ifname": POD_INTERFACE} for pod_id in pod_ids]
        # The second key is from the first edition of the CNI 1.1 specification.
        extra_fields = {"cni.dev/valid-attachments": valid, "cni.dev/attachments": valid}
        await self._run_plugin("GC", config_list, plugin, extra_fields, {})

    async def wait_for_orphaned_add(self, pod_id: str) -> None:
        """Wait for a dead daemon's ADD of `pod_id`, which could allocate an address after DEL."""
        for pidfd in await thread_pool.run_in_thread(_open_add_pidfds, pod_id):
            try:
                await asyncio.wait_for(process.wait_readable(pidfd), _MAINTENANCE_TIMEOUT_SECONDS)
            except TimeoutError:
                with suppress(ProcessLookupError):
                    syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
            finally:
                os.close(pidfd)

    async def _run_plugin_for_pod(
        self,
        command: str,
        plugin: JsonObject,
        attachment: CniAttachment,
        previous_result: JsonObject | None,
    ) -> bytes:
        extra_fields = {
            "runtimeConfig": filter_declared_capabilities(plugin, attachment.capability_args),
            "prevResult": previous_result,
        }
        env = {
            "CNI_CONTAINERID": attachment.pod_id,
            "CNI_NETNS": attachment.netns if namespaces.is_pinned(Path(attachment.netns)) else "",
            "CNI_IFNAME": POD_INTERFACE,
            "CNI_ARGS": attachment.args,
        }
        extra_fields = {key: value for key, value in extra_fields.items() if value}
        return await self._run_plugin(command, attachment.config_list, plugin, extra_fields, env)

    async def _run_plugin(
        self,
        command: str,
        config_list: NetworkConfigList,
        plugin: JsonObject,
        extra_fields: JsonObject,
        env: Mapping[str, str],
    ) -> bytes:
        request = (
            plugin | {"name": config_list.name, "cniVersion": config_list.version} | extra_fields
        )
        env = {**_EMPTY_VARIABLES, "CNI_COMMAND": command, "CNI_PATH": self._search_path, **env}
        timeout = self._timeout if command in ("ADD", "DEL") else _MAINTENANCE_TIMEOUT_SECONDS
        try:
            result = await _run_retrying_etxtbsy(self.find_plugin(plugin), request, env, timeout)
        except (OSError, NetworkNotReady) as error:
            raise _create_plugin_error(command, config_list, plugin, str(error)) from error
        if result.exit_code:
            raise _create_plugin_error(command, config_list, plugin, _parse_error_message(result))
        return result.stdout


async def _run_retrying_etxtbsy(
    executable: str, request: JsonObject, env: Mapping[str, str], timeout: float
) -> process.ProcessResult:
    """Retry while the plugin's installer still has `executable` open for writing."""
    stdin = msgspec.json.encode(request)
    retries = _ETXTBSY_RETRY_COUNT
    while True:
        try:
            return await process.run_process([executable], stdin=stdin, env=env, timeout=timeout)
        except OSError as error:
            if error.errno != errno.ETXTBSY or not retries:
                raise
        retries -= 1
        await asyncio.sleep(0.1)


def _open_add_pidfds(pod_id: str) -> list[int]:
    expected_variables = {f"CNI_CONTAINERID={pod_id}".encode(), b"CNI_COMMAND=ADD"}
    pidfds = []
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if expected_variables <= set((process_directory / "environ").read_bytes().split(b"\0")):
                pidfds.append(syscalls.pidfd_open(int(process_directory.name)))
    return pidfds


def _parse_error_message(result: process.ProcessResult) -> str:
    try:
        cni_error = decode_json(result.stdout, _CniError)
    except ValueError:
        return result.error_message
    return "; ".join(filter(None, [cni_error.msg, cni_error.details]))[:2000]


def _create_plugin_error(
    command: str, config_list: NetworkConfigList, plugin: JsonObject, cause: str
) -> NetworkFailed:
    return NetworkFailed(
        f"CNI plugin {plugin['type']} of network {config_list.name} failed {command}: {cause}"
    )
