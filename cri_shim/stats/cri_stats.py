"""Conversion of samples to CRI stats messages. Fields that kubelet requires are always set."""

from weakref import WeakKeyDictionary

from cri_shim.api import cri_pb2 as cri
from cri_shim.cgroups.stats import PsiStats
from cri_shim.pods.container import Container
from cri_shim.pods.pod import Pod
from cri_shim.stats.collector import CgroupSample, ContainerSample, PodSample
from cri_shim.stats.network_stats import InterfaceStats

_serialized_attributes: WeakKeyDictionary[Pod | Container, bytes] = WeakKeyDictionary()


def fill_container_stats(
    stats: cri.ContainerStats, sample: ContainerSample, mountpoint: str
) -> None:
    """Fill `stats` from `sample`. `mountpoint` identifies the writable layer's filesystem."""
    container, cgroup_sample, disk = sample
    _fill_attributes(stats.attributes, container)
    layer = stats.writable_layer
    layer.timestamp = disk.timestamp
    layer.fs_id.mountpoint = mountpoint
    layer.used_bytes.value = disk.size
    layer.inodes_used.value = disk.inode_count
    if cgroup_sample:
        _fill_usage(stats, cgroup_sample)
        swap = stats.swap
        usage = cgroup_sample.usage
        swap.timestamp = cgroup_sample.timestamp
        swap.swap_usage_bytes.value = usage.swap_bytes
        if usage.swap_limit is not None:
            swap.swap_available_bytes.value = max(usage.swap_limit - usage.swap_bytes, 0)


def fill_pod_stats(stats: cri.PodSandboxStats, sample: PodSample, mountpoint: str) -> None:
    """Fill `stats` from `sample`, including its containers, whose layers are on `mountpoint`."""
    pod, cgroup_sample, interfaces, containers = sample
    _fill_attributes(stats.attributes, pod)
    linux = stats.linux
    _fill_usage(linux, cgroup_sample)
    linux.process.timestamp = cgroup_sample.timestamp
    linux.process.process_count.value = cgroup_sample.usage.task_count
    if interfaces:
        network = linux.network
        network.timestamp = cgroup_sample.timestamp
        _fill_interface(network.default_interface, interfaces[0])
        for interface in interfaces:
            _fill_interface(network.interfaces.add(), interface)
    for container in containers:
        fill_container_stats(linux.containers.add(), container, mountpoint)


def _fill_attributes(
    attributes: cri.ContainerAttributes | cri.PodSandboxAttributes,
    owner: Pod | Container,
) -> None:
    """The attributes of `owner` never change, and protobuf copies a map in Python."""
    if serialized := _serialized_attributes.get(owner):
        attributes.MergeFromString(serialized)
        return
    list_item = (
        cri.ListPodSandboxResponse.FromString(owner.list_item).items[0]
        if isinstance(owner, Pod)
        else cri.ListContainersResponse.FromString(owner.list_item).containers[0]
    )
    attributes.id = list_item.id
    attributes.metadata.SetInParent()
    attributes.metadata.MergeFromString(list_item.metadata.SerializeToString())
    attributes.labels.MergeFrom(list_item.labels)
    attributes.annotations.MergeFrom(list_item.annotations)
    _serialized_attributes[owner] = attributes.SerializeToString()


def _fill_usage(
    stats: cri.ContainerStats | cri.LinuxPodSandboxStats, cgroup_sample: CgroupSample
) -> None:
    cpu = stats.cpu
    memory = stats.memory
    usage = cgroup_sample.usage
    cpu.timestamp = cgroup_sample.timestamp
    memory.timestamp = cgroup_sample.timestamp
    cpu.usage_core_nano_seconds.value = usage.cpu_nanoseconds
    if cgroup_sample.nano_cores is not None:
        cpu.usage_nano_cores.value = cgroup_sample.nano_cores
    memory.usage_bytes.value = usage.memory_bytes
    memory.rss_bytes.value = usage.rss
    working_set = usage.working_set
    memory.working_set_bytes.value = working_set
    memory.page_faults.value = usage.page_faults
    memory.major_page_faults.value = usage.major_page_faults
    if usage.memory_limit is not None:
        memory.available_bytes.value = max(usage.memory_limit - working_set, 0)
    if usage.cpu_pressure:
        stats.io.timestamp = cgroup_sample.timestamp
        _fill_pressure(cpu.psi, usage.cpu_pressure)
        _fill_pressure(memory.psi, usage.memory_pressure)
        _fill_pressure(stats.io.psi, usage.io_pressure)


def _fill_pressure(psi: cri.PsiStats, pressure: PsiStats) -> None:
    for stall_type, stall in pressure.items():
        data = psi.Full if stall_type == "full" else psi.Some
        data.Avg10, data.Avg60, data.Avg300, data.Total = stall


def _fill_interface(usage: cri.NetworkInterfaceUsage, interface: InterfaceStats) -> None:
    usage.name, received, sent = interface
    usage.rx_bytes.value = received.byte_count
    usage.rx_errors.value = received.error_count
    usage.tx_bytes.value = sent.byte_count
    usage.tx_errors.value = sent.error_count
