"""What plugins are told, and what their answers do."""

import json
import os
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from cri_shim.api import nri_pb2 as nri
from testing import node
from testing.assertions import assert_rpc_error
from testing.node import wait_until
from testing.nri_plugin import EVENT_METHODS, CallError

DAEMON_TOML = f"""
runtime_name = "containerd"
nri.request_timeout = {node.DEFAULT_TIMEOUT}
nri.registration_timeout = {node.DEFAULT_TIMEOUT}
handlers.runc.runtime = "runc"
[admission]
deny = ["host-network", "privileged", "writable-cgroups"]
allowed_host_paths = ["/usr/share", "/dev/zero"]
"""
READ_MEMORY_LIMIT = (
    "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes"
)
READ_PIDS_LIMIT = "cd /sys/fs/cgroup; cat pids.max 2>/dev/null || cat pids/pids.max"


def raise_error(request):
    raise CallError("no capacity")


def build_adjuster(**adjustment):
    return lambda request: {"adjust": adjustment}


def build_update(container, **resources):
    return {"container_id": container, "linux": {"resources": resources}}


def build_memory(mebibytes):
    return {"limit": {"value": mebibytes << 20}}


def list_events(plugin):
    return [call.method for call in plugin.calls][2:]  # after Configure and Synchronize


def get_limits(cri, container):
    return cri.get_container_status(container).resources.linux


def test_all_events_arrive_in_order(cri, connect_plugin):
    netns_exists = []

    def check_netns(request):
        (path,) = (item.path for item in request.pod.linux.namespaces if item.type == "network")
        netns_exists.append(os.path.exists(path))

    plugin = connect_plugin(RunPodSandbox=check_netns, StopPodSandbox=check_netns)
    pod = cri.run_default_pod("web", annotations={"a": "b"})
    address = cri.get_pod_ip(pod)
    container = cri.start_container(pod, name="main")
    cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
    cri.UpdatePodSandboxResources(pod_sandbox_id=pod.id, resources={"cpu_shares": 300})
    info = json.loads(cri.PodSandboxStatus(pod_sandbox_id=pod.id, verbose=True).info["info"])
    assert info["resources"] == {"linux": {"cpu_shares": 300}}
    cri.remove_pod(pod)
    assert list_events(plugin) == [
        *("RunPodSandbox", "CreateContainer", "ValidateContainerAdjustment"),
        *("PostCreateContainer", "StartContainer", "PostStartContainer", "UpdateContainer"),
        *("PostUpdateContainer", "UpdatePodSandbox", "PostUpdatePodSandbox", "StopContainer"),
        *("StopPodSandbox", "RemoveContainer", "RemovePodSandbox"),
    ]
    requests = dict(plugin.calls)
    assert requests["Configure"].runtime_name == cri.Version().runtime_name == "containerd"
    assert netns_exists == [True, True]
    assert requests["RunPodSandbox"].pod.annotations["a"] == "b"
    assert requests["RunPodSandbox"].pod.ips[0] == requests["StopPodSandbox"].pod.ips[0] == address
    assert not requests["RemovePodSandbox"].pod.linux.namespaces
    created = requests["CreateContainer"].container
    assert (created.id, created.name, created.state) == (container, "main", nri.CONTAINER_UNKNOWN)
    assert created.args == ["sleep", "86400"]
    assert created.linux.resources.memory.limit.value == 256 << 20
    assert created.linux.seccomp_policy.syscalls
    assert requests["PostStartContainer"].container.state == nri.CONTAINER_RUNNING
    assert requests["PostUpdateContainer"].container.linux.resources.cpu.shares.value == 200
    assert requests["PostUpdatePodSandbox"].pod.linux.pod_resources.cpu.shares.value == 300
    assert requests["StopContainer"].container.exit_code == 137
    assert requests["RemoveContainer"].container.args == created.args


def test_stop_returns_after_plugins_have_handled_its_event(cri, connect_plugin):
    handled_ids = []

    def handle_slowly(request):
        time.sleep(0.1)
        handled_ids.append(request.container.id)

    connect_plugin(StopContainer=handle_slowly)
    container = cri.start_container(cri.run_default_pod())
    cri.StopContainer(container_id=container)
    assert handled_ids == [container]


