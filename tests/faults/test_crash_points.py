"""Kill the daemon between any two side effects of a call, restart it, and retry as kubelet would.

Each scenario is a generator: it prepares, yields the call, and checks the outcome of the retry.
"""

import os
import random
import shutil
import tarfile
from contextlib import suppress
from functools import partial

import grpc
import pytest

from cri_shim.api import admin_pb2 as admin
from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.api import cri_pb2 as api
from testing import checkpoints, chunked_layers, streams
from testing.images import build_layer
from testing.node import run_command, wait_until
from tests.faults.crash_injector import (
    AFTER_LAST_POINT,
    LIST_ONLY,
    PORTS,
    CrashInjector,
    build_failpoint_environment,
)
from tests.integration.lazy.lazy_images import LAZY_TOML, require_lazy_kernel, wait_for_completion

RETRY_COUNT = 3
GRACEFUL_SCRIPT = "trap 'exit 7' TERM; echo up; sleep 1000 & wait"
ID_MAPPINGS = [{"host_id": 100_000, "container_id": 0, "length": 65536}]
NAMESPACES = {
    "pause": {"pid": api.POD},
    "userns": {
        "pid": api.CONTAINER,
        "userns_options": {"mode": api.POD, "uids": ID_MAPPINGS, "gids": ID_MAPPINGS},
    },
}
TICK_SCRIPT = "while sleep 0.02; do echo; done"
POD_CONTAINERS = {"first": {"command": TICK_SCRIPT}, "second": {"command": TICK_SCRIPT}}


class ScenarioContext:
    """A daemon with failpoints. `variant` is plain, cni, pause, userns, criu or lazy."""

    def __init__(self, daemon, registry, directory, variant):
        runtime = "runc" if variant == "userns" else "crun"
        if variant == "criu":
            runtime = checkpoints.create_stub_runtime(directory)
        if variant == "lazy":
            require_lazy_kernel()
        self.daemon = daemon(
            runtime=str(runtime),
            network="cni" if variant == "cni" else "bridge",
            toml="pods.restore_checkpoints = true\n" + LAZY_TOML * (variant == "lazy"),
            env=build_failpoint_environment(directory)
            | {"PATH": f"{os.environ['PATH']}:{directory}"},
        )
        self.cri = self.daemon.cri
        self.registry = registry
        self.directory = directory
        namespaces = NAMESPACES.get(variant, {"pid": api.CONTAINER})
        self._linux = {
            "cgroup_parent": "kubepods.slice" if self.cri.is_systemd_cgroup else "/kubepods",
            "security_context": {"namespace_options": namespaces},
        }

    def call_method(self, method, request):
        """Call the gRPC `method`, which is not part of the CRI."""
        return self.cri.channel.unary_unary(method)(request.SerializeToString(), timeout=120)

    def build_pod_config(self, **changes):
        return self.cri.build_pod_config(linux=self._linux, **changes)

    def run_pod(self, **changes):
        return self.cri.run_pod(self.build_pod_config(**changes))

    def start_ready_container(self, pod):
        container = self.cri.start_container(pod, GRACEFUL_SCRIPT)
        self.cri.wait_for_log(container, "up")
        return container

    def push_image(self):
        layers = [
            build_layer({"tmp": None, "a/one": "1"}),
            build_layer({"a/.wh.one": "", "two": "2"}),
        ]
        return self.registry.push_image("crash/data", layers)

    def push_lazy_image(self):
        """The same files as `push_image`, with enough data to make the top layer a lazy one."""
        files = {"a/.wh.one": "", "two": "2", "data": random.Random(0).randbytes(5 << 20)}
        archives = [build_layer({"tmp": None, "a/one": "1"}), build_layer(files)]
        layers = list(map(chunked_layers.convert_layer, archives))
        chunked_layers.push_layers(self.registry, "crash/lazy", layers)
        return f"{self.registry.address}/crash/lazy:latest"

    def use_and_remove_image(self, image):
        assert len(self.cri.ListImages().images) == 2
        mounts = [{"container_path": "/image", "image": image, "readonly": True}]
        script = "cat /image/two; ls /image/a; echo"
        assert self.cri.run_and_get_output(self.run_pod(), script, mounts=mounts) == "2\n"
        self.cri.RemoveImage(image=image)

    def push_profile(self):
        rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
        profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
        return self.registry.push_seccomp_profile("crash/profile", profile)

    def pull_profile(self, reference):
        self.cri.PullSecurityProfile(image={"image": reference}, profile_kind=api.Seccomp)

    def list_profile_references(self):
        return [list(profile.refs) for profile in self.cri.ListSecurityProfiles().profiles]

    def list_pod_states(self):
        return [(pod.id, pod.state) for pod in self.cri.ListPodSandbox().items]

    def list_container_states(self):
        return [
            (container.id, container.state) for container in self.cri.ListContainers().containers
        ]


