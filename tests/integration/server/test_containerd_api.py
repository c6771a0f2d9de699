"""The part of containerd's API that agents call, through the socket that their pods mount."""

import json
import os
import queue
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import grpc
import pytest

from cri_shim.api import admin_pb2, export_pb2
from cri_shim.api import cri_pb2 as api
from cri_shim.daemon.containerd_socket import SOCKET_PATH
from cri_shim.server.containerd.handler import SUPPORTED_METHODS
from testing.assertions import assert_rpc_error
from testing.client import Client
from testing.containerd_client import ContainerdClient, unpack_message
from testing.images import build_layer, compute_digest
from testing.node import DEFAULT_TIMEOUT, run_command, wait_until

NOT_FOUND = grpc.StatusCode.NOT_FOUND
MEMORY_LIMIT = 64 << 20


@pytest.fixture
def containerd(shared_daemon):
    with grpc.insecure_channel(f"unix:{shared_daemon.socket}") as channel:
        yield ContainerdClient(channel)


def list_container_ids(containerd, *filters):
    listed = containerd.call_method("Containers.List", filters=filters).containers
    streamed = containerd.call_method("Containers.ListStream", filters=filters)
    assert [response.container for response in streamed] == list(listed)
    return {container.id for container in listed}


def get_spec(containerd, container_id):
    container = containerd.call_method("Containers.Get", id=container_id).container
    return json.loads(container.spec.value)


@contextmanager
def subscribe_to_events(containerd, cri, *filters):
    """Yield a function that returns the next topic and event that match `filters`."""
    probe_pod = cri.run_host_network_pod()
    probe = cri.create_container(probe_pod)
    probe_filter = f'topic=="/containers/update",event.id=={probe}'
    stream = containerd.call_method("Events.Subscribe", filters=[*filters, probe_filter])
    events = queue.Queue()
    is_subscribed = threading.Event()

    def receive_events():
        with suppress(grpc.RpcError):
            for envelope in stream:
                event = unpack_message(envelope.event)
                if getattr(event, "id", "") == probe:
                    is_subscribed.set()
                else:
                    events.put((envelope.topic, event))

    def send_probe_event():
        cri.UpdateContainerResources(container_id=probe, linux={"cpu_shares": 10})
        return is_subscribed.is_set()

    threading.Thread(target=receive_events, daemon=True).start()
    try:
        wait_until(send_probe_event)
        yield lambda: events.get(timeout=DEFAULT_TIMEOUT)
    finally:
        stream.cancel()


def test_containers_are_listed_with_filters(cri, containerd):
    pod = cri.run_default_pod()
    web = cri.start_container(pod, name="web", labels={"app.kind": "web server"})
    unstarted = cri.create_container(pod, name="other")
    assert list_container_ids(containerd) == {pod.id, web, unstarted}
    for filters, expected in {
        ('labels."io.cri-containerd.kind"=="container"',): {web, unstarted},
        ('labels."app.kind"',): {web},
        ('image~=busybox,labels.app.kind!="web server"',): {unstarted},
        (f"id=={pod.id}", f"id=={web}", "id==absent"): {pod.id, web},
        (f"id=={web},image==other",): set(),
        ("runtime.name==io.containerd.runc.v2",): {pod.id, web, unstarted},
    }.items():
        assert list_container_ids(containerd, *filters) == expected, filters
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        list_container_ids(containerd, "id=")


def test_container_has_its_whole_spec_with_current_limits(cri, containerd):
    pod = cri.run_default_pod()
    resources = {"resources": {"memory_limit_in_bytes": MEMORY_LIMIT}}
    container = cri.start_container(pod, name="web", linux=resources)
    status = cri.ContainerStatus(container_id=container, verbose=True)
    spec = get_spec(containerd, container)
    assert spec == json.loads(status.info["info"])["runtimeSpec"]
    assert containerd.call_method("Containers.Get", id=container).container.sandbox == pod.id
    cri.UpdateContainerResources(
        container_id=container, linux={"memory_limit_in_bytes": 2 * MEMORY_LIMIT}
    )
    resized = get_spec(containerd, container)
    assert resized["linux"]["resources"]["memory"]["limit"] == 2 * MEMORY_LIMIT
    assert resized["mounts"] == spec["mounts"]
    pod_spec = get_spec(containerd, pod.id)
    assert "process" in pod_spec
    assert "network" in [namespace["type"] for namespace in pod_spec["linux"]["namespaces"]]