@pytest.mark.parametrize(("handler", "tty"), [("", False), ("runc", True)])
def test_start_event_has_the_pid_and_cgroup_before_the_command_runs(
    cri, connect_plugin, handler, tty
):
    observed = []

    def inspect_process(request):
        process_directory = Path(f"/proc/{request.container.pid}")
        observed.append(request.container.id in (process_directory / "cgroup").read_text())
        observed.append("echo hi" in (process_directory / "cmdline").read_text())

    plugin = connect_plugin(StartContainer=inspect_process)
    container = cri.start_container(
        cri.run_default_pod(handler=handler), "echo hi; exit 7", tty=tty
    )
    status = cri.wait_for_exit(container)
    assert observed == [True, False]
    assert (status.exit_code, cri.read_logs(container).strip()) == (7, "hi")
    assert 0 < status.started_at <= status.finished_at
    plugin.wait_for_request("StopContainer")
    assert list_events(plugin)[-2:] == ["PostStartContainer", "StopContainer"]


def test_create_and_start_are_split_only_for_a_start_subscriber(cri, connect_plugin, tmp_path):
    """A poststart hook is a child of the runtime command that starts the process."""
    script = f"cat /proc/$PPID/cmdline > {tmp_path}/command.new; cd {tmp_path}; mv *.new command"
    hook = {"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]}
    events = [method for method in EVENT_METHODS if method != "StartContainer"]
    connect_plugin(events=events, CreateContainer=build_adjuster(hooks={"poststart": [hook]}))
    pod = cri.run_default_pod(handler="runc")

    def get_start_arguments():
        cri.start_container(pod)
        path = tmp_path / "command"
        wait_until(path.exists, "the poststart hook")
        arguments = path.read_text().split("\0")
        path.unlink()
        return arguments

    assert "run" in get_start_arguments()
    connect_plugin("20-start", ["StartContainer"])
    assert "run" not in get_start_arguments()


def test_each_container_shows_its_own_seccomp_policy(cri, connect_plugin):
    policy = {
        "default_action": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_ERRNO", "errno_ret": {"value": 5}}],
    }
    adjuster = build_adjuster(linux={"seccomp_policy": policy})
    first = connect_plugin("10-first", CreateContainer=adjuster)
    second = connect_plugin("20-second")
    cri.create_container(cri.run_default_pod())
    original = first.wait_for_request("CreateContainer").container.linux.seccomp_policy
    assert original.default_action == "SCMP_ACT_ERRNO"
    for method in ("CreateContainer", "PostCreateContainer"):
        adjusted = second.wait_for_request(method).container.linux.seccomp_policy
        assert adjusted == nri.LinuxSeccomp(**policy)


def test_errors_veto_each_transition_and_leave_nothing(
    cri, connect_plugin, module_daemon, no_leaks
):
    with no_leaks(module_daemon):
        plugin = connect_plugin(RunPodSandbox=raise_error)
        with assert_rpc_error(StatusCode.UNKNOWN, "10-test failed RunPodSandbox: no capacity"):
            cri.run_default_pod()
        assert list_events(plugin) == ["RunPodSandbox", "StopPodSandbox", "RemovePodSandbox"]
        plugin.handlers |= {"RunPodSandbox": lambda _: None, "CreateContainer": raise_error}
        pod = cri.run_default_pod()
        with assert_rpc_error(StatusCode.UNKNOWN, "no capacity"):
            cri.create_container(pod, name="main")
        assert list_events(plugin)[-3:] == ["CreateContainer", "StopContainer", "RemoveContainer"]
        del plugin.handlers["CreateContainer"]
        container = cri.create_container(pod, "echo ran", name="main")
        for method in ("UpdateContainer", "UpdatePodSandbox", "StartContainer", "StopPodSandbox"):
            plugin.handlers[method] = raise_error
        with assert_rpc_error(StatusCode.UNKNOWN, "no capacity"):
            cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
        with assert_rpc_error(StatusCode.UNKNOWN, "no capacity"):
            cri.UpdatePodSandboxResources(pod_sandbox_id=pod.id, resources={"cpu_shares": 200})
        with assert_rpc_error(StatusCode.UNKNOWN, "no capacity"):
            cri.StartContainer(container_id=container)
        status = cri.get_container_status(container)
        assert (status.state, status.reason) == (api.CONTAINER_EXITED, "StartError")
        assert (status.started_at, status.resources.linux.cpu_shares) == (0, 102)
        assert cri.read_logs(container) == ""
        cri.remove_pod(pod)
        assert "PostStartContainer" not in list_events(plugin)


@pytest.mark.parametrize("handler", ["", "runc"])
def test_adjustments_reach_the_container(cri, connect_plugin, tmp_path, handler):
    touch = ["/bin/sh", "-c", f": > {tmp_path}/hook"]
    connect_plugin(
        "10-first",
        CreateContainer=build_adjuster(
            env=[{"key": "ADDED", "value": "a=b"}, {"key": "-SECRET"}],
            mounts=[{"destination": "/data", "source": "/usr/share", "options": ["bind", "ro"]}],
            rlimits=[{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}],
            hooks={"create_runtime": [{"path": touch[0], "args": touch}]},
            args=["sleep", "12345"],
            linux={
                "devices": [{"path": "/dev/extra", "type": "c", "major": 1, "minor": 5}],
                "resources": {"memory": build_memory(64), "pids": {"limit": 50}},
                "oom_score_adj": {"value": 900},
                "sysctl": {"net.ipv4.ip_default_ttl": "77"},
            },
        ),
    )
    second = connect_plugin("20-second")
    envs = [{"key": "SECRET", "value": b"x"}]
    container = cri.start_container(cri.run_default_pod(handler=handler), envs=envs)
    script = f"""
        echo $ADDED ${{SECRET-unset}}; ulimit -n; ulimit -Hn; head -c 3 /dev/extra | wc -c
        cat /proc/1/oom_score_adj /proc/sys/net/ipv4/ip_default_ttl
        grep -c ' /data .* ro' /proc/mounts
        {READ_MEMORY_LIMIT}; {READ_PIDS_LIMIT}
    """
    expected = f"a=b unset 100 200 3 900 77 1 {64 << 20} 50"
    assert cri.exec_shell(container, script).split() == expected.split()
    wait_until(lambda: "12345" in cri.exec_shell(container, "cat /proc/1/cmdline"))
    assert (tmp_path / "hook").exists()
    for method in ("CreateContainer", "PostCreateContainer"):
        view = second.wait_for_request(method).container
        assert "ADDED=a=b" in view.env
        assert view.linux.resources.memory.limit.value == 64 << 20
        assert view.linux.resources.pids.limit == 50
    validation = second.wait_for_request("ValidateContainerAdjustment")
    assert "SECRET=x" in validation.container.env
    assert validation.owners.owners[container].simple[nri.FIELD_MEM_LIMIT] == "10-first"
    assert [plugin.name for plugin in validation.plugins] == ["first", "second"]
    cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
    limits = get_limits(cri, container)
    assert (limits.memory_limit_in_bytes, limits.cpu_shares) == (64 << 20, 200)
    assert limits.oom_score_adj == 900


def test_device_adjustments_apply_in_a_user_namespace(cri, connect_plugin):
    """There, as on a rootless node, a device at another path than the host's is a bind mount."""
    added = {"path": "/dev/added", "type": "c", "major": 1, "minor": 5}
    adjuster = build_adjuster(linux={"devices": [added, {"path": "-/dev/removed"}]})
    connect_plugin("10-first", CreateContainer=adjuster)
    second = connect_plugin("20-second")
    mapping = [{"host_id": 100_000, "container_id": 0, "length": 65536}]
    options = {"userns_options": {"mode": api.POD, "uids": mapping, "gids": mapping}}
    linux = {"security_context": {"namespace_options": options}}
    pod = cri.run_default_pod(handler="runc", linux=linux)
    devices = [
        {"container_path": path, "host_path": "/dev/zero"} for path in ("/dev/kept", "/dev/removed")
    ]
    script = "cd /dev; for name in added kept removed; do test -c $name && echo $name; done; true"
    assert cri.run_and_get_output(pod, script, devices=devices).split() == ["added", "kept"]
    mounts = second.wait_for_request("CreateContainer").container.mounts
    assert "/dev/removed" not in [mount.destination for mount in mounts]


def test_conflicts_rejections_and_invalid_adjustments_fail_the_creation(cri, connect_plugin):
    adjuster = build_adjuster(env=[{"key": "A", "value": "1"}])
    connect_plugin("10-first", CreateContainer=adjuster)
    second = connect_plugin("20-second", CreateContainer=adjuster)
    pod = cri.run_default_pod()
    with assert_rpc_error(
        StatusCode.FAILED_PRECONDITION, "10-first and 20-second both set env 'A'"
    ):
        cri.create_container(pod)
    for adjustment, message in (
        ({"linux": {"oom_score_adj": {"value": 5000}}}, "20-second returned an invalid"),
        ({"linux": {"resources": {"cpu": {"cpus": "99999"}}}}, "outside this node's"),
        ({"linux": {"cgroups_path": "/"}}, "cgroups_path"),
        ({"cdi_devices": [{"name": "example.com/gpu=0"}]}, "is in no spec"),
    ):
        second.handlers["CreateContainer"] = build_adjuster(**adjustment)
        with assert_rpc_error(StatusCode.UNKNOWN, message):
            cri.create_container(pod)
    del second.handlers["CreateContainer"]
    second.handlers["ValidateContainerAdjustment"] = lambda _: {"reject": True, "reason": "no A"}
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "20-second rejected the container: no A"):
        cri.create_container(pod)
    assert not cri.ListContainers().containers


