"""Parsing of CNI files, results and port mappings, and address arithmetic."""

import json
from ipaddress import ip_network

import msgspec
import pytest

from cri_shim.api import cri_pb2 as cri
from cri_shim.config.bridge import BridgeConfig
from cri_shim.errors import InvalidRequest, NetworkNotReady
from cri_shim.network.bridge.ipam import PodSubnets, infer_cluster_cidrs, select_peer_cidrs
from cri_shim.network.cni import arguments, config_list
from cri_shim.network.port_mappings import parse_host_ports

CONFIG_LIST = {"cniVersion": "1.0.0", "name": "net", "plugins": [{"type": "bridge"}]}


def test_the_first_configuration_by_name_is_used_as_editors_save_it(tmp_path):
    (tmp_path / "00-notes.txt").write_text("")
    (tmp_path / "05-directory.conf").mkdir()
    (tmp_path / "10-a.json").write_text(
        json.dumps(CONFIG_LIST, indent=1), "utf-8-sig", newline="\r\n"
    )
    (tmp_path / "20-b.conflist").write_text(json.dumps(CONFIG_LIST | {"name": "other"}))
    assert config_list.load_config_list(tmp_path).name == "net"


@pytest.mark.parametrize(
    ("inlined_only", "expected"), [(False, ["bridge", "x"]), (True, ["bridge"])]
)
def test_plugins_are_loaded_from_the_network_directory(tmp_path, inlined_only, expected):
    (tmp_path / "a.conflist").write_text(
        json.dumps(CONFIG_LIST | {"loadOnlyInlinedPlugins": inlined_only})
    )
    (tmp_path / "net").mkdir()
    (tmp_path / "net/x.conf").write_text('{"type": "x"}')
    assert [plugin["type"] for plugin in config_list.load_config_list(tmp_path).plugins] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "truncated"),
        ("[]", "Expected `object`"),
        ({"name": "../x"}, "not a valid network name"),
        ({"plugins": []}, "names no plugin"),
        ({"plugins": [{}]}, "`type`"),
        ({"plugins": [{"type": "../../bin/sh"}]}, "type"),
        ({"cniVersion": "9.0.0"}, "cniVersion 9.0.0"),
    ],
)
def test_a_broken_first_file_is_named_and_not_skipped(tmp_path, content, cause):
    text = content if isinstance(content, str) else json.dumps(CONFIG_LIST | content)
    (tmp_path / "a.conflist").write_text(text)
    (tmp_path / "b.conflist").write_text(json.dumps(CONFIG_LIST))
    with pytest.raises(NetworkNotReady, match=rf"a\.conflist: .*{cause}"):
        config_list.load_config_list(tmp_path)


def build_ingress_limits(quantity):
    network_config = config_list.NetworkConfigList(
        "net", "1.0.0", [{"capabilities": {"bandwidth": True}}], True
    )
    config = cri.PodSandboxConfig(annotations={"kubernetes.io/ingress-bandwidth": quantity})
    return arguments.build_capability_args(network_config, config, [])["bandwidth"]


@pytest.mark.parametrize(
    ("quantity", "rate"), [("1k", 1000), ("1.5M", 1500000), ("2Mi", 2097152), ("1e6", 1000000)]
)
def test_bandwidth_annotations_are_parsed(quantity, rate):
    assert build_ingress_limits(quantity) == {"ingressRate": rate, "ingressBurst": 2**32 - 1}


@pytest.mark.parametrize("quantity", ["", "fast", "10MB", "-1M", "999", "2P", "1e999"])
def test_invalid_bandwidth_is_rejected(quantity):
    with pytest.raises(InvalidRequest, match="ingress-bandwidth"):
        build_ingress_limits(quantity)


def test_a_name_cannot_add_an_argument():
    with pytest.raises(InvalidRequest, match="K8S_POD_NAME"):
        arguments.build_cni_args("id", cri.PodSandboxMetadata(name="a;IP=10.0.0.9"))


def test_only_eth0_addresses_are_reported_with_ipv4_first():
    listed = [(0, "10.0.0.1/8"), (1, "fd00::2/64"), (1, "10.0.0.2/8"), (2, "10.0.0.3/8")]
    result = {
        "interfaces": [{"name": name} for name in ("cni0", "eth0", "net1")],
        "ips": [{"interface": index, "address": address} for index, address in listed],
    }
    assert arguments.parse_pod_addresses("net", result) == ["10.0.0.2", "fd00::2"]