def test_spec_has_current_limits_after_a_resize_to_the_requested_ones(cri, containerd):
    requested = {"cpu_shares": 100}
    container = cri.create_container(cri.run_default_pod(), linux={"resources": requested})
    cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
    cri.StartContainer(container_id=container)
    cri.UpdateContainerResources(container_id=container, linux=requested)
    assert get_spec(containerd, container)["linux"]["resources"]["cpu"]["shares"] == 100


def test_spec_omits_a_removed_cpu_quota(cri, containerd):
    limits = {"cpu_quota": 50_000, "cpu_period": 100_000}
    container = cri.start_container(cri.run_default_pod(), linux={"resources": limits})
    before = get_spec(containerd, container)["linux"]["resources"]
    cri.UpdateContainerResources(container_id=container, linux={"cpu_quota": -1})
    assert before["cpu"].pop("quota") == 50_000
    assert get_spec(containerd, container)["linux"]["resources"] == before


def test_truncated_spec_is_replaced_by_the_stored_process(cri, containerd, shared_daemon):
    pod = cri.run_default_pod()
    container = cri.start_container(pod)
    expected = get_spec(containerd, container)["process"]
    cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
    os.truncate(shared_daemon.root / "containers" / container / "config.json", 100)
    assert list_container_ids(containerd) == {pod.id, container}
    assert get_spec(containerd, container)["process"] == expected


def test_running_tasks_have_pids_and_metrics(cri, containerd):
    pod = cri.run_default_pod()
    resources = {"resources": {"memory_limit_in_bytes": MEMORY_LIMIT}}
    script = "sleep 1000 & echo ready; wait"
    container = cri.start_container(pod, script, name="running", linux=resources)
    exited = cri.start_container(pod, "true", name="exited")
    cri.wait_for_exit(exited)
    cri.wait_for_log(container, "ready")
    tasks = {task.id: task for task in containerd.call_method("Tasks.List").tasks}
    assert tasks == {
        task_id: containerd.call_method("Tasks.Get", container_id=task_id).process
        for task_id in (pod.id, container)
    }
    processes = containerd.call_method("Tasks.ListPids", container_id=container).processes
    assert len(processes) == 2
    assert tasks[container].pid in [process.pid for process in processes]
    (metric,) = containerd.call_method("Tasks.Metrics", filters=[f"id=={container}"]).metrics
    data = unpack_message(metric.data)
    assert data.pids.current == 2
    if metric.data.type_url == "io.containerd.cgroups.v2.Metrics":
        assert data.memory.usage_limit == MEMORY_LIMIT > data.memory.usage > 0
        assert data.cpu.usage_usec
    else:
        assert data.memory.usage.limit == MEMORY_LIMIT > data.memory.usage.usage > 0
        assert data.memory.hierarchical_memory_limit == MEMORY_LIMIT
        assert data.cpu.usage.total
    assert exited not in [metric.id for metric in containerd.call_method("Tasks.Metrics").metrics]
    with assert_rpc_error(NOT_FOUND):
        containerd.call_method("Tasks.ListPids", container_id=exited)


def test_kill_signals_the_task_and_is_audited(shared_daemon, cri, containerd):
    pod = cri.run_default_pod()
    script = """
        trap 'echo main' USR1
        sleep 1000 &
        echo ready
        while kill -0 $!; do sleep 0.05; done
        exit 3
    """
    container = cri.start_container(pod, script)
    cri.wait_for_log(container, "ready")
    for invalid_signal in (0, 65):
        with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
            containerd.call_method("Tasks.Kill", container_id=container, signal=invalid_signal)
    with assert_rpc_error(NOT_FOUND):
        containerd.call_method("Tasks.Kill", container_id=container, exec_id="a", signal=9)
    containerd.call_method("Tasks.Kill", container_id=container, signal=signal.SIGUSR1)
    cri.wait_for_log(container, "main")
    containerd.call_method("Tasks.Kill", container_id=container, signal=signal.SIGTERM, all=True)
    assert cri.wait_for_exit(container).exit_code == 3
    with assert_rpc_error(NOT_FOUND):
        containerd.call_method("Tasks.Kill", container_id=container, signal=signal.SIGKILL)
    records = map(json.loads, (shared_daemon.root / "audit.log").read_text().splitlines())
    assert [
        (record["kind"], record["signal"], record["all"])
        for record in records
        if record.get("container_id") == container and record["event"] == "start"
    ] == [("kill", signal.SIGUSR1, False), ("kill", signal.SIGTERM, True)]


