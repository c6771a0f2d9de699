"""Parsing the parts of a pod's configuration that every network provider uses."""

from ipaddress import ip_address

import msgspec

from cri_shim.api import cri_pb2 as cri
from cri_shim.errors import InvalidRequest

_PROTOCOLS: dict[int, str] = {cri.TCP: "tcp", cri.UDP: "udp", cri.SCTP: "sctp"}


class HostPort(msgspec.Struct, frozen=True):
    """A requested host port. As JSON, it is an entry of CNI's `portMappings`."""

    host_port: int = msgspec.field(name="hostPort")
    container_port: int = msgspec.field(name="containerPort")
    protocol: str = msgspec.field(name="protocol")
    host_ip: str = msgspec.field(name="hostIP")

    def __str__(self) -> str:
        suffix = f" on {self.host_ip}" if self.host_ip else ""
        return f"host port {self.host_port}/{self.protocol}{suffix}"


def parse_host_ports(config: cri.PodSandboxConfig) -> list[HostPort]:
    """Return the distinct host ports in `config`. kubelet also lists ports that have none."""
    return list(
        dict.fromkeys(
            _parse_port_mapping(mapping) for mapping in config.port_mappings if mapping.host_port
        )
    )


def _parse_port_mapping(mapping: cri.PortMapping) -> HostPort:
    for field_name in "host_port", "container_port":
        if not 0 < (number := getattr(mapping, field_name)) < 65536:
            raise InvalidRequest(f"port_mappings: {field_name} {number} is not between 1 and 65535")
    if mapping.protocol not in _PROTOCOLS:
        raise InvalidRequest(
            f"port_mappings: unknown protocol {mapping.protocol}; expected TCP, UDP or SCTP"
        )
    protocol = _PROTOCOLS[mapping.protocol]
    return HostPort(
        mapping.host_port, mapping.container_port, protocol, _parse_host_ip(mapping.host_ip)
    )


def _parse_host_ip(text: str) -> str:
    try:
        # The conversion to bytes drops an IPv6 zone, which may be any text.
        return text and str(ip_address(ip_address(text).packed))
    except ValueError as error:
        raise InvalidRequest(f"port_mappings: host_ip {error}") from None


def is_kubelet_pod(config: cri.PodSandboxConfig) -> bool:
    """Whether kubelet manages the pod, and so replaces a sandbox that is not ready."""
    return "kubernetes.io/config.source" in config.annotations