def test_admission_checks_the_request_first_and_the_adjusted_container_again(cri, connect_plugin):
    plugin = connect_plugin()
    pod = cri.run_default_pod()
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "allowed_host_paths"):
        cri.create_container(pod, mounts=[{"container_path": "/host", "host_path": "/etc"}])
    assert list_events(plugin) == ["RunPodSandbox"]
    for adjustment, message in (
        ({"mounts": [{"destination": "/host", "source": "/etc", "type": "bind"}]}, "'/etc'"),
        (
            {"linux": {"devices": [{"path": "/dev/zero", "type": "c", "major": 1, "minor": 7}]}},
            "'/dev/",
        ),
        ({"linux": {"resources": {"devices": [{"allow": True}]}}}, "'/dev'"),
        ({"linux": {"namespaces": [{"type": "-network"}]}}, "host-network"),
        (
            {"linux": {"namespaces": [{"type": "network", "path": "/proc/1/ns/net"}]}},
            "host-network",
        ),
    ):
        plugin.handlers["CreateContainer"] = build_adjuster(**adjustment)
        with assert_rpc_error(StatusCode.PERMISSION_DENIED, message):
            cri.create_container(pod)
        assert list_events(plugin)[-1] == "RemoveContainer"


@pytest.mark.parametrize(
    ("mount", "message"),
    [
        ({"type": "overlay", "source": "overlay", "options": ["lowerdir=/etc:/usr"]}, "path '/'"),
        (
            {"type": "overlay", "source": "/usr/share", "options": ["lowerdir=/etc:/usr"]},
            "path '/'",
        ),
        ({"type": "proc", "source": "proc"}, "path '/proc'"),
        ({"type": "devtmpfs", "source": "none"}, "path '/dev'"),
        ({"type": "cgroup", "source": "cgroup", "options": ["ro", "rw"]}, "writable-cgroups"),
    ],
)
def test_admission_checks_mounts_that_are_not_bind_mounts(cri, connect_plugin, mount, message):
    plugin = connect_plugin(CreateContainer=build_adjuster(mounts=[mount | {"destination": "/a"}]))
    pod = cri.run_default_pod()
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, message):
        cri.create_container(pod)
    tmpfs = {"destination": "/a", "type": "tmpfs", "source": "tmpfs"}
    plugin.handlers["CreateContainer"] = build_adjuster(mounts=[tmpfs])
    cri.create_container(pod)


