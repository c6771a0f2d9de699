"""Building a pod's CNI arguments, and parsing the CNI result."""

import math
import re
from collections.abc import Mapping, Sequence
from ipaddress import ip_interface

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest, NetworkFailed
from cri_shim.network.cni.config_list import JsonObject, NetworkConfigList
from cri_shim.network.port_mappings import parse_host_ports
from cri_shim.network.provider import POD_INTERFACE
from cri_shim.util.go_json import decode_json

_UNLIMITED_BURST = 2**32 - 1
_MULTIPLIERS = {"": 1, "m": 0.001}
_MULTIPLIERS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_MULTIPLIERS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(r"(\+?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?)([A-Za-z]*)", re.ASCII)


class _IpConfig(msgspec.Struct):
    address: str
    interface: int | None = None


class _InterfaceConfig(msgspec.Struct):
    name: str = ""


class _LegacyAddress(msgspec.Struct):
    ip: str


class _CniResult(msgspec.Struct):
    interfaces: list[_InterfaceConfig] | None = None
    ips: list[_IpConfig] | None = None
    ip4: _LegacyAddress | None = None  # ip4 and ip6 are from versions before 0.3.0
    ip6: _LegacyAddress | None = None


def build_cni_args(pod_id: str, metadata: cri.PodSandboxMetadata) -> str:
    """Build CNI_ARGS from `pod_id` and `metadata`. Raise `InvalidRequest` on a delimiter."""
    pairs = {
        "IgnoreUnknown": "1",
        "K8S_POD_NAMESPACE": metadata.namespace,
        "K8S_POD_NAME": metadata.name,
        "K8S_POD_INFRA_CONTAINER_ID": pod_id,
        "K8S_POD_UID": metadata.uid,
    }
    for key, value in pairs.items():
        if re.search("[;=\0]", value):  # CNI_ARGS has no quoting
            raise InvalidRequest(f"metadata: {key} {value!r} must hold no ';', '=' or NUL for CNI")
    return ";".join(f"{key}={value}" for key, value in pairs.items())


def build_capability_args(
    config_list: NetworkConfigList, config: cri.PodSandboxConfig, pod_cidrs: Sequence[str]
) -> JsonObject:
    """Return each capability value that `config` sets and a plugin in `config_list` declares."""
    dns = config.dns_config
    values = {
        "portMappings": msgspec.to_builtins(parse_host_ports(config)),
        "bandwidth": _parse_bandwidth_limits(config.annotations),
        "dns": {
            name: list(value)
            for name in ("servers", "searches", "options")
            if (value := getattr(dns, name))
        },
        "cgroupPath": config.linux.cgroup_parent,
        "io.kubernetes.cri.pod-annotations": dict(config.annotations),
        "ipRanges": [[{"subnet": subnet}] for subnet in pod_cidrs],
    }
    used = {name: value for name, value in values.items() if value}
    return {
        name: value
        for plugin in config_list.plugins
        for name, value in filter_declared_capabilities(plugin, used).items()
    }


def filter_declared_capabilities(plugin: JsonObject, values: JsonObject) -> JsonObject:
    """Return the entries of `values` that `plugin` lists under `capabilities`."""
    declared = plugin.get("capabilities") or {}
    return {name: value for name, value in values.items() if declared.get(name)}


def parse_pod_addresses(network_name: str, result: JsonObject) -> list[str]:
    """Return the pod interface's addresses in `result`, starting with the first IPv4 one."""
    try:
        parsed = decode_json(msgspec.json.encode(result), _CniResult)
        pod_interface_indexes = {None, -1} | {
            index
            for index, interface in enumerate(parsed.interfaces or [])
            if interface.name == POD_INTERFACE
        }
        listed = [legacy.ip for legacy in (parsed.ip4, parsed.ip6) if legacy]
        listed += [ip.address for ip in parsed.ips or [] if ip.interface in pod_interface_indexes]
        addresses = [ip_interface(address).ip for address in listed]
    except ValueError as error:
        raise NetworkFailed(
            f"CNI network {network_name} gave an invalid result: {error}"
        ) from error
    if not addresses:
        raise NetworkFailed(f"CNI network {network_name} gave {POD_INTERFACE} no address")
    primary = min(addresses, key=lambda address: address.version)
    return [str(address) for address in dict.fromkeys([primary, *addresses])]


def _parse_bandwidth_limits(annotations: Mapping[str, str]) -> dict[str, int]:
    limits = {}
    for direction in "ingress", "egress":
        if (key := f"kubernetes.io/{direction}-bandwidth") in annotations:
            limits[f"{direction}Rate"] = _parse_bits_per_second(key, annotations[key])
            limits[f"{direction}Burst"] = _UNLIMITED_BURST
    return limits


def _parse_bits_per_second(key: str, quantity: str) -> int:
    match = _QUANTITY.fullmatch(quantity)
    rate = float(match[1]) * _MULTIPLIERS.get(match[2], math.nan) if match else math.nan
    if not 1e3 <= rate <= 1e15:
        raise InvalidRequest(f"annotation {key}: {quantity!r} is not a quantity from 1k to 1P")
    return round(rate)
