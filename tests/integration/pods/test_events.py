"""GetContainerEvents through the daemon."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from testing.assertions import assert_rpc_error
from testing.client import Client


def test_client_that_stops_reading_is_disconnected(cri):
    """gRPC must apply backpressure, or the backlog would grow in its buffers instead."""
    pod = cri.run_default_pod(annotations={"padding": "x" * (2 << 20)})
    client = Client(cri.socket_path)
    with client.channel:
        stream = client.GetContainerEvents()
        with ThreadPoolExecutor(1) as executor:
            first_event = executor.submit(next, stream)
            while not first_event.done():
                cri.RemoveContainer(container_id=cri.create_container(pod))
        for _ in range(16):
            cri.RemoveContainer(container_id=cri.create_container(pod))
        with assert_rpc_error(grpc.StatusCode.RESOURCE_EXHAUSTED, "too far behind"):
            for _ in range(16):
                next(stream)
