"""Upgrade a node that has running pods from the previous release, by the documented steps.

The tests share one upgrade and see it only from outside: the CRI socket, files and processes. Each
runs alone too, but the last two replace the old reaper and end every pod, so they stay last.
"""

import io
import os
import shutil
import signal
import socket
import sys
import tarfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from cri_shim.api import containerd_tasks_pb2 as tasks_api
from cri_shim.api import cri_pb2 as api
from testing import images, node, processes, streams
from testing.containerd_client import ContainerdClient
from testing.node import run_command, wait_until
from testing.registry_proxy import RegistryProxy
from tests.integration.lazy import lazy_images

pytestmark = pytest.mark.timeout(300)

COUNTER_SCRIPT = """
count=0
until [ -e /tmp/stop ]; do seq $((count + 1)) $((count += 20)); sleep 0.05; done
echo "total $count"; exit 3
"""
SIGNAL_SCRIPT = "trap 'echo last; exit 9' TERM; echo ready; sleep 86400 & wait"
SHARED_PID_NAMESPACE = {"security_context": {"namespace_options": {"pid": api.POD}}}
KERNEL_VERSION = tuple(map(int, os.uname().release.split(".")[:2]))


def push_fixup_image(registry, name, target):
    """The top layer writes through a symbolic link to `target`, which needs a fix-up layer."""
    base = images.build_layer({target: None, "link": images.Symlink(target)})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("link/file"))
    return registry.push_image(name, [images.build_busybox_layer(), base, archive.getvalue()])


def get_network_task(cri, pod):
    """The task through which cAdvisor reads a pod's network statistics."""
    send = cri.channel.unary_unary("/containerd.services.tasks.v1.Tasks/Get")
    request = tasks_api.GetRequest(container_id=pod.id).SerializeToString()
    return tasks_api.GetResponse.FromString(send(request, timeout=node.DEFAULT_TIMEOUT)).process.pid


def get_interpreter(pid):
    return Path(f"/proc/{pid}/exe").readlink()


def read_banner(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port), 30) as connection:
        return connection.recv(16)


class Workload:
    """One daemon's pods, all created by the previous release."""

    def __init__(self, daemon, registry):
        self.daemon = daemon
        self.cri = daemon.cri
        cri = self.cri
        cri.pull_image()
        self.fixup_image = push_fixup_image(registry, "upgrade/fixup", "first")
        removed_image = push_fixup_image(registry, "upgrade/removed", "second")
        cri.pull_image(self.fixup_image)
        cri.pull_image(removed_image)

        self.host_port = node.find_free_port()
        self.pod = cri.run_default_pod(
            port_mappings=[{"host_port": self.host_port, "container_port": 80}]
        )
        self.server = cri.start_container(
            self.pod, "nc -ll -p 80 -e echo hello", image=removed_image
        )
        cri.RemoveImage(image={"image": removed_image})
        self.terminal = cri.start_container(self.pod, ["cat"], stdin=True, tty=True)
        self.long_counter = cri.start_container(self.pod, COUNTER_SCRIPT)
        self.exited = cri.start_container(self.pod, "echo done; exit 7")
        self.created = cri.create_container(self.pod, "echo started")
        cri.wait_for_exit(self.exited)

        self.pause_pod = cri.run_default_pod(linux=SHARED_PID_NAMESPACE)
        self.pause_pid = get_network_task(cri, self.pause_pod)
        self.counter = cri.start_container(self.pause_pod, COUNTER_SCRIPT)
        self.stoppable = cri.start_container(self.pause_pod, SIGNAL_SCRIPT)
        self.exits_in_upgrade = cri.start_container(self.pause_pod, SIGNAL_SCRIPT)
        for container in (self.stoppable, self.exits_in_upgrade):
            cri.wait_for_log(container, "ready")
        self.exiting_pid = cri.get_container_pid(self.exits_in_upgrade)

        self.stopped_pod = cri.run_default_pod()
        cri.StopPodSandbox(pod_sandbox_id=self.stopped_pod.id)
        self.old_reaper_pid = self.get_reaper_pid()
        self.old_snapshot = self.take_snapshot()

    def take_snapshot(self):
        cri = self.cri
        running = [self.server, self.terminal, self.long_counter, self.counter, self.stoppable]
        pods = [self.pod, self.pause_pod, self.stopped_pod]
        return {
            "pods": [
                (s.id, s.state, s.created_at, s.network) for s in map(cri.get_pod_status, pods)
            ],
            "containers": [
                (s.id, s.state, s.started_at, s.finished_at, s.exit_code, s.image_ref, s.log_path)
                for s in map(cri.get_container_status, [*running, self.exited, self.created])
            ],
            "pids": [cri.get_container_pid(container) for container in running],
            "pause_pid": get_network_task(cri, self.pause_pod),
            "images": {
                image.id: (list(image.repo_tags), list(image.repo_digests), image.size)
                for image in cri.ListImages().images
            },
        }

    def get_reaper_pid(self):
        return int((self.daemon.state / "keeper/lock").read_text() or 0)

    def wait_for_keeper(self, other_than=None):
        def find_keeper():
            reaper_pid = self.get_reaper_pid()
            children = [
                helper
                for helper in self.daemon.list_helper_processes()
                if helper.parent_pid == reaper_pid
            ]
            pids = [child.pid for child in children if "python" in child.command.split()[0]]
            return next((pid for pid in pids if pid != other_than), None)

        return wait_until(find_keeper, "a keeper")

    def assert_terminal_echoes(self):
        text = uuid.uuid4().hex
        with streams.attach_container(self.cri, self.terminal, stdin=True, tty=True) as client:
            client.stdin.write(f"{text}\n".encode())
            client.stdout.read_until(text.encode())
        self.cri.wait_for_log(self.terminal, text)

    def stop_counter(self, container):
        """Assert that the log has every line, and return the exit code."""
        self.cri.ExecSync(container_id=container, cmd=["touch", "/tmp/stop"])
        exit_code = self.cri.wait_for_exit(container).exit_code
        *lines, last_line = self.cri.read_logs(container).splitlines()
        line_count = int(last_line.removeprefix("total "))
        assert lines == [str(number + 1) for number in range(line_count)]
        return exit_code


