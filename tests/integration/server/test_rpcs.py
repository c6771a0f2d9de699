"""What the RPC layer does for every handler."""

import json

import grpc

from cri_shim.api import cri_pb2 as api

METHODS = [
    method for service in api.DESCRIPTOR.services_by_name.values() for method in service.methods
]


def test_every_rpc_handles_an_empty_request(cri):
    codes = set()
    for method in METHODS:
        if method.name == "GetContainerEvents":  # It would wait for an event.
            continue
        try:
            response = getattr(cri, method.name)()
            if method.server_streaming:
                list(response)
        except grpc.RpcError as error:
            codes.add(error.code().name)
    assert codes <= {"INVALID_ARGUMENT", "NOT_FOUND"}


def test_log_lines_name_the_rpc_pod_and_container(shared_daemon):
    cri = shared_daemon.cri
    pod = cri.run_default_pod()
    container = cri.start_container(pod)
    cri.StopContainer(container_id=container[:12], timeout=0)
    cri.StopPodSandbox(pod_sandbox_id=pod.id[:12])
    lines = [json.loads(line) for line in shared_daemon.log.splitlines() if pod.id in line]
    rpc_lines = [line for line in lines if line["event"] != "container exited"]
    assert [(line["rpc"], line["pod"], line.get("container")) for line in rpc_lines] == [
        ("RunPodSandbox", pod.id, None),
        ("CreateContainer", pod.id, container),
        ("StartContainer", pod.id, container),
        ("StopContainer", pod.id, container),
        ("StopPodSandbox", pod.id, None),
    ]
