"""Start and teardown of pods with non-default configurations."""

import time
from typing import Any

from benchmarks.bench import BenchmarkContext, require_condition
from cri_shim.api import cri_pb2 as api
from testing import node
from testing.client import Fields

_EXEC_DELAY_SECONDS = 0.05  # a runtime may respond just before the process calls execve


def measure_four_containers(bench: BenchmarkContext) -> None:
    """Time a pod with four containers."""
    _measure_lifecycle(bench, "four containers", {}, container_count=4)


def measure_volumes(bench: BenchmarkContext) -> None:
    """Time a pod whose container has ten bind mounts."""
    paths = [bench.cri.log_root / f"volume{index}" for index in range(10)]
    for path in paths:
        path.mkdir()
    mounts = [{"container_path": f"/{path.name}", "host_path": str(path)} for path in paths]
    _measure_lifecycle(bench, "ten volumes", {}, mounts=mounts)


def measure_host_ports(bench: BenchmarkContext) -> None:
    """Time a pod with two host ports."""
    ports = [{"container_port": port, "host_port": node.find_free_port()} for port in (80, 443)]
    _measure_lifecycle(bench, "host ports", {"port_mappings": ports})


def measure_host_network(bench: BenchmarkContext) -> None:
    """Time a pod in the node's network namespace."""
    _measure_lifecycle(
        bench, "host network", _build_namespace_config(network=api.NODE) | {"hostname": ""}
    )


def measure_shared_pid_namespace(bench: BenchmarkContext) -> None:
    """Time a pod whose containers share a PID namespace."""
    _measure_lifecycle(bench, "shared PID namespace", _build_namespace_config(pid=api.POD))


def measure_user_namespace(bench: BenchmarkContext) -> None:
    """Time a pod in a user namespace."""
    handlers = bench.cri.Status().runtime_handlers
    supported = any(handler.features.user_namespaces for handler in handlers if not handler.name)
    require_condition(supported, "the default handler has no user namespaces")
    ids = [{"host_id": 1 << 20, "container_id": 0, "length": 65536}]
    mapping = {"mode": api.POD, "uids": ids, "gids": ids}
    _measure_lifecycle(bench, "user namespace", _build_namespace_config(userns_options=mapping))


def _build_namespace_config(**options: Any) -> Fields:
    return {"linux": {"security_context": {"namespace_options": options}}}


def _measure_lifecycle(
    bench: BenchmarkContext, variant: str, config: Fields, container_count: int = 1, **fields: Any
) -> None:
    for _ in range(8):
        with bench.measure_time(f"Pod start: {variant}"):
            pod = bench.cri.run_default_pod(**config)
            for _ in range(container_count):
                bench.cri.start_container(pod, **fields)
        time.sleep(_EXEC_DELAY_SECONDS)
        bench.require_running_containers(container_count)
        with bench.measure_time(f"Pod teardown: {variant}"):
            bench.cri.remove_pod(pod)
        bench.require_running_containers(0)