@pytest.fixture(scope="module")
def workloads(installation, registry):
    workloads = {
        network: Workload(
            installation.create_daemon(registry, network=network, runtime=runtime), registry
        )
        for network, runtime in [("bridge", "runc"), ("cni", "crun")]
    }

    def restart_service():
        for workload in workloads.values():
            assert workload.daemon.stop() == 0
            os.kill(workload.exiting_pid, signal.SIGTERM)
            wait_until(lambda pid=workload.exiting_pid: not processes.get_process(pid))
            workload.daemon.start()

    installation.run_documented_upgrade(restart_service)
    installation.remove_old_standard_library()
    return workloads


@pytest.fixture(params=["bridge", "cni"])
def workload(request, workloads):
    return workloads[request.param]


def test_nothing_restarts_or_changes_status(workload):
    assert workload.take_snapshot() == workload.old_snapshot


def test_a_new_keeper_runs_under_the_old_reaper(workload, installation):
    assert workload.get_reaper_pid() == workload.old_reaper_pid
    assert get_interpreter(workload.old_reaper_pid) == installation.old_interpreter
    for pid in (workload.daemon.pid, workload.wait_for_keeper()):
        assert get_interpreter(pid) == Path(sys.executable).resolve()


def test_the_old_reaper_enters_a_network_namespace_without_its_installation(workload):
    """This is its first such request, for which it imports ctypes."""
    task_id = get_network_task(workload.cri, workload.pod)
    assert Path(f"/proc/{workload.old_reaper_pid}/task/{task_id}").exists()
    assert Path(f"/proc/{task_id}/ns/net").samefile(f"/run/netns/cri-{workload.pod.id}")


def test_exit_codes_and_logs_are_complete(workload):
    cri = workload.cri
    assert (
        cri.get_container_status(workload.exited).exit_code,
        cri.read_logs(workload.exited),
    ) == (7, "done\n")
    assert cri.wait_for_exit(workload.exits_in_upgrade).exit_code == 9
    assert cri.read_logs(workload.exits_in_upgrade) == "ready\nlast\n"
    assert workload.stop_counter(workload.counter) == 3