def test_killing_a_pod_without_a_pause_process_makes_it_not_ready(cri, containerd):
    pod = cri.run_default_pod()
    thread_id = containerd.call_method("Tasks.Get", container_id=pod.id).process.pid
    containerd.call_method("Tasks.Kill", container_id=pod.id, signal=signal.SIGUSR1)
    assert cri.get_pod_status(pod).state == api.SANDBOX_READY
    containerd.call_method("Tasks.Kill", container_id=pod.id, signal=signal.SIGKILL)
    assert cri.get_pod_status(pod).state == api.SANDBOX_NOTREADY
    assert os.path.exists(f"/proc/{thread_id}")


def test_container_and_task_events_arrive_in_order(cri, containerd):
    with subscribe_to_events(containerd, cri, 'namespace=="k8s.io"') as get_event:
        pod = cri.run_default_pod()
        container = cri.start_container(pod, "exit 7")
        cri.wait_for_exit(container)
        cri.remove_pod(pod)
        events_by_id = {pod.id: [], container: []}
        while len(events_by_id[pod.id]) < 6:
            topic, event = get_event()
            events_by_id[getattr(event, "container_id", "") or event.id].append((topic, event))
    for events in events_by_id.values():
        assert [topic for topic, _ in events] == [
            "/containers/create",
            "/tasks/create",
            "/tasks/start",
            "/tasks/exit",
            "/tasks/delete",
            "/containers/delete",
        ]
    events = dict(events_by_id[container])
    assert events["/containers/create"].image == cri.image
    assert events["/tasks/exit"].pid == events["/tasks/start"].pid
    assert events["/tasks/exit"].exit_status == 7


def test_image_events_follow_a_tag_that_moves(cri, containerd, registry):
    name = registry.push_image("agents/moving:1", [build_layer({"version": "1"})])
    with subscribe_to_events(
        containerd, cri, f'topic~="/images/",event.name=="{name}"'
    ) as get_event:
        first_id = cri.pull_image(name)
        descriptor = registry.push_image_manifest(
            "agents/moving:1", [build_layer({"version": "2"})]
        )
        second_id = cri.pull_image(name)
        target = containerd.call_method("Images.Get", name=name).image.target
        cri.RemoveImage(image={"image": first_id})
        cri.RemoveImage(image={"image": second_id})
        topics = [get_event()[0] for _ in range(3)]
    assert target.digest == descriptor["digest"]
    assert topics == ["/images/create", "/images/update", "/images/delete"]


def test_manifests_and_config_are_kept_without_keep_blobs(cri, containerd, registry):
    manifest = registry.push_image_manifest("agents/indexed:one", [build_layer({"a": "indexed"})])
    index = registry.push_index("agents/indexed:all", [manifest])
    name = f"{registry.address}/agents/indexed:all"
    image_id = cri.pull_image(name)
    images = containerd.call_method("Images.List", filters=[f"target.digest=={index['digest']}"])
    digest_name = f"{registry.address}/agents/indexed@{index['digest']}"
    assert {image.name for image in images.images} == {name, digest_name, image_id}
    assert {(image.target.media_type, image.target.size) for image in images.images} == {
        (index["mediaType"], index["size"])
    }
    digests = {index["digest"], manifest["digest"], image_id}
    source = f'labels."containerd.io/distribution.source.{registry.address}"==agents/indexed'
    assert containerd.list_content_digests(source) == digests
    for digest in digests:
        data = containerd.read_content(digest)
        assert compute_digest(data) == digest
        assert containerd.call_method("Content.Info", digest=digest).info.size == len(data)
        assert containerd.read_content(digest, offset=2, size=5) == data[2:7]
    with assert_rpc_error(grpc.StatusCode.OUT_OF_RANGE):
        containerd.read_content(image_id, offset=1 << 30)
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        containerd.read_content("sha256:short")
    with assert_rpc_error(NOT_FOUND):
        containerd.read_content(
            json.loads(containerd.read_content(manifest["digest"]))["layers"][0]["digest"]
        )
    cri.RemoveImage(image={"image": image_id})
    assert not digests & containerd.list_content_digests()
    with assert_rpc_error(NOT_FOUND):
        containerd.call_method("Images.Get", name=name)


