"""`containers.log_bytes_per_second` through the daemon and the keeper."""

import os
import signal
import time

from cri_shim.api import cri_pb2 as api
from testing.node import wait_until
from tests.keeper_processes import wait_for_pid

RATE = 8192


def test_limit_survives_restarts_and_spares_other_pods(daemon):
    shim = daemon(runtime="crun", toml=f"containers.log_bytes_per_second = {1 << 40}")
    cri = shim.cri
    pod = cri.run_host_network_pod(annotations={"cri-shim/log-bytes-per-second": "8Ki"})
    start_time = time.monotonic()
    flooder = cri.start_container(pod, ["seq", "100000000"])
    log_path = cri.get_container_status(flooder).log_path
    other_output = cri.run_and_get_output(cri.run_host_network_pod(), ["seq", "100000"])
    assert other_output.split() == list(map(str, range(1, 100_001)))

    shim.stop()
    keeper_pid = wait_for_pid(shim, "keeper")
    os.kill(keeper_pid, signal.SIGTERM)
    wait_until(lambda: wait_for_pid(shim, "keeper") != keeper_pid, "the next keeper")
    shim.start()
    size_after_restart = os.path.getsize(log_path)
    wait_until(lambda: os.path.getsize(log_path) > size_after_restart + RATE, "more output")
    # An upper bound, which a slow machine only loosens. Each keeper grants one burst.
    assert os.path.getsize(log_path) <= RATE * (time.monotonic() - start_time + 2.1)
    assert cri.get_container_status(flooder).state == api.CONTAINER_RUNNING

    cri.StopContainer(container_id=flooder, timeout=0)
    numbers = cri.read_logs(flooder).split("\n")[:-1]
    assert numbers == list(map(str, range(1, len(numbers) + 1)))