def test_exec_attach_stats_and_start_work(workload):
    cri = workload.cri
    assert cri.exec_shell(workload.server, "hostname").strip() == workload.pod.config["hostname"]
    workload.assert_terminal_echoes()
    stats = cri.ContainerStats(container_id=workload.long_counter).stats
    assert stats.cpu.usage_core_nano_seconds.value > 0
    assert stats.memory.working_set_bytes.value > 0
    pod_stats = cri.PodSandboxStats(pod_sandbox_id=workload.pod.id).stats
    assert pod_stats.linux.network.default_interface.name == "eth0"
    cri.StartContainer(container_id=workload.created)
    assert (cri.wait_for_exit(workload.created).exit_code, cri.read_logs(workload.created)) == (
        0,
        "started\n",
    )


def test_old_pods_keep_their_addresses_and_host_ports(workload):
    cri = workload.cri
    new_pod = cri.run_default_pod()
    assert cri.get_pod_ip(new_pod) not in map(cri.get_pod_ip, [workload.pod, workload.pause_pod])
    assert cri.run_and_get_output(new_pod, f"nc {cri.get_pod_ip(workload.pod)} 80") == "hello\n"
    assert read_banner(workload.host_port) == b"hello\n"
    cri.remove_pod(new_pod)


def test_old_layers_and_fixup_layers_are_usable(workload, registry):
    cri = workload.cri
    assert cri.exec_shell(workload.server, "readlink /link; ls /second") == "second\nfile\n"
    script = "readlink /link; ls /link/"
    assert (
        cri.run_and_get_output(workload.pod, script, image=workload.fixup_image) == "first\nfile\n"
    )
    # The stored top layer needs another fix-up on another base.
    cri.pull_image(new_image := push_fixup_image(registry, "upgrade/new", "third"))
    assert cri.run_and_get_output(workload.pod, script, image=new_image) == "third\nfile\n"


def test_old_images_are_listed_for_agents_and_exported(workload, tmp_path):
    cri = workload.cri
    image = ContainerdClient(cri.channel).call_method("Images.Get", name=workload.fixup_image).image
    (digest_name,) = cri.ImageStatus(image={"image": image.name}).image.repo_digests
    assert digest_name.endswith(f"@{image.target.digest}")
    command = Path(sys.executable).with_name("cri-shim")
    archive = tmp_path / "image.tar"
    run_command(command, "export", "--socket", cri.socket_path, "--output", archive, image.name)
    with tarfile.open(archive) as members:
        members.extractall(tmp_path / "layout")
    bundle = tmp_path / "bundle"
    run_command("umoci", "unpack", "--image", f"{tmp_path}/layout:{image.name}", bundle)
    assert (bundle / "rootfs/link").readlink() == Path("first")
    assert (bundle / "rootfs/first/file").is_file()


@pytest.mark.slow
def test_the_old_reaper_keeps_a_lazy_read_waiting(workloads, registry):
    lazy_images.require_lazy_kernel()
    daemon = workloads["bridge"].daemon
    with RegistryProxy(registry) as proxy:
        image = lazy_images.LazyImage.push(proxy)
        image.withhold_file("third")
        daemon.route_registry(proxy.address, proxy.address)
        daemon.stop()
        daemon.toml += lazy_images.LAZY_TOML
        daemon.start()
        daemon.cri.pull_image(image.name)
        container = lazy_images.start_blocked_reader(daemon.cri, image, "third")
        daemon.kill()
        keeper_pid = workloads["bridge"].wait_for_keeper()
        processes.kill_processes([keeper_pid, *lazy_images.list_fetcher_pids()])
        daemon.start()
        image.release_files()
        lazy_images.assert_reader_finishes(daemon.cri, container, image, "third")
    assert workloads["bridge"].get_reaper_pid() == workloads["bridge"].old_reaper_pid
    daemon.cri.remove_pod(daemon.cri.pod_ids[-1])
    daemon.cri.RemoveImage(image={"image": image.name})
    lazy_images.wait_for_completion(daemon.cri)


def test_stop_and_removal_leave_nothing(workload):
    cri = workload.cri
    daemon = workload.daemon
    cri.StopContainer(container_id=workload.stoppable, timeout=30)
    assert cri.get_container_status(workload.stoppable).exit_code == 9
    for pod in (workload.pause_pod, workload.stopped_pod):
        cri.remove_pod(pod)
        assert pod.id not in Path("/proc/self/mountinfo").read_text()
        wait_until(lambda pod=pod: not (daemon.root / "pods" / pod.id).exists())
    wait_until(lambda: not (daemon.root / "containers" / workload.stoppable).exists())
    assert not processes.get_process(workload.pause_pid)


