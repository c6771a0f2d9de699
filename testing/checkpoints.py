"""A workload, a stub for CRIU and client helpers, for tests and benchmarks of checkpoints."""

import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from testing import node
from testing.client import Client, Fields, Pod
from testing.images import File, build_busybox_layer, build_layer
from testing.registry import Registry

COUNTER_ROLES = ("server", "client")
# Under this runtime a dump has one fixed image, and a restore is a fresh start. A dump runs the
# executable `on-dump` beside the runtime, if there is one.
_STUB_RUNTIME_SCRIPT = """#!/bin/bash
    while (($#)); do
        case $1 in
            checkpoint) dump=yes ;;
            restore) words+=(run) ;;
            --image-path) images=$2; shift ;;
            --work-path) shift ;;
            --file-locks) ;;
            *) words+=("$1") ;;
        esac
        shift
    done
    if [[ $dump ]]; then
        mkdir "$images" && echo memory >"$images/pages-1.img" || exit
        [[ ! -e ${0%%/*}/on-dump ]] || "${0%%/*}/on-dump"
        exit
    fi
    exec %s "${words[@]}"
"""


def create_stub_runtime(directory: Path) -> Path:
    """Write a wrapper of crun that needs no CRIU, and an empty `criu`, into `directory`."""
    runtime = directory / "crun"
    runtime.write_text(_STUB_RUNTIME_SCRIPT % node.require_executable("crun"))
    runtime.chmod(0o755)
    (directory / "criu").touch(0o755)
    return runtime


@cache
def is_criu_usable() -> bool:
    """Return whether CRIU is on PATH, and works on this kernel."""
    criu = node.find_executable("criu")
    return criu is not None and not subprocess.run([criu, "check"], capture_output=True).returncode


@cache
def build_counter_layer() -> bytes:
    """Return a layer with /bin/counter, compiled from counter.c."""
    executable = node.create_temporary_directory("counter") / "counter"
    source = Path(__file__).with_name("counter.c")
    node.run_command("gcc", "-O2", "-static", "-o", executable, source)
    return build_layer({"bin/counter": File(executable.read_bytes(), 0o755)})


def push_counter_image(registry: Registry) -> str:
    """Push busybox with /bin/counter to `registry`, and return the reference."""
    return registry.push_image("counter", [build_busybox_layer(), build_counter_layer()])


def restore_pod(
    cri: Client, path: Path, pod_config: Fields, containers: Mapping[str, Fields], **fields: Any
) -> tuple[Pod, dict[str, str]]:
    """Restore the checkpoint at `path` as `pod_config`. Return the pod and container IDs by name.

    `containers` has the keywords of `Client.build_container_config` by name. `fields` are added to
    the request.
    """
    configs = [
        cri.build_container_config(Pod("", pod_config), name=name, **keywords)
        for name, keywords in containers.items()
    ]
    response = cri.RestorePod(
        checkpoint_path=str(path), config=pod_config, container_configs=configs, **fields
    )
    cri.pod_ids.append(response.pod_sandbox_id)
    container_ids = {entry.name: entry.container_id for entry in response.restored_containers}
    return Pod(response.pod_sandbox_id, pod_config), container_ids


def checkpoint_pod(
    cri: Client, pod: Pod, container_ids: Mapping[str, str], path: Path, **fields: Any
) -> None:
    """Checkpoint the `container_ids` (by name) of `pod` into `path`, which is created if missing.

    `fields` are added to the request.
    """
    path.mkdir(exist_ok=True)
    cri.CheckpointPod(
        pod_sandbox_id=pod.id,
        container_ids=container_ids.values(),
        output_path=str(path),
        **fields,
    )


def start_containers(cri: Client, pod: Pod, containers: Mapping[str, Fields]) -> dict[str, str]:
    """Start `containers`, as `restore_pod` describes them, in `pod`. Return their IDs by name."""
    return {
        name: cri.start_container(pod, name=name, **keywords)
        for name, keywords in containers.items()
    }


def wait_for_new_lines(cri: Client, container_id: str, line_count: int = 2) -> None:
    """Wait until `container_id` has logged `line_count` more lines, so that it is not frozen."""
    expected_count = len(cri.read_log_lines(container_id)) + line_count
    node.wait_until(
        lambda: len(cri.read_log_lines(container_id)) >= expected_count,
        f"{line_count} more lines from container {container_id}",
    )
