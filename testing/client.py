"""A blocking CRI client that creates pods as kubelet does."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf.message_factory import GetMessageClass

from cri_shim.api import cri_pb2 as api
from testing import node

type Fields = dict[str, Any]

SLEEP_COMMAND = ("sleep", "86400")
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),  # kubelet's limit
    ("grpc.default_authority", "localhost"),
    # A restarted runtime must not inherit the reconnection back-off of the previous process.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
_METHODS = {
    method.name: method
    for service in api.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Pod(NamedTuple):
    """A pod's id, and the config that it was created with."""

    id: str
    config: Fields


class LogLine(NamedTuple):
    """One record of a CRI log file."""

    time: str
    stream: str
    tag: str
    text: bytes


def merge_fields(base: Fields, changes: Fields) -> Fields:
    """Return `base` with `changes` merged in recursively. A value of None removes the field."""
    result = dict(base)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merge_fields(base[key], value) if is_nested else value
    return {key: value for key, value in result.items() if value is not None}


def read_log(path: str | Path) -> list[LogLine]:
    """Return the complete records of the CRI log file at `path`."""
    records = (line.split(b" ", 3) for line in Path(path).read_bytes().split(b"\n")[:-1])
    return [
        LogLine(timestamp.decode(), stream.decode(), tag.decode(), text)
        for timestamp, stream, tag, text in records
    ]