def test_admission_counts_a_joined_mount_namespace_as_privileged(cri, connect_plugin):
    other = connect_plugin("10-observer")
    pod = cri.run_default_pod()
    cri.start_container(pod)
    pid = other.wait_for_request("PostStartContainer").container.pid
    namespace = {"type": "mount", "path": f"/proc/{pid}/ns/mnt"}
    connect_plugin("20-joiner", CreateContainer=build_adjuster(linux={"namespaces": [namespace]}))
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "privileged"):
        cri.create_container(pod)


def create_volume_directory(kubelet_directory, pod):
    """Create and return a volume of `pod`, which `allowed_host_paths` always allows."""
    directory = kubelet_directory / "pods" / pod.config["metadata"]["uid"] / "volumes" / "scratch"
    directory.mkdir(parents=True)
    return directory


def test_admission_ignores_a_device_node_in_a_volume(cri, connect_plugin, tmp_path):
    pod = cri.run_default_pod()
    path = create_volume_directory(tmp_path, pod) / "device"
    os.mknod(path, stat.S_IFCHR, os.makedev(1, 7))
    device = {"path": str(path), "type": "c", "major": 1, "minor": 7}
    connect_plugin(CreateContainer=build_adjuster(linux={"devices": [device]}))
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "path '/dev/"):
        cri.create_container(pod)