def test_other_namespaces_are_empty(cri, containerd):
    pod = cri.run_default_pod()
    namespaces = containerd.call_method("Namespaces.List").namespaces
    assert [namespace.name for namespace in namespaces] == ["k8s.io"]
    other = ContainerdClient(cri.channel, "moby")
    assert not list_container_ids(other)
    assert not other.call_method("Images.List").images
    assert not other.list_content_digests()
    with assert_rpc_error(NOT_FOUND):
        other.call_method("Tasks.Kill", container_id=pod.id, signal=signal.SIGKILL)
    assert cri.get_pod_status(pod).state == api.SANDBOX_READY


@pytest.mark.parametrize("method", ["tasks.v1.Tasks/Exec", "leases.v1.Leases/Create"])
def test_other_methods_get_an_error_that_lists_the_supported_ones(cri, method):
    with pytest.raises(grpc.RpcError) as raised:
        cri.channel.unary_unary(f"/containerd.services.{method}")(b"", timeout=DEFAULT_TIMEOUT)
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "this is cri-shim" in raised.value.details()
    assert all(service in raised.value.details() for service in SUPPORTED_METHODS)


def test_agent_socket_is_reachable_from_a_pod_and_omits_the_admin_api(daemon):
    shim = daemon(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "containerd_" not in shim.log.replace("containerd_socket", "")
    mount = {"host_path": str(SOCKET_PATH.parent), "container_path": "/host"}
    command = ["stat", "-L", "-c", "%F %a %u", f"/host/{SOCKET_PATH.name}"]
    output = shim.cri.run_and_get_output(shim.cri.run_default_pod(), command, mounts=[mount])
    assert output.strip() == "socket 600 0"
    agent = Client(SOCKET_PATH)
    with agent.channel:
        assert agent.ListPodSandbox().items
        assert "cri-shim" in ContainerdClient(agent.channel).call_method("Version.Version").version
        for module in (admin_pb2, export_pb2):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            with assert_rpc_error(grpc.StatusCode.UNIMPLEMENTED):
                agent.channel.unary_unary(f"/{service.full_name}/{service.methods[0].name}")(b"")
    shim.stop()
    assert not os.listdir(SOCKET_PATH.parent)


@pytest.mark.slow
@pytest.mark.needs("ctr")
def test_real_ctr_lists_follows_events_and_reads_a_blob(daemon, tmp_path):
    shim = daemon(toml="[pull]\nkeep_blobs = true")
    cri = shim.cri
    command = ["ctr", "--address", SOCKET_PATH, "--namespace", "k8s.io"]

    def run_ctr(*arguments):
        result = subprocess.run([*command, *arguments], capture_output=True, check=True)
        print(result.stdout[:700])
        assert not result.stderr
        return result.stdout

    pod = cri.run_default_pod()
    container = cri.start_container(pod)
    assert run_ctr("namespaces", "list", "-q").split() == [b"k8s.io"]
    for kind in ("containers", "tasks"):
        assert {pod.id, container} <= set(run_ctr(kind, "list").decode().split())
    assert json.loads(run_ctr("containers", "info", container))["Spec"]["mounts"]
    assert len(run_ctr("tasks", "ps", container).splitlines()) == 2
    assert b"pids.current" in run_ctr("tasks", "metrics", container)
    row = run_ctr("images", "list", f"name=={cri.image}").decode().splitlines()[1].split()
    assert row[0] == cri.image
    layer_digest = json.loads(run_ctr("content", "get", row[2]))["layers"][0]["digest"]
    assert layer_digest.encode() in run_ctr("content", "list")
    assert compute_digest(run_ctr("content", "get", layer_digest)) == layer_digest
    events_path = tmp_path / "events"
    with (
        events_path.open("w") as output,
        subprocess.Popen([*command, "events"], stdout=output) as events,
    ):
        try:
            wait_until(lambda: cri.run_default_pod() and "/tasks/start" in events_path.read_text())
            run_ctr("tasks", "kill", "--signal", "KILL", container)
            wait_until(
                lambda: f'/tasks/exit {{"container_id":"{container}"' in events_path.read_text()
            )
            cri.RemoveImage(image={"image": cri.image})
            wait_until(lambda: f'/images/delete {{"name":"{cri.image}"' in events_path.read_text())
        finally:
            events.terminate()
    assert "this is cri-shim" in run_command(
        "sh", "-c", '"$@" 2>&1 || :', "sh", *command, "leases", "list"
    )