def run_pod(context):
    config = context.build_pod_config(**PORTS)
    pod = yield lambda: context.cri.run_pod(config)
    assert context.list_pod_states() == [(pod.id, api.SANDBOX_READY)]
    assert f"{context.cri.get_pod_ip(pod)}/" in context.cri.run_and_get_output(
        pod, "ip address show eth0"
    )


def stop_pod(context):
    container = context.start_ready_container(pod := context.run_pod(**PORTS))
    yield lambda: context.cri.StopPodSandbox(pod_sandbox_id=pod.id)
    assert context.list_pod_states() == [(pod.id, api.SANDBOX_NOTREADY)]
    assert context.cri.get_container_status(container).exit_code == 137


def remove_pod(context):
    context.cri.run_and_get_output(pod := context.run_pod(), ["true"])
    context.cri.StopPodSandbox(pod_sandbox_id=pod.id)
    yield lambda: context.cri.RemovePodSandbox(pod_sandbox_id=pod.id)
    assert context.list_pod_states() == context.list_container_states() == []


def resize_pod(context):
    pod = context.run_pod()
    resources = {"memory_limit_in_bytes": 64 << 20}
    yield lambda: context.cri.UpdatePodSandboxResources(pod_sandbox_id=pod.id, resources=resources)
    assert context.list_pod_states() == [(pod.id, api.SANDBOX_READY)]


def create_container(context):
    pod = context.run_pod()
    volume = {"image": context.cri.image}
    mounts = [{"container_path": "/image", "image": volume, "readonly": True}]
    container = yield lambda: context.cri.create_container(
        pod, ["ls", "/image/bin/sh"], name="one", mounts=mounts
    )
    assert context.list_container_states() == [(container, api.CONTAINER_CREATED)]
    context.cri.StartContainer(container_id=container)
    assert context.cri.wait_for_exit(container).exit_code == 0


def start_container(context):
    container = context.cri.create_container(context.run_pod(), GRACEFUL_SCRIPT)

    def start():
        with suppress(grpc.RpcError):  # it may be running already, which the status then says
            context.cri.StartContainer(container_id=container)
        assert context.list_container_states() == [(container, api.CONTAINER_RUNNING)]

    yield start
    context.cri.wait_for_log(container, "up")
    context.cri.StopContainer(container_id=container, timeout=30)
    assert (
        context.cri.get_container_status(container).exit_code,
        context.cri.read_logs(container),
    ) == (
        7,
        "up\n",
    )


def stop_container(context):
    container = context.start_ready_container(context.run_pod())
    yield lambda: context.cri.StopContainer(container_id=container, timeout=30)
    assert context.cri.get_container_status(container).exit_code == 7


def remove_container(context):
    container = context.start_ready_container(context.run_pod())
    yield lambda: context.cri.RemoveContainer(container_id=container)
    assert context.list_container_states() == []


def resize_container(context):
    container = context.start_ready_container(context.run_pod())
    limit = 64 << 20
    change = {"memory_limit_in_bytes": limit, "memory_swap_limit_in_bytes": limit}
    yield lambda: context.cri.UpdateContainerResources(container_id=container, linux=change)
    assert (
        context.cri.get_container_status(container).resources.linux.memory_limit_in_bytes == limit
    )
    files = "/sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes"
    assert context.cri.exec_shell(container, f"cat {files}; true") == f"{limit}\n"


def reopen_log(context):
    container = context.start_ready_container(context.run_pod())
    os.unlink(context.cri.get_container_status(container).log_path)
    yield lambda: context.cri.ReopenContainerLog(container_id=container)
    context.cri.exec_shell(container, "echo again >/proc/$(pgrep -o sh)/fd/1")
    context.cri.wait_for_log(container, "again")