def test_admission_checks_an_adjusted_mount_again_at_the_start(cri, connect_plugin, tmp_path):
    pod = cri.run_default_pod()
    source = create_volume_directory(tmp_path, pod)
    mount = {"destination": "/data", "source": str(source), "type": "bind"}
    connect_plugin(events=["CreateContainer"], CreateContainer=build_adjuster(mounts=[mount]))
    container = cri.create_container(pod, "echo ran")
    source.rmdir()
    source.symlink_to(tmp_path)
    with assert_rpc_error(StatusCode.PERMISSION_DENIED, "allowed_host_paths"):
        cri.StartContainer(container_id=container)
    assert cri.get_container_status(container).reason == "StartError"


def test_a_class_in_an_update_does_not_discard_its_limits(cri, connect_plugin):
    container = cri.start_container(cri.run_default_pod())

    def build_class_update(shares):
        return build_update(container, cpu={"shares": {"value": shares}}, rdt_class={"value": "a"})

    plugin = connect_plugin(UpdateContainer=lambda _: {"update": [build_class_update(60)]})
    assert plugin.update_containers(build_class_update(50)) == []
    assert get_limits(cri, container).cpu_shares == 50
    cri.UpdateContainerResources(container_id=container, linux={"cpu_shares": 200})
    assert get_limits(cri, container).cpu_shares == 60


def test_updates_of_other_containers_are_applied(cri, connect_plugin):
    pod = cri.run_default_pod()
    running = cri.start_container(pod)
    created = cri.create_container(pod)

    def build_updater(mebibytes):
        return lambda _: {"update": [build_update(running, memory=build_memory(mebibytes))]}

    def read_limit():
        limit = int(cri.exec_shell(running, READ_MEMORY_LIMIT))
        assert get_limits(cri, running).memory_limit_in_bytes == limit
        return limit >> 20

    plugin = connect_plugin(
        Synchronize=build_updater(100),
        CreateContainer=build_updater(101),
        UpdateContainer=build_updater(102),
        StopContainer=build_updater(103),
    )
    wait_until(lambda: get_limits(cri, running).memory_limit_in_bytes == 100 << 20)
    other = cri.create_container(pod)
    assert read_limit() == 101
    change = {"cpu_shares": 50, "memory_limit_in_bytes": 90 << 20}
    change["memory_swap_limit_in_bytes"] = 90 << 20
    cri.UpdateContainerResources(container_id=running, linux=change)
    assert (read_limit(), get_limits(cri, running).cpu_shares) == (102, 50)
    cri.RemoveContainer(container_id=other)
    assert read_limit() == 103
    assert plugin.update_containers(
        build_update(running, pids={"limit": 40}),
        build_update(created, pids={"limit": 41}),
        build_update("unknown", pids={"limit": 1}),
        build_update(created, cpu={"cpus": "x"}),
        build_update(running, cpu={"cpus": "x"}) | {"ignore_failure": True},
    ) == [created]

    def update_during_event(request):
        assert plugin.update_containers(build_update(created, memory=build_memory(70))) == []

    plugin.handlers["StartContainer"] = update_during_event
    cri.StartContainer(container_id=created)
    assert cri.exec_shell(running, READ_PIDS_LIMIT) == "40\n"
    assert cri.exec_shell(created, f"{READ_PIDS_LIMIT}; {READ_MEMORY_LIMIT}") == f"41\n{70 << 20}\n"


