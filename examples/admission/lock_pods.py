#!/usr/bin/env python3
"""A gRPC plugin: deny exec, attach and port-forward for pods with the label `locked=true`.

Run it as `lock_pods.py /run/lock-pods.sock`, with the Python that has cri-shim installed.

[[admission.plugins]]
socket = "/run/lock-pods.sock"
rpcs = ["Exec", "Attach", "PortForward"]
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from cri_shim.api import admission_pb2, admission_pb2_grpc, cri_pb2


class LockPods(admission_pb2_grpc.AdmissionServicer):
    """The service of protos/admission.proto."""

    def Admit(  # noqa: N802
        self, request: admission_pb2.AdmitRequest, context: grpc.ServicerContext
    ) -> admission_pb2.AdmitResponse:
        """Deny `request` if it opens a stream to a locked pod."""
        pod = cri_pb2.PodSandboxConfig()
        request.pod.Unpack(pod)
        if request.rpc in ("Exec", "Attach", "PortForward") and pod.labels.get("locked") == "true":
            message = f"pod {pod.metadata.name} is locked"
            return admission_pb2.AdmitResponse(allowed=False, reason="Locked", message=message)
        return admission_pb2.AdmitResponse(allowed=True)


if __name__ == "__main__":
    os.umask(0o077)
    server = grpc.server(ThreadPoolExecutor(4))
    admission_pb2_grpc.add_AdmissionServicer_to_server(LockPods(), server)
    server.add_insecure_port(f"unix:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
