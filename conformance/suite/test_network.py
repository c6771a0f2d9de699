"""Pod addresses, connectivity and host ports."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import urllib3

from cri_shim.api import cri_pb2 as api
from testing.node import find_free_port, wait_until


def start_http_server(cri, pod, text="hello"):
    container = cri.start_container(
        pod, f"echo {text} > /tmp/index.html; exec httpd -f -h /tmp -p 8080"
    )
    wait_until(lambda: fetch_page(cri.get_pod_ip(pod), 8080), "the pod's server")
    return container


def fetch_page(address, port):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"http://{address}:{port}", retries=False, timeout=2).data
    return None


def get_node_address(cri, pod):
    """Return the node's address on the network of `pod`."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((cri.get_pod_ip(pod), 9))
        return probe.getsockname()[0]


def run_pod_with_host_port(cri, port, **fields):
    return cri.run_default_pod(
        port_mappings=[{"container_port": 8080, "host_port": port, **fields}]
    )


def test_status_has_the_address_of_eth0(cri, pod):
    assert f"inet {cri.get_pod_ip(pod)}/" in cri.run_and_get_output(pod, "ip address show eth0")


def test_loopback_and_default_route(cri, pod):
    output = cri.run_and_get_output(pod, "ip link show lo; ip route")
    assert "LOOPBACK,UP" in output
    assert "default via" in output


def test_concurrent_pods_get_different_addresses(cri):
    with ThreadPoolExecutor(8) as pool:
        addresses = set(pool.map(lambda _: cri.get_pod_ip(cri.run_default_pod()), range(8)))
    assert len(addresses - {""}) == 8


def test_pods_reach_each_other(cri, pod):
    start_http_server(cri, pod)
    assert (
        cri.run_and_get_output(cri.run_default_pod(), f"wget -qO- {cri.get_pod_ip(pod)}:8080")
        == "hello\n"
    )


def test_containers_of_a_pod_share_loopback(cri, pod):
    start_http_server(cri, pod)
    assert cri.run_and_get_output(pod, "wget -qO- 127.0.0.1:8080") == "hello\n"


def test_tcp_host_port_is_forwarded(cri):
    start_http_server(cri, pod := run_pod_with_host_port(cri, port := find_free_port()))
    assert fetch_page(get_node_address(cri, pod), port) == b"hello\n"


def test_host_port_is_reusable_after_pod_stop(cri):
    port = find_free_port()
    for text in ("first", "second"):
        container = start_http_server(cri, pod := run_pod_with_host_port(cri, port), text)
        assert fetch_page(get_node_address(cri, pod), port) == f"{text}\n".encode()
        cri.StopContainer(container_id=container, timeout=0)
        cri.StopPodSandbox(pod_sandbox_id=pod.id)


def test_pod_reaches_its_own_host_port(cri):
    container = start_http_server(cri, pod := run_pod_with_host_port(cri, port := find_free_port()))
    assert (
        cri.exec_shell(container, f"timeout 20 wget -qO- {get_node_address(cri, pod)}:{port}")
        == "hello\n"
    )


def test_udp_host_port_is_forwarded(cri):
    pod = run_pod_with_host_port(cri, port := find_free_port(), protocol=api.UDP)
    container = cri.start_container(pod)

    def send_and_count_datagrams():
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.sendto(b"probe", (get_node_address(cri, pod), port))
        # Nothing listens in the pod, so its kernel counts the datagram as one for a closed port.
        names, values = cri.exec_shell(container, "grep ^Udp: /proc/net/snmp").splitlines()
        return int(values.split()[names.split().index("NoPorts")])

    wait_until(send_and_count_datagrams, "a datagram")


def test_mappings_without_host_port_do_not_conflict(cri):
    assert cri.get_pod_ip(run_pod_with_host_port(cri, 0)) != cri.get_pod_ip(
        run_pod_with_host_port(cri, 0)
    )