def test_containers_outlive_the_keeper_and_then_the_old_reaper(workload):
    cri = workload.cri
    server_pid = cri.get_container_pid(workload.server)
    # SIGKILL loses output that the keeper has read and not yet written, so pause the counter.
    counter_pid = cri.get_container_pid(workload.long_counter)
    os.kill(counter_pid, signal.SIGSTOP)
    workload.assert_terminal_echoes()
    os.kill(keeper_pid := workload.wait_for_keeper(), signal.SIGKILL)
    keeper_pid = workload.wait_for_keeper(other_than=keeper_pid)
    os.kill(counter_pid, signal.SIGCONT)
    assert cri.exec_shell(workload.server, "echo alive") == "alive\n"
    assert workload.get_reaper_pid() == workload.old_reaper_pid

    os.kill(workload.old_reaper_pid, signal.SIGKILL)
    wait_until(lambda: workload.get_reaper_pid() == keeper_pid, "the keeper to become the reaper")
    workload.wait_for_keeper()
    workload.assert_terminal_echoes()
    assert cri.get_container_pid(workload.server) == server_pid
    # Only Linux 6.15 and later report the exit status of a process that is not a child.
    expected_codes = {3} if KERNEL_VERSION >= (6, 15) else {3, 255}
    assert workload.stop_counter(workload.long_counter) in expected_codes


def list_mount_points(prefixes):
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    paths = [Path(line.split()[4]) for line in lines]
    return [path for path in paths if any(map(path.is_relative_to, prefixes))]


def simulate_reboot(workloads, installation):
    """Remove what a reboot does: processes, mounts, files in /run, links, rules and the boot id."""
    daemons = [workload.daemon for workload in workloads]
    pods = [pod for daemon in daemons for pod in daemon.cri.ListPodSandbox().items]
    cgroups = [
        Path(directory)
        for directory, _, _ in os.walk("/sys/fs/cgroup", topdown=False)
        if any(pod.metadata.uid in directory for pod in pods)
    ]
    for daemon in daemons:
        daemon.kill()
        processes.kill_processes(helper.pid for helper in daemon.list_helper_processes())
    for cgroup in cgroups:
        processes.kill_processes(map(int, (cgroup / "cgroup.procs").read_text().split()))
    netns_paths = [Path(f"/run/netns/cri-{pod.id}") for pod in pods]
    prefixes = [*netns_paths, *(path for shim in daemons for path in (shim.root, shim.state))]
    while mount_points := list_mount_points(prefixes):
        run_command("umount", "--lazy", mount_points[-1])
    for path in netns_paths:
        path.unlink(missing_ok=True)
    for daemon in daemons:
        shutil.rmtree(daemon.state)
        daemon.socket.unlink()
        run_command(
            "ip", "link", "delete", daemon.cni_bridge if daemon.network == "cni" else "cri0"
        )
    run_command("nft", "flush", "ruleset")
    (boot_id_path := node.create_temporary_directory("boot") / "id").write_text(f"{uuid.uuid4()}\n")
    installation.mount("--bind", boot_id_path, "/proc/sys/kernel/random/boot_id")


def test_after_a_reboot_old_pods_are_removable_and_images_usable(workloads, installation):
    simulate_reboot(workloads.values(), installation)
    for workload in workloads.values():
        cri = workload.daemon.start().cri
        assert cri.get_pod_status(workload.pod).state == api.SANDBOX_NOTREADY
        assert cri.wait_for_exit(workload.server).exit_code == 255
        assert cri.get_container_status(workload.exited).exit_code == 7
        for pod in cri.ListPodSandbox().items:
            cri.remove_pod(pod.id)
        assert not list(Path("/var/lib/cni/networks", workload.daemon.cni_bridge).glob("10.*"))
        pod = cri.run_default_pod(
            port_mappings=[{"host_port": workload.host_port, "container_port": 80}]
        )
        cri.start_container(pod, "nc -ll -p 80 -e ls /first", image=workload.fixup_image)
        assert wait_until(lambda port=workload.host_port: read_banner(port)) == b"file\n"
