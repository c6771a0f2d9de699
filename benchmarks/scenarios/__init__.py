"""The scenarios, by group."""

from collections.abc import Callable

from benchmarks.bench import BenchmarkContext
from benchmarks.scenarios import (
    agents,
    commands,
    https,
    images,
    kubelet,
    large_node,
    large_store,
    lifecycle,
    logs,
    max_pods,
    nri,
    pod_variants,
    pressure,
    pulls,
    streams,
)

GROUPS: dict[str, list[Callable[[BenchmarkContext], None]]] = {
    "lifecycle": [lifecycle.measure_sequential_pods, lifecycle.measure_after_idle],
    "full": [max_pods.measure_full_node],
    "large": [large_node.measure_start_beside_pods],
    "capacity": [large_node.measure_capacity],
    "dirty": [pressure.measure_beside_dirty_pages],
    "pressure": [
        pressure.measure_saturated_cpu,
        pressure.measure_saturated_disk,
        pressure.measure_log_flood,
    ],
    "logs": [logs.measure_one_container, logs.measure_fifty_containers],
    "pulls": [pulls.measure_many_files, pulls.measure_large_files],
    "https": [https.measure_large_images],
    "latency": [https.measure_pulls_with_latency],
    "images": [
        images.measure_tiny_image,
        images.measure_zstd_image,
        images.measure_hundred_layers,
        images.measure_cached_pull,
        images.measure_concurrent_pulls,
    ],
    "shapes": [
        pod_variants.measure_four_containers,
        pod_variants.measure_volumes,
        pod_variants.measure_host_ports,
        pod_variants.measure_host_network,
        pod_variants.measure_shared_pid_namespace,
        lifecycle.measure_resource_update,
        lifecycle.measure_event_latency,
    ],
    "userns": [pod_variants.measure_user_namespace],
    "streams": [
        streams.measure_exec_setup,
        streams.measure_exec_throughput,
        streams.measure_port_forward,
    ],
    "nri": [nri.measure_with_plugins],
    "agents": [agents.measure_containerd_api],
    "restart": [max_pods.measure_restart],
    "commands": [commands.measure_commands],
    "store": [large_store.measure_large_store],
    "kubelet": [kubelet.measure_with_kubelet],
}