def exec_sync(context):
    container = context.start_ready_container(context.run_pod())
    assert (yield lambda: context.cri.exec_shell(container, "echo hello")) == "hello\n"


def exec_with_terminal(context):
    container = context.start_ready_container(context.run_pod())

    def run_session():
        with streams.start_exec(
            context.cri, container, "read n; exit $n", stdin=True, tty=True
        ) as shell:
            shell.stdin.write(b"3\n")
            return shell.wait_for_result()

    assert (yield run_session).exit_code == 3
    wait_until(
        lambda: "exit $n" not in context.cri.exec_shell(container, "ps | grep [r]ead; true"),
        "its exit",
    )


def attach_container(context):
    """The container's input stays open, whatever happens to a session."""
    container = context.cri.start_container(context.run_pod(), ["cat"], stdin=True)

    def run_session():
        with (
            streams.attach_container(context.cri, container, stdin=True) as cat,
            suppress(EOFError),
        ):
            cat.stdin.write(b"hello\n")
            return cat.stdout.read_until(b"hello\n")

    assert b"hello\n" in (yield run_session)
    context.cri.wait_for_log(container, "hello")


def update_runtime_config(context):
    subnet = f"10.77.{random.randrange(256)}."
    config = {"network_config": {"pod_cidr": f"{subnet}0/24"}}
    yield lambda: context.cri.UpdateRuntimeConfig(runtime_config=config)
    assert context.cri.get_pod_ip(context.run_pod()).startswith(subnet)


def pull_image(context):
    image = {"image": context.push_image()}
    yield lambda: context.cri.PullImage(image=image)
    context.use_and_remove_image(image)


def remove_image(context):
    context.cri.pull_image(image := context.push_image())
    yield lambda: context.cri.RemoveImage(image={"image": image})
    assert len(context.cri.ListImages().images) == 1


def pull_lazy_image(context):
    image = {"image": context.push_lazy_image()}

    def call():
        context.cri.PullImage(image=image)
        wait_for_completion(context.cri)

    yield call
    assert list(context.daemon.root.glob("images/layers/*/verdict"))
    context.use_and_remove_image(image)


def remove_lazy_image(context):
    context.cri.pull_image(image := context.push_lazy_image())
    yield lambda: context.cri.RemoveImage(image={"image": image})
    assert len(context.cri.ListImages().images) == 1


def pull_profile(context):
    reference = context.push_profile()
    yield lambda: context.pull_profile(reference)
    assert context.list_profile_references() == [[reference]]
    seccomp = {"profile_type": api.SecurityProfile.OCI, "oci_ref": reference}
    # The container is not started, because crun would add the filter to its cache directory.
    container = context.cri.create_container(
        context.run_pod(), linux={"security_context": {"seccomp": seccomp}}
    )
    spec = (context.daemon.root / "containers" / container / "config.json").read_text()
    assert '"rmdir"' in spec
    assert '"mkdirat"' not in spec
    context.cri.RemoveSecurityProfile(digest=reference.partition("@")[2])


def remove_profile(context):
    context.pull_profile(reference := context.push_profile())
    yield lambda: context.cri.RemoveSecurityProfile(digest=reference.partition("@")[2])
    assert context.list_profile_references() == []


def import_image(context):
    archive = context.directory / "image.tar"
    image = {"image": "example.org/data:1"}
    if not archive.exists():
        copy = ["skopeo", "--insecure-policy", "copy", "--src-tls-verify=false"]
        run_command(
            *copy, f"docker://{context.push_image()}", f"oci-archive:{archive}:{image['image']}"
        )
    request = admin.ImportImagesRequest(path=str(archive))
    yield lambda: context.call_method("/cri_shim.admin.v1.Admin/ImportImages", request)
    context.use_and_remove_image(image)


