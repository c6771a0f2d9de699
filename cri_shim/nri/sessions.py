"""The life of a plugin's connection, and launching the plugins in `nri.plugin_dir`."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import structlog

from cri_shim.config.settings import Config
from cri_shim.errors import CriError
from cri_shim.linux.process import wait_for_exit
from cri_shim.nri.connection import ConnectionClosed, StatusError
from cri_shim.nri.dispatcher import EventDispatcher
from cri_shim.nri.plugin import FULL_NAME_PATTERN, LaunchSettings, NriPlugin
from cri_shim.util import tasks, thread_pool

log = structlog.get_logger()


async def serve_plugin(
    config: Config,
    dispatcher: EventDispatcher,
    connection: socket.socket,
    launch: LaunchSettings | None = None,
    joined: asyncio.Event | None = None,
) -> None:
    """Serve the plugin on `connection` through `dispatcher` until it ends. Then close it.

    `launch` describes a plugin that the daemon has launched. `joined` is set once it gets events.
    """
    plugin = NriPlugin(config, dispatcher.updater.apply_updates, launch)
    await asyncio.get_running_loop().connect_accepted_socket(lambda: plugin.connection, connection)
    try:
        await plugin.configure_events()
        await dispatcher.add_plugin(plugin)
        log.info("an NRI plugin connected", plugin=plugin.full_name, events=plugin.methods)
        if joined:
            joined.set()
        await plugin.connection.closed.wait()
    except (StatusError, TimeoutError, ConnectionClosed, CriError) as error:
        plugin.connection.close(str(error))
    finally:
        plugin.connection.close("the daemon is stopping")
        dispatcher.remove_plugin(plugin)
    reason = plugin.connection.close_reason
    log.warning("an NRI plugin is disconnected", plugin=plugin.full_name, reason=reason)


async def run_plugin(
    config: Config, dispatcher: EventDispatcher, path: Path, joined: asyncio.Event
) -> None:
    """Launch the executable `path`, serve it as `serve_plugin` does, and then kill it.

    `joined` is set once it gets events, or has failed.
    """
    try:
        launch = await thread_pool.run_in_thread(_read_launch_settings, config, path)
        child, connection = _spawn_plugin(path)
    except (OSError, ValueError) as error:
        log.warning("cannot launch an NRI plugin", path=str(path), error=str(error))
        joined.set()
        return
    try:
        await serve_plugin(config, dispatcher, connection, launch, joined)
    finally:
        joined.set()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        tasks.start_monitored_task(wait_for_exit(child))


def _read_launch_settings(config: Config, path: Path) -> LaunchSettings:
    if not (match := FULL_NAME_PATTERN.fullmatch(path.name)):
        raise ValueError("its name is not NN-NAME, with two digits and letters, digits and _.+-")
    for name in (path.name, match[2]):
        with suppress(FileNotFoundError):
            config_path = config.nri.plugin_config_dir / f"{name}.conf"
            return LaunchSettings(path.name, config_path.read_text(encoding="utf-8"))
    return LaunchSettings(path.name, "")


def _spawn_plugin(path: Path) -> tuple[subprocess.Popen[bytes], socket.socket]:
    index, _, name = path.name.partition("-")
    parent_end, child_end = socket.socketpair()
    with parent_end, child_end:
        child = subprocess.Popen(
            [path],
            env={
                "NRI_PLUGIN_NAME": name,
                "NRI_PLUGIN_IDX": index,
                "NRI_PLUGIN_SOCKET": str(child_end.fileno()),
            },
            pass_fds=[child_end.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return child, socket.socket(fileno=parent_end.detach())