def test_a_large_state_is_synchronized_in_parts(cri, connect_plugin):
    pods = [cri.run_default_pod(annotations={"large": "x" * (3 << 20)}) for _ in range(2)]
    plugin = connect_plugin()
    parts = plugin.list_requests("Synchronize")
    assert [part.more for part in parts] == [True, False]
    assert [pod.id for part in parts for pod in part.pods] == [pod.id for pod in pods]
    unable = connect_plugin("20-unable", Synchronize=lambda _: None, wait=False)
    assert unable.closed.wait(node.DEFAULT_TIMEOUT)


def test_a_container_created_during_synchronization_arrives_as_an_event(cri, connect_plugin):
    pod = cri.run_default_pod()
    cri.wait_for_exit(cri.start_container(pod, "true"))
    existing = cri.create_container(pod)
    release = threading.Event()
    plugin = connect_plugin(Synchronize=lambda _: release.wait() and None, wait=False)
    assert [item.id for item in plugin.wait_for_request("Synchronize").containers] == [existing]
    with ThreadPoolExecutor() as executor:
        creation = executor.submit(cri.create_container, pod)
        try:
            assert len(cri.ListContainers().containers) == 2
            assert cri.get_container_status(existing).state == api.CONTAINER_CREATED
        finally:
            release.set()
        assert creation.result() == plugin.wait_for_request("CreateContainer").container.id


def test_a_legacy_plugin_gets_state_changes(cri, connect_plugin):
    plugin = connect_plugin(events=["RunPodSandbox", "CreateContainer"], is_legacy=True)
    pod = cri.run_default_pod()
    cri.create_container(pod)
    assert list_events(plugin) == ["StateChange", "CreateContainer"]
    change = plugin.wait_for_request("StateChange")
    assert (change.event, change.pod.id) == (nri.RUN_POD_SANDBOX, pod.id)
    plugin.handlers["StateChange"] = raise_error
    with assert_rpc_error(StatusCode.UNKNOWN, "no capacity"):
        cri.run_default_pod()


@pytest.mark.parametrize("fail_request", [False, True])
@pytest.mark.parametrize("garbage", [b"", b"\xff" * 20])
def test_a_dead_or_garbage_sending_plugin_is_dropped(cri, connect_plugin, garbage, fail_request):
    def misbehave(request):
        plugin.send_bytes(garbage) if garbage else plugin.close()

    plugin = connect_plugin(failure_policy={"fail_request": fail_request}, RunPodSandbox=misbehave)
    if fail_request:
        with assert_rpc_error(StatusCode.UNKNOWN, "protocol error" if garbage else "closed"):
            cri.run_default_pod()
    cri.run_default_pod()
    assert plugin.closed.wait(node.DEFAULT_TIMEOUT)
    assert list_events(plugin) == ["RunPodSandbox"]


def test_invalid_registrations_are_rejected(connect_plugin, get_nri_info):
    for full_name in ("1-short", "10-with space", "10-"):
        with pytest.raises(CallError, match="expected two digits"):
            connect_plugin(full_name)
    plugin = connect_plugin(Configure=lambda _: {"events": 1 << 14}, wait=False)
    assert plugin.closed.wait(node.DEFAULT_TIMEOUT)
    assert get_nri_info()["plugins"] == []