@pytest.mark.parametrize(
    "change",
    [
        {"host_port": -1},
        {"host_port": 65536},
        {"container_port": 0},
        {"protocol": 7},
        {"host_ip": "1.2.3.4 accept"},
    ],
)
def test_a_bad_port_mapping_names_its_field(change):
    mapping = {"host_port": 1, "container_port": 1} | change
    with pytest.raises(InvalidRequest, match=next(iter(change))):
        parse_host_ports(cri.PodSandboxConfig(port_mappings=[mapping]))


def test_ipv6_zone_cannot_inject_text_into_the_rules():
    mapping = {"host_port": 1, "container_port": 1, "host_ip": "FD00:0::1%x; flush ruleset"}
    assert parse_host_ports(cri.PodSandboxConfig(port_mappings=[mapping]))[0].host_ip == "fd00::1"


def test_the_smaller_range_limits_the_host_offsets():
    assert list(PodSubnets.from_cidrs(["fd00::/64", "10.0.0.0/29"]).iterate_offsets_after(4)) == [
        5,
        6,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize(
    ("pod_cidr", "lan", "cluster"),
    [
        ("10.244.3.0/24", "192.168.1.0/24", "10.244.0.0/16"),
        ("192.168.200.0/24", "192.168.1.0/24", "192.168.128.0/17"),
        ("10.0.0.0/12", "fe80::/64", "10.0.0.0/12"),
        ("fd00:1:2:3::/64", "10.0.0.0/8", "fd00:1:2::/48"),
    ],
)
def test_the_inferred_cluster_cidr_excludes_the_nodes_lan(pod_cidr, lan, cluster):
    assert infer_cluster_cidrs([ip_network(pod_cidr)], [ip_network(lan)]) == [ip_network(cluster)]


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"name": 'a"b'}, "name"),
        ({"name": "sixteen-letters-"}, "name"),
        ({"ranges": ["10.1.0.0/24", "10.2.0.0/24"]}, "IPv4 range"),
        ({"ranges": ["10.0.0.1/24"]}, "host bits"),
        ({"ranges": ["10.0.0.0/31"]}, "no room"),
        ({"ranges": ["127.0.0.0/8"]}, "ordinary"),
        ({"cluster_ranges": ["junk"]}, "junk"),
        ({"mtu": 1000}, "1280"),
    ],
)
def test_invalid_bridge_settings_are_rejected(section, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        msgspec.convert(section, BridgeConfig)


def test_only_routes_that_resemble_a_nodes_pod_cidr_are_peers():
    gateways = {
        "10.245.2.0/24": "peer",
        "0.0.0.0/0": "peer",
        "10.20.30.0/24": "too distant",
        "10.246.0.0/16": "other size",
        "10.247.1.0/24": "router",
        "10.247.2.0/24": "router",
    }
    routes = [(ip_network(cidr), gateway) for cidr, gateway in gateways.items()]
    peer_ranges = select_peer_cidrs([ip_network("10.244.1.0/24")], routes)
    assert peer_ranges == [ip_network("10.245.2.0/24")]


def test_a_configuration_is_decoded_as_go_decodes_it(tmp_path):
    (tmp_path / "a.conf").write_bytes(
        b"""{"Name": "old", "NAME": "net", "CNIVersion": "0.4.0", "cniVersions": null,
        "Type": "bridge", "Capabilities": {"portMappings": true}, "comment": "caf\xe9"}"""
    )
    loaded = config_list.load_config_list(tmp_path)
    (plugin,) = loaded.plugins
    assert (loaded.name, loaded.version, plugin["type"]) == ("net", "0.4.0", "bridge")
    declared = arguments.filter_declared_capabilities(plugin, {"portMappings": [1], "dns": 2})
    assert declared == {"portMappings": [1]}


@pytest.mark.parametrize(("value", "expected"), [("True", False), ("false", True), (None, True)])
def test_disable_gc_may_be_a_string_or_null(tmp_path, value, expected):
    (tmp_path / "a.conflist").write_text(json.dumps(CONFIG_LIST | {"disableGC": value}))
    assert config_list.load_config_list(tmp_path).is_gc_enabled == expected


def test_result_keys_match_in_any_case():
    result = {"IPs": [{"Address": "10.0.0.2/8", "interface": None}], "interfaces": None}
    assert arguments.parse_pod_addresses("net", result) == ["10.0.0.2"]
