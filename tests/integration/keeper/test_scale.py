"""Restarts of the daemon, the keeper and the reaper on a node with over a thousand pods."""

import marshal
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.keeper import protocol, transport
from cri_shim.linux.filesystem import closing_fd
from testing.node import wait_until
from tests.keeper_processes import find_pid

POD_COUNT = 1100


@pytest.mark.slow
def test_the_daemon_restarts_with_1100_netns_threads(daemon):
    shim = daemon(runtime="crun")
    container = shim.cri.start_container(shim.cri.run_default_pod())
    with (
        socket.socket(
            fileno=transport.connect_to_path(f"{shim.state}/keeper/socket").detach()
        ) as client,
        closing_fd(os.open("/proc/self/ns/net", os.O_RDONLY)) as netns_fd,
    ):
        client.setblocking(True)
        for index in range(POD_COUNT):
            request = index + 1, protocol.START_NETNS_THREAD, {"name": f"{index:064x}"}
            transport.send_with_fds(client, marshal.dumps(request), [netns_fd])
            assert marshal.loads(client.recv(1000))[1] == protocol.REPLY_RESULT
    keeper_pid = find_pid(shim, "keeper")
    reaper_pid = find_pid(shim, "reaper")
    assert len(os.listdir(f"/proc/{reaper_pid}/task")) > POD_COUNT
    shim.kill()
    shim.start()
    assert shim.cri.exec_shell(container, "echo alive") == "alive\n"
    assert find_pid(shim, "keeper") == keeper_pid
    wait_until(
        lambda: len(os.listdir(f"/proc/{reaper_pid}/task")) == 1, "unknown pods' threads to end"
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_restarts_and_upgrades_with_1100_running_pods(daemon):
    shim = daemon(runtime="crun", network="cni")
    (shim.cni_conf_dir / "10-bridge.conflist").write_text(
        f'{{"cniVersion": "1.0.0", "name": "many", "plugins": [{{"type": "ptp", "ipam": '
        f'{{"type": "host-local", "subnet": "{shim.cni_subnet}", "dataDir": '
        f'"{shim.directory}/ipam"}}}}]}}'
    )  # a bridge has at most 1,023 ports
    shim.stop()
    shim.start()

    def start_pod(_):
        container = shim.cri.start_container(pod := shim.cri.run_default_pod())
        request = tasks_api.GetRequest(container_id=pod.id).SerializeToString()
        shim.cri.channel.unary_unary("/containerd.services.tasks.v1.Tasks/Get")(request)
        return container

    with ThreadPoolExecutor(4) as pool:
        containers = list(pool.map(start_pod, range(POD_COUNT)))
    for role, signal_number in (("keeper", signal.SIGTERM), ("keeper", 9), ("reaper", 9)):
        shim.kill()
        keeper_pid = find_pid(shim, "keeper")
        os.kill(find_pid(shim, role), signal_number)
        wait_until(lambda keeper_pid=keeper_pid: find_pid(shim, "keeper") not in (keeper_pid, None))
        shim.start()
        for container in (containers[0], containers[-1]):
            shim.cri.exec_shell(container, f"echo {role}{signal_number} >/proc/1/fd/1")
            shim.cri.wait_for_log(container, f"{role}{signal_number}")
    descriptors = list(Path(f"/proc/{find_pid(shim, 'keeper')}/fd").iterdir())
    assert len(descriptors) < 6 * POD_COUNT
    assert "does not answer" not in shim.log