def checkpoint_container(context):
    container = context.cri.start_container(context.run_pod(), TICK_SCRIPT)
    (archive := context.directory / "checkpoint.tar").unlink(missing_ok=True)

    wait_for_thaw = partial(checkpoints.wait_for_new_lines, context.cri, container)

    def call():
        wait_for_thaw()  # even if the checkpoint is never retried
        context.cri.CheckpointContainer(container_id=container, location=str(archive))

    yield call
    wait_for_thaw()
    with tarfile.open(archive) as tar:
        assert {"checkpoint", "config.dump", "rootfs-diff.tar"} <= set(tar.getnames())
    assert not list((context.daemon.root / "containers" / container).glob("checkpoint*"))


def restore_container(context):
    original = context.start_ready_container(context.run_pod())
    archive = str(context.directory / "checkpoint.tar")
    context.cri.exec_shell(original, "echo kept >/note")
    context.cri.CheckpointContainer(container_id=original, location=archive)
    pod = context.run_pod()
    container = yield lambda: context.cri.create_container(pod, name="one", image=archive)
    assert dict(context.list_container_states()).keys() == {original, container}
    context.cri.StartContainer(container_id=container)
    assert context.cri.exec_shell(container, "cat /note") == "kept\n"


def checkpoint_pod(context):
    """The containers have a loopback connection, so the call locks the pod's loopback too."""
    cri = context.cri
    containers = {
        "server": {"command": "nc -l -p 80 -e cat"},
        "client": {"command": f"until ({TICK_SCRIPT}) | nc 127.0.0.1 80; do :; done"},
    }
    container_ids = checkpoints.start_containers(cri, pod := context.run_pod(), containers)
    wait_for_traffic = partial(checkpoints.wait_for_new_lines, cri, container_ids["client"])
    output_path = context.directory / "pod"
    shutil.rmtree(output_path, ignore_errors=True)
    output_path.mkdir()
    output_symlink = context.daemon.root / "pods" / pod.id / "checkpoint-output"

    def call():
        wait_for_traffic()  # even if the checkpoint is never retried
        wait_until(lambda: not output_symlink.is_symlink(), "the partial checkpoint's removal")
        if not (output_path / "pod-checkpoint/manifest.json").exists():  # else the reply was lost
            checkpoints.checkpoint_pod(cri, pod, container_ids, output_path)

    yield call
    wait_for_traffic()
    wait_until(  # Without a retry, it is left to the background recovery.
        lambda: not list((context.daemon.root / "containers").glob("*/checkpoint*")),
        "the staging directories' removal",
    )
    checkpoints.restore_pod(cri, output_path, context.build_pod_config(), containers)


def restore_pod(context):
    cri = context.cri
    path = context.directory / "restored-pod"
    if not path.exists():
        original_ids = checkpoints.start_containers(cri, pod := context.run_pod(), POD_CONTAINERS)
        cri.exec_shell(original_ids["second"], "echo shared >/dev/shm/note; echo own >/note")
        checkpoints.checkpoint_pod(cri, pod, original_ids, path)
        cri.remove_pod(pod)
    config = context.build_pod_config()
    pod, container_ids = yield lambda: checkpoints.restore_pod(cri, path, config, POD_CONTAINERS)
    assert context.list_pod_states() == [(pod.id, api.SANDBOX_READY)]
    expected_states = dict.fromkeys(container_ids.values(), api.CONTAINER_CREATED)
    assert dict(context.list_container_states()) == expected_states
    cri.StartContainer(container_id=container_ids["second"])
    assert cri.exec_shell(container_ids["second"], "cat /dev/shm/note /note") == "shared\nown\n"


def get_network_task(context):
    """This starts a thread of the reaper in the pod's network namespace."""
    pod = context.run_pod()
    request = tasks_api.GetRequest(container_id=pod.id)
    reply = yield lambda: context.call_method("/containerd.services.tasks.v1.Tasks/Get", request)
    thread_id = tasks_api.GetResponse.FromString(reply).process.pid
    assert os.path.samefile(f"/proc/{thread_id}/ns/net", f"/run/netns/cri-{pod.id}")
    context.cri.remove_pod(pod)
    wait_until(lambda: not os.path.exists(f"/proc/{thread_id}"), "the thread's exit")