class Client:
    """Every RPC is a method that takes its request's fields as keywords, and a `deadline`.

    The lower-case methods are helpers. Their keywords are merged into a default config.
    """

    def __init__(self, socket: str | Path, image: str = "docker.io/library/busybox:latest") -> None:
        self.socket_path = Path(socket)
        self.image = image
        self.channel = grpc.insecure_channel(f"unix://{socket}", _CHANNEL_OPTIONS)
        self.pod_ids: list[str] = []
        """The pods that this client has created and not removed."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _METHODS:
            raise AttributeError(name)
        method = _METHODS[name]
        request_class = GetMessageClass(method.input_type)
        response_class = GetMessageClass(method.output_type)
        create_stub = (
            self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        )
        path = f"/{method.containing_service.full_name}/{name}"
        stub: Any = create_stub(path, request_class.SerializeToString, response_class.FromString)

        def call_method(deadline: float = 4 * node.DEFAULT_TIMEOUT, **fields: Any) -> Any:
            return stub(request_class(**fields), timeout=deadline)

        setattr(self, name, call_method)
        return call_method

    def is_serving(self) -> bool:
        """Return whether the runtime responds to Status."""
        with suppress(grpc.RpcError):
            return bool(self.Status(deadline=5).status.conditions)
        return False

    def is_condition_true(self, name: str) -> bool:
        """Return whether the runtime condition `name` is true."""
        return any(
            condition.type == name and condition.status
            for condition in self.Status().status.conditions
        )

    def pull_image(self, image: str = "", **fields: Any) -> str:
        """Pull `image`, or the default image, with the request `fields`. Return the image ref."""
        return str(self.PullImage(image={"image": image or self.image}, **fields).image_ref)

    @cached_property
    def log_root(self) -> Path:
        return node.create_temporary_directory("logs")

    @cached_property
    def is_systemd_cgroup(self) -> bool:
        return bool(self.RuntimeConfig().linux.cgroup_driver == api.SYSTEMD)

    def build_pod_config(self, name: str = "", **changes: Any) -> Fields:
        """Return the config of a pod called `name`, with `changes` merged in.

        By default a pod has its own network, and a PID namespace for each container.
        """
        uid = str(uuid.uuid4())
        name = name or f"pod-{uid[:8]}"
        (self.log_root / uid).mkdir()
        systemd_slice = f"/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice"
        config = {
            "metadata": {"name": name, "uid": uid, "namespace": "default"},
            "hostname": name,
            "log_directory": str(self.log_root / uid),
            "labels": {
                "io.kubernetes.pod.name": name,
                "io.kubernetes.pod.namespace": "default",
                "io.kubernetes.pod.uid": uid,
            },
            "annotations": {
                "kubernetes.io/config.source": "api",
                "kubernetes.io/config.seen": "2025-01-01T00:00:00.000000000Z",
            },
            "linux": {
                "cgroup_parent": systemd_slice if self.is_systemd_cgroup else f"/kubepods/pod{uid}",
                "security_context": {"namespace_options": {"pid": api.CONTAINER}},
            },
        }
        return merge_fields(config, changes)

    def run_default_pod(self, name: str = "", *, handler: str = "", **changes: Any) -> Pod:
        """Run a pod with `build_pod_config(name, **changes)` on the runtime `handler`."""
        return self.run_pod(self.build_pod_config(name, **changes), handler)

    def run_host_network_pod(self, **changes: Any) -> Pod:
        """Run a pod in the node's network namespace, with `changes` merged into its config."""
        linux = {"security_context": {"namespace_options": {"network": api.NODE}}}
        return self.run_default_pod(**merge_fields({"hostname": "", "linux": linux}, changes))

    def run_pod(self, config: Fields, handler: str = "") -> Pod:
        """Run a pod with `config` on the runtime `handler`, and track it in `pod_ids`."""
        pod_id = self.RunPodSandbox(config=config, runtime_handler=handler).pod_sandbox_id
        self.pod_ids.append(pod_id)
        return Pod(pod_id, config)

    def build_container_config(
        self, pod: Pod, command: str | Sequence[str] = SLEEP_COMMAND, name: str = "", **changes: Any
    ) -> Fields:
        """Return the config of the container `name` in `pod`, with `changes` merged in.

        A string `command` is run by sh. By default there is a memory limit and a seccomp profile.
        """
        name = name or f"main-{uuid.uuid4().hex[:6]}"
        if isinstance(image := changes.pop("image", self.image), str):
            image = {"image": image, "user_specified_image": image}
        pod_security = pod.config.get("linux", {}).get("security_context", {})
        config = {
            "metadata": {"name": name},
            "image": image,
            "command": ["sh", "-c", command] if isinstance(command, str) else list(command),
            "log_path": f"{name}.log",
            "labels": pod.config.get("labels", {}) | {"io.kubernetes.container.name": name},
            "annotations": {
                "io.kubernetes.container.hash": "0badcafe",
                "io.kubernetes.container.restartCount": "0",
            },
            "linux": {
                "resources": {"cpu_shares": 102, "memory_limit_in_bytes": 256 << 20},
                "security_context": {
                    "namespace_options": pod_security.get("namespace_options", {}),
                    "seccomp": {"profile_type": api.SecurityProfile.RuntimeDefault},
                },
            },
        }
        return merge_fields(config, changes)

    def create_container(
        self, pod: Pod, command: str | Sequence[str] = SLEEP_COMMAND, **changes: Any
    ) -> str:
        """Create a container of `pod` that runs `command`, with config `changes`. Return its id."""
        config = self.build_container_config(pod, command, **changes)
        response = self.CreateContainer(
            pod_sandbox_id=pod.id, config=config, sandbox_config=pod.config
        )
        return str(response.container_id)

    def start_container(
        self, pod: Pod, command: str | Sequence[str] = SLEEP_COMMAND, **changes: Any
    ) -> str:
        """Create and start a container, as `create_container` describes. Return its id."""
        container = self.create_container(pod, command, **changes)
        self.StartContainer(container_id=container)
        return container

    def run_and_get_output(self, pod: Pod, command: str | Sequence[str], **changes: Any) -> str:
        """Run `command` in a new container of `pod`, and return its log.

        `changes` are merged into the config. Raise RuntimeError unless the exit code is 0.
        """
        container = self.start_container(pod, command, **changes)
        exit_code = self.wait_for_exit(container).exit_code
        text = self.read_logs(container)
        if exit_code:
            raise RuntimeError(f"{command!r} exited with {exit_code}: {text}")
        return text

    def exec_shell(self, container: str, script: str) -> str:
        """Run `script` in `container` and return its stdout. Raise RuntimeError if it fails."""
        response = self.ExecSync(container_id=container, cmd=["sh", "-c", script])
        if response.exit_code:
            raise RuntimeError(f"{script!r} exited with {response.exit_code}: {response.stderr!r}")
        return str(response.stdout.decode())

    def get_container_status(self, container: str) -> api.ContainerStatus:
        """Return the status of `container`."""
        status: api.ContainerStatus = self.ContainerStatus(container_id=container).status
        return status

    def get_container_pid(self, container: str) -> int:
        """Return the host PID of `container`, from its verbose status."""
        info = self.ContainerStatus(container_id=container, verbose=True).info["info"]
        return int(json.loads(info)["pid"])

    def get_pod_status(self, pod: Pod) -> api.PodSandboxStatus:
        """Return the status of `pod`."""
        status: api.PodSandboxStatus = self.PodSandboxStatus(pod_sandbox_id=pod.id).status
        return status

    def get_pod_ip(self, pod: Pod) -> str:
        """Return the primary IP address of `pod`."""
        return self.get_pod_status(pod).network.ip

    def wait_for_exit(
        self, container: str, timeout: float = node.DEFAULT_TIMEOUT
    ) -> api.ContainerStatus:
        """Wait up to `timeout` seconds for `container` to exit, and return its status."""
        node.wait_until(
            lambda: self.get_container_status(container).state == api.CONTAINER_EXITED,
            f"the exit of container {container}",
            timeout,
        )
        return self.get_container_status(container)

    def read_log_lines(self, container: str) -> list[LogLine]:
        """Return the log records of `container`."""
        return read_log(self.get_container_status(container).log_path)

    def read_logs(self, container: str, stream: str = "") -> str:
        """Return the output of `container` so far on `stream`, or by default on both streams."""
        lines = (line for line in self.read_log_lines(container) if stream in ("", line.stream))
        return b"".join(line.text + b"\n" * (line.tag == "F") for line in lines).decode()

    def wait_for_log(self, container: str, text: str) -> None:
        """Wait until the log of `container` contains `text`."""
        node.wait_until(lambda: text in self.read_logs(container), f"{text!r} in the log")

    def remove_pod(self, pod: Pod | str) -> None:
        """Kill the containers of `pod`, then stop and remove it."""
        pod_id = pod if isinstance(pod, str) else pod.id
        for container in self.ListContainers(filter={"pod_sandbox_id": pod_id}).containers:
            self.StopContainer(container_id=container.id, timeout=0)
        self.StopPodSandbox(pod_sandbox_id=pod_id)
        self.RemovePodSandbox(pod_sandbox_id=pod_id)
        with suppress(ValueError):
            self.pod_ids.remove(pod_id)

    def remove_created_pods(self) -> None:
        """Remove the pods in `pod_ids`."""
        created_ids = self.pod_ids
        self.pod_ids = []  # so that a pod that cannot be removed is reported only once
        for pod in self.ListPodSandbox().items:
            if pod.id in created_ids:
                self.remove_pod(pod.id)