POD_SCENARIOS = [run_pod, stop_pod, remove_pod]
CONTAINER_SCENARIOS = [create_container, start_container, stop_container, remove_container]
SAMPLED_SCENARIOS = {
    "plain": [*POD_SCENARIOS, *CONTAINER_SCENARIOS, pull_image, remove_image],
    "cni": [run_pod, stop_pod],
    "pause": [*POD_SCENARIOS, stop_container],
    "criu": [checkpoint_container, checkpoint_pod, restore_pod],
}
SESSION_SCENARIOS = [exec_sync, exec_with_terminal, attach_container]
OTHER_SCENARIOS = [
    resize_pod,
    resize_container,
    reopen_log,
    *SESSION_SCENARIOS,
    update_runtime_config,
    pull_profile,
    remove_profile,
]
CALLS = [
    *(
        (scenario, variant)
        for variant in SAMPLED_SCENARIOS
        for scenario in SAMPLED_SCENARIOS[variant]
    ),
    *((scenario, "plain") for scenario in [*OTHER_SCENARIOS, import_image, get_network_task]),
    *((scenario, "userns") for scenario in [run_pod, create_container, remove_container]),
    (restore_container, "criu"),
    (pull_lazy_image, "lazy"),
    (remove_lazy_image, "lazy"),
]
# The first crash leaves much to recover: it comes at the call's last point that has this text.
RECOVERIES = [
    (run_pod, "pause", ":pin_namespace"),
    (run_pod, "cni", "store.py"),
    (create_container, "plain", "store.py"),
    (remove_container, "plain", "umount2"),
    (pull_image, "plain", "store.py"),
    (pull_lazy_image, "lazy", "store.py"),
    (checkpoint_container, "criu", ":archive_directory"),
    (checkpoint_pod, "criu", ":archive_directory"),
]


@pytest.fixture
def injector(daemon, registry, tmp_path, variant):
    injector = CrashInjector(ScenarioContext(daemon, registry, tmp_path, variant))
    yield injector
    injector.assert_no_stale_records()


@pytest.fixture
def crash_at_points(capsys):
    def run_crashes(points, crash):
        """Crash at each of `points`. One of a periodic task may not recur, and may be missed."""
        missed_points = [point for point in points if point not in crash(point)]
        hit_count = len(points) - len(missed_points)
        assert hit_count, "no failpoint was hit"
        crash(AFTER_LAST_POINT)
        for _ in range(RETRY_COUNT):
            listed_points = crash(LIST_ONLY) if missed_points else []
            recurring_points = [point for point in missed_points if point in listed_points]
            if recurring_points:
                crash(AFTER_LAST_POINT)  # The listing has filled caches that a restart empties.
            missed_points = [point for point in recurring_points if point not in crash(point)]
            hit_count += len(recurring_points) - len(missed_points)
        assert not missed_points, "every listing has these points, but no crash hit them"
        with capsys.disabled():
            print(f" {hit_count + 1} of {len(points) + 1} points ", end="")

    return run_crashes


@pytest.mark.parametrize("variant", ["plain", "cni"])
def test_a_call_is_retryable_after_a_crash_at_a_sampled_point(injector, variant):
    for scenario in SAMPLED_SCENARIOS[variant]:
        points = injector.list_points(scenario)
        injector.crash_at_point(scenario, points[len(points) * 2 // 3])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("scenario", "variant"), CALLS)
def test_a_call_is_retryable_after_a_crash_at_every_point(injector, crash_at_points, scenario):
    crash_at_points(injector.list_points(scenario), partial(injector.crash_at_point, scenario))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("variant", ["plain"])
def test_start_up_survives_a_crash_at_every_point(injector, crash_at_points):
    crash_again = partial(injector.crash_at_point, start_container, AFTER_LAST_POINT)
    crash_at_points(crash_again(LIST_ONLY), crash_again)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("scenario", "variant", "text"), RECOVERIES)
def test_recovery_survives_a_crash_at_every_point(injector, crash_at_points, scenario, text):
    """Cover the points that a start hits only when it has a call to complete or roll back."""
    *_, first_point = (point for point in injector.list_points(scenario) if text in point)
    ordinary_points = injector.crash_at_point(scenario, AFTER_LAST_POINT, restart_point=LIST_ONLY)
    crash_again = partial(injector.crash_at_point, scenario, first_point)
    crash_at_points(
        [point for point in crash_again(LIST_ONLY) if point not in ordinary_points], crash_again
    )
