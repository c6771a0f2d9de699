"""Common kubectl workloads, on each network provider, with evented PLEG off and on."""

import json
import os
import pty
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

from testing.images import build_layer
from testing.node import is_cgroup_v2
from tests.e2e.cluster.kube import (
    IDLE_SCRIPT,
    IMAGE,
    LONG_TIMEOUT,
    PROBE_TIMING,
    WEB_SERVER_SCRIPT,
    build_container,
    build_exec_action,
    build_one_shot_pod,
    build_pod,
    build_pod_spec,
    build_resource,
    declare_objects,
    exec_shell,
    get_events,
    get_main_container_status,
    get_stats_summary,
    scrape_metrics,
    wait_for_output,
    wait_for_pod_status,
    wait_until_ready,
)

slow = pytest.mark.slow
EVENTED = {"feature_gates": {"EventedPLEG": True}}
CLUSTER_VARIANTS = pytest.mark.parametrize(
    "cluster",
    [
        pytest.param({"network": "bridge"}, id="bridge-polled"),
        pytest.param({"network": "cni"}, id="cni-polled", marks=slow),
        pytest.param({"network": "bridge", **EVENTED}, id="bridge-evented", marks=slow),
        pytest.param({"network": "cni", **EVENTED}, id="cni-evented", marks=slow),
    ],
    indirect=True,
)
pytestmark = [CLUSTER_VARIANTS, LONG_TIMEOUT]
MIB = 1 << 20


def fetch_page(address):
    with urllib.request.urlopen(f"http://{address}", timeout=60) as reply:
        return reply.read().decode()


@contextmanager
def start_kubectl(kube, *arguments, **streams):
    streams = {"stdout": subprocess.PIPE} | streams
    with subprocess.Popen(kube.build_kubectl_command(*arguments), **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def is_evented(kube):
    return "EventedPLEG" in kube.kubelet_config["featureGates"]


def build_shared_mounts(path="/shared"):
    return [{"name": "shared", "mountPath": path}]


SHARED_VOLUMES = [{"name": "shared", "emptyDir": {}}]
WEB_TEMPLATE = {
    "metadata": {"labels": {"app": "web"}},
    "spec": build_pod_spec(build_container(WEB_SERVER_SCRIPT)),
}
WEB_SPEC = {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": WEB_TEMPLATE}


@declare_objects(build_resource("Deployment", "web", "apps/v1", spec=WEB_SPEC))
def test_a_deployment_serves_before_and_after_a_rollout(kube):
    def list_serving_pods():
        kube.run_kubectl("rollout", "status", "deployment/web")
        pods = [pod["metadata"] for pod in kube.get_object("pods", "-lapp=web")["items"]]
        names = {pod["name"] for pod in pods if "deletionTimestamp" not in pod}
        for name in names:
            url = f"{wait_until_ready(kube, name)['podIP']}:8080"
            assert (
                exec_shell(kube, min(names), f"until wget -qO- {url}; do sleep 1; done")
                == f"{name}\n"
            )
        return names

    before = list_serving_pods()
    kube.run_kubectl("rollout", "restart", "deployment/web")
    assert len(before | list_serving_pods()) == 4
    kube.run_kubectl("delete", "deployment/web")


JOB_POD_SPEC = build_pod_spec(
    build_container(
        "until [ -e /shared/side ]; do sleep 0.1; done; cat /shared/*",
        volumeMounts=build_shared_mounts(),
    ),
    initContainers=[
        build_container("echo init > /shared/init", "init", volumeMounts=build_shared_mounts()),
        build_container(
            f"echo sidecar > /shared/.new; mv /shared/.new /shared/side; {IDLE_SCRIPT}",
            "sidecar",
            restartPolicy="Always",
            volumeMounts=build_shared_mounts(),
        ),
    ],
    volumes=SHARED_VOLUMES,
    restartPolicy="Never",
)


@declare_objects(
    build_resource("Job", "job", "batch/v1", spec={"template": {"spec": JOB_POD_SPEC}})
)
def test_a_job_with_an_init_container_and_a_sidecar_completes(kube):
    kube.wait_until(lambda: kube.get_object("job", "job")["status"].get("succeeded"), "the job")
    assert kube.run_kubectl("logs", "job/job", "-c", "main") == "init\nsidecar\n"


@declare_objects(
    build_pod(
        "probed",
        build_container(
            WEB_SERVER_SCRIPT,
            startupProbe={"tcpSocket": {"port": 8080}, "failureThreshold": 100, **PROBE_TIMING},
            readinessProbe={"httpGet": {"port": 8080}, **PROBE_TIMING},
            livenessProbe={
                **build_exec_action("[ ! -e /unhealthy ]"),
                "failureThreshold": 1,
                **PROBE_TIMING,
            },
        ),
    )
)
def test_probes_pass_and_a_failing_one_restarts_the_container(kube):
    assert get_main_container_status(wait_until_ready(kube, "probed"))["restartCount"] == 0
    # The restart may interrupt the exec, so its exit status is ignored.
    kube.is_kubectl_successful("exec", "probed", "--", "touch", "/unhealthy")
    wait_for_pod_status(
        kube,
        "probed",
        lambda status: (
            get_main_container_status(status)["restartCount"] == 1
            and get_main_container_status(status)["ready"]
        ),
    )
    assert "Liveness probe failed" in get_events(kube, "probed")


HOOK_SERVER_SCRIPT = "echo > /tmp/started; echo > /tmp/stopping; trap 'sleep 1; exit' TERM; "
HOOK_SERVER_SCRIPT += "httpd -f -vv -p 8080 -h /tmp & wait"


@declare_objects(
    build_pod(
        "hooked",
        build_container(
            lifecycle={
                "postStart": {"httpGet": {"port": 8080, "path": "/started"}},
                "preStop": {"httpGet": {"port": 8080, "path": "/stopping"}},
            }
        ),
        initContainers=[
            build_container(
                HOOK_SERVER_SCRIPT,
                "server",
                restartPolicy="Always",
                lifecycle={
                    "postStart": build_exec_action(
                        "until nc 127.0.0.1 8080 </dev/null; do sleep 1; done"
                    )
                },
            )
        ],
    )
)
def test_hooks_reach_the_pods_address(kube):
    wait_until_ready(kube, "hooked")
    with start_kubectl(kube, "logs", "-f", "hooked", "-c", "server") as log:
        assert any(b"url:/started" in line for line in log.stdout)
        kube.run_kubectl("delete", "pod", "hooked", "--wait=false")
        assert b"url:/stopping" in log.stdout.read()


@declare_objects(
    build_one_shot_pod(
        "over-limit", "exec tail /dev/zero", main={"resources": {"limits": {"memory": "32Mi"}}}
    ),
    build_one_shot_pod("unstartable", "", main={"command": ["/no/such/program"]}),
    build_pod("imageless", build_container(image="docker.io/library/no-such-image:1")),
)
def test_failures_show_their_reasons(kube):
    def wait_for_termination(name):
        return get_main_container_status(
            wait_for_pod_status(
                kube, name, lambda status: get_main_container_status(status)["state"]["terminated"]
            )
        )["state"]

    over_limit = wait_for_termination("over-limit")["terminated"]
    unstartable = wait_for_termination("unstartable")["terminated"]
    assert (over_limit["reason"], over_limit["exitCode"]) == ("OOMKilled", 137)
    assert unstartable["reason"] == "StartError"
    assert "/no/such/program" in unstartable["message"]
    wait_for_pod_status(
        kube,
        "imageless",
        lambda status: (
            "no-such-image" in get_main_container_status(status)["state"]["waiting"]["message"]
        ),
    )
    kube.run_kubectl("delete", "pod", "imageless", "--wait=false")


@declare_objects(
    build_pod(
        "graceful",
        build_container(
            "trap 'cat /hook; sleep 1; echo done; exit' TERM; echo up; sleep 100000 & wait",
            lifecycle={"preStop": build_exec_action("echo hook > /hook")},
        ),
        terminationGracePeriodSeconds=3000,
    ),
    build_pod(
        "ignores-term",
        build_container("trap '' TERM; sleep 100000"),
        terminationGracePeriodSeconds=2,
    ),
)
def test_deletion_is_graceful_then_forced(kube):
    wait_until_ready(kube, "graceful")
    wait_until_ready(kube, "ignores-term")
    with start_kubectl(kube, "logs", "-f", "graceful") as log:
        assert log.stdout.readline() == b"up\n"
        kube.run_kubectl("delete", "pod", "graceful", "ignores-term")
        assert log.stdout.read() == b"hook\ndone\n"


VOLUMES = {
    "config": {"configMap": {"name": "settings"}},
    "secret": {"secret": {"secretName": "password"}},
    "downward": {
        "downwardAPI": {"items": [{"path": "n", "fieldRef": {"fieldPath": "metadata.name"}}]}
    },
    "projected": {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
    "disk": {"emptyDir": {}},
    "memory": {"emptyDir": {"medium": "Memory"}},
    "host": {"hostPath": {"path": "/run/host-directory", "type": "DirectoryOrCreate"}},
    "claim": {"persistentVolumeClaim": {"claimName": "claim"}},
}
STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}


@declare_objects(
    build_resource("ConfigMap", "settings", data={"colour": "blue"}),
    build_resource("Secret", "password", stringData={"word": "hush"}),
    build_resource(
        "PersistentVolume",
        "volume",
        spec={
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": "/run/persistent", "type": "DirectoryOrCreate"},
            **STORAGE,
        },
    ),
    build_resource(
        "PersistentVolumeClaim",
        "claim",
        spec={"resources": {"requests": {"storage": "1Gi"}}, **STORAGE},
    ),
    build_pod(
        "mounts",
        build_container(
            volumeMounts=[
                *({"name": name, "mountPath": f"/v/{name}"} for name in VOLUMES),
                {"name": "config", "mountPath": "/etc/colour", "subPath": "colour"},
                {"name": "host", "mountPath": "/v/protected", "readOnly": True},
            ],
            securityContext={"readOnlyRootFilesystem": True},
        ),
        volumes=[{"name": name, **source} for name, source in VOLUMES.items()],
    ),
)
def test_common_volume_types_are_mounted(kube):
    wait_until_ready(kube, "mounts")
    script = """set -e; cd /v
        cat config/colour /etc/colour secret/word downward/n; head -c 3 projected/token
        for item in disk memory host claim; do echo $item > $item/file; done
        stat -fc ' %T' memory; cat protected/file
        for item in config protected /; do touch $item/new 2>/dev/null || echo read-only; done"""
    assert (
        exec_shell(kube, "mounts", script)
        == "bluebluehushmountseyJ tmpfs\nhost\n" + "read-only\n" * 3
    )
    assert Path("/run/host-directory/file").read_text() == "host\n"
    assert Path("/run/persistent/file").read_text() == "claim\n"


def test_an_image_volume_is_mounted_read_only(kube, registry):
    image = registry.push_image("model", [build_layer({"weights/small": "42\n"})])
    mounts = [
        *build_shared_mounts("/all"),
        {"name": "shared", "mountPath": "/part", "subPath": "weights"},
    ]
    script = "cat /all/weights/small /part/small; touch /all/new 2>/dev/null || echo read-only"
    volumes = [{"name": "shared", "image": {"reference": image}}]
    kube.apply_objects(
        build_one_shot_pod("model", script, main={"volumeMounts": mounts}, volumes=volumes)
    )
    assert wait_for_output(kube, "model") == "42\n42\nread-only\n"


LOG_FLOOD_SCRIPT = "echo first; until [ -e /go ]; do sleep 0.2; done; "
LOG_FLOOD_SCRIPT += f"printf '%0999d\\n' $(seq 1200); {IDLE_SCRIPT}"


@declare_objects(build_pod("log-flood", build_container(LOG_FLOOD_SCRIPT)))
def test_logs_are_followed_and_rotated(kube):
    wait_until_ready(kube, "log-flood")
    uid = kube.get_object("pod", "log-flood")["metadata"]["uid"]
    directory = Path(f"/var/log/pods/default_log-flood_{uid}/main")
    with start_kubectl(kube, "logs", "-f", "log-flood") as log:
        assert log.stdout.readline() == b"first\n"
        exec_shell(kube, "log-flood", "touch /go")
        assert int(log.stdout.readline()) == 1
    kube.wait_until(
        lambda: list(directory.glob("0.log.*")) and (directory / "0.log").exists(), "a rotation"
    )
    exec_shell(kube, "log-flood", "echo rotated > /proc/1/fd/1")
    kube.wait_until(
        lambda: kube.run_kubectl("logs", "--tail=1", "log-flood") == "rotated\n", "the new file"
    )
    stored = "".join(
        path.read_text() for path in [*sorted(directory.glob("0.log.*")), directory / "0.log"]
    )
    assert [int(number) for number in re.findall(r" stdout F (\d+)", stored)] == list(
        range(1, 1201)
    )


@declare_objects(build_pod("shell"))
def test_exec_and_cp_transfer_data(kube, tmp_path):
    wait_until_ready(kube, "shell")
    command = kube.build_kubectl_command(
        "exec", "-i", "shell", "--", "sh", "-c", "cat; echo bad >&2; exit 5"
    )
    result = subprocess.run(command, input="good", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.split()[0]) == (5, "good", "bad")
    (tmp_path / "sent").write_bytes(data := os.urandom(3 * MIB))
    kube.run_kubectl("cp", str(tmp_path / "sent"), "shell:/data")
    kube.run_kubectl("cp", "shell:/data", str(tmp_path / "back"))
    assert (tmp_path / "back").read_bytes() == data
    master, terminal = pty.openpty()
    with start_kubectl(kube, "exec", "-it", "shell", "--", "tty", stdin=terminal) as process:
        assert b"/dev/pts/" in process.stdout.read()
    os.close(master)
    os.close(terminal)


@declare_objects(
    build_one_shot_pod(
        "reader", "read word; echo got $word; cat", main={"stdin": True, "stdinOnce": True}
    )
)
def test_attach_connects_stdin_and_stdout(kube):
    wait_until_ready(kube, "reader")
    with start_kubectl(kube, "attach", "-qi", "reader", stdin=subprocess.PIPE) as process:
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"got hello\n"
        process.stdin.close()
        assert wait_for_output(kube, "reader") == "got hello\n"


@declare_objects(
    build_pod(
        "site",
        build_container(
            WEB_SERVER_SCRIPT,
            readinessProbe={"httpGet": {"port": 8080}, **PROBE_TIMING},
            ports=[{"containerPort": 8080, "hostPort": 18080}],
        ),
    )
)
def test_port_forward_and_a_host_port_reach_the_pod(kube):
    status = wait_until_ready(kube, "site")
    with start_kubectl(kube, "port-forward", "--address=127.0.0.1", "site", ":8080") as process:
        address = re.search(r"127\.0\.0\.1:\d+", process.stdout.readline().decode())[0]
        assert [fetch_page(address) for _ in range(3)] == ["site\n"] * 3
    assert fetch_page(f"{status['hostIP']}:18080") == "site\n"


@declare_objects(build_pod("target", build_container(f"echo marker > /marker; {IDLE_SCRIPT}")))
def test_debug_container_shares_the_target_pid_namespace(kube):
    wait_until_ready(kube, "target")
    options = (f"--image={IMAGE}", "--target=main", "--container=debugger", "--profile=general")
    kube.run_kubectl("debug", "target", *options, "--", "cat", "/proc/1/root/marker")
    wait_for_pod_status(
        kube,
        "target",
        lambda status: status["ephemeralContainerStatuses"][0]["state"]["terminated"],
    )
    assert kube.run_kubectl("logs", "target", "-c", "debugger") == "marker\n"


@declare_objects(
    build_pod("growing", build_container(resources={"limits": {"cpu": "500m", "memory": "64Mi"}}))
)
def test_in_place_resize_changes_limits_without_a_restart(kube):
    before = get_main_container_status(wait_until_ready(kube, "growing"))
    limits = {"cpu": "700m", "memory": "96Mi"}
    resized = {"name": "main", "resources": {"limits": limits, "requests": limits}}
    patch = json.dumps({"spec": {"containers": [resized]}})
    kube.run_kubectl("patch", "pod", "growing", "--subresource=resize", "-p", patch)
    files = "memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
    script = f"cd /sys/fs/cgroup; cat {'memory.max cpu.max' if is_cgroup_v2() else files}"
    expected = [str(96 * MIB), "70000"]
    kube.wait_until(
        lambda: exec_shell(kube, "growing", script).split()[:2] == expected, "the new limits"
    )
    if not is_evented(kube):  # otherwise kubelet reads the status again only within five minutes
        wait_for_pod_status(
            kube,
            "growing",
            lambda status: get_main_container_status(status)["resources"]["limits"] == limits,
        )
    after = get_main_container_status(wait_until_ready(kube, "growing"))
    assert (after["containerID"], after["restartCount"]) == (before["containerID"], 0)


@declare_objects(
    build_one_shot_pod(
        "mapped",
        "cat /proc/self/uid_map; touch /shared/file; stat -c %u /bin/sh /shared/file",
        main={"volumeMounts": build_shared_mounts()},
        volumes=SHARED_VOLUMES,
        hostUsers=False,
    )
)
def test_a_user_namespace_maps_ids_and_volumes(kube):
    container_id, host_id, length, *owners = map(int, wait_for_output(kube, "mapped").split())
    assert (container_id, length, owners) == (0, 65536, [0, 0])
    assert host_id >= 65536


@declare_objects(
    build_one_shot_pod("on-host", "hostname; readlink /proc/self/ns/net", hostNetwork=True),
    build_pod(
        "shared-pid",
        build_container(),
        build_container("exec sleep 4321", "peer"),
        shareProcessNamespace=True,
    ),
)
def test_host_network_and_shared_pid_namespaces_apply(kube):
    assert wait_for_output(kube, "on-host").split() == ["node", os.readlink("/proc/self/ns/net")]
    wait_until_ready(kube, "shared-pid")
    kube.wait_until(
        lambda: "sleep 4321" in exec_shell(kube, "shared-pid", "ps", "-c", "main"), "the peer"
    )


@declare_objects(
    build_pod("crashing", build_container("echo fatal error | tee /dev/termination-log; exit 3"))
)
def test_a_crash_loop_backs_off_and_keeps_the_previous_log(kube):
    status = wait_for_pod_status(
        kube,
        "crashing",
        lambda status: get_main_container_status(status)["lastState"]["terminated"],
    )
    terminated = get_main_container_status(status)["lastState"]["terminated"]
    assert (terminated["exitCode"], terminated["reason"], terminated["message"]) == (
        3,
        "Error",
        "fatal error\n",
    )
    kube.wait_until(lambda: "Back-off restarting" in get_events(kube, "crashing"), "the back-off")
    previous = kube.build_kubectl_command("logs", "--previous", "crashing")
    kube.wait_until(
        lambda: subprocess.run(previous, capture_output=True).stdout == b"fatal error\n", "the log"
    )
    kube.run_kubectl("delete", "pod", "crashing", "--wait=false")


@declare_objects(
    build_pod("watched", build_container(f"head -c 3000000 /dev/zero > /data; {IDLE_SCRIPT}"))
)
def test_kubelet_has_the_pods_stats(kube):
    def has_complete_stats():
        summary = get_stats_summary(kube, "watched")
        (first,) = summary.get("containers") or [{}]
        written = first.get("rootfs", {}).get("usedBytes", 0)
        return written >= 3e6 and "network" in summary and summary

    wait_until_ready(kube, "watched")
    summary = kube.wait_until(has_complete_stats, "the summary")
    assert summary["network"]["name"] == "eth0"
    assert summary["containers"][0]["memory"]["workingSetBytes"] > 0
    assert summary["containers"][0]["cpu"]["usageCoreNanoSeconds"] > 0
    for path in ("/metrics/cadvisor", "/metrics/resource"):
        names = {
            (name, labels.get("container"))
            for name, labels, _ in scrape_metrics(kube, path)
            if labels.get("pod") == "watched"
        }
        assert ("container_memory_working_set_bytes", "main") in names


@slow
@declare_objects(
    build_pod(
        "disk-filler",
        build_container(
            f"head -c 5000000 /dev/zero > /data; {IDLE_SCRIPT}",
            resources={"limits": {"ephemeral-storage": "2Mi"}},
        ),
    )
)
def test_a_writable_layer_over_its_limit_is_evicted(kube):
    status = wait_for_pod_status(kube, "disk-filler", lambda status: status["reason"] == "Evicted")
    assert "ephemeral" in status["message"]


def test_kubelet_subscribes_to_events_only_with_evented_pleg(kube):
    metrics = kube.query_kubelet("/metrics")
    counts = dict(
        re.findall(r"^kubelet_evented_pleg_connection_(\w+)_count (\d+)", metrics, re.MULTILINE)
    )
    assert (counts.get("success", "0") != "0") == is_evented(kube)
    assert counts.get("error", "0") == "0"


@declare_objects(
    build_pod("steady", build_container("i=0; while :; do echo $((i+=1)); sleep 0.2; done")),
    build_one_shot_pod(
        "exiting",
        "until [ -e /shared/go ]; do sleep 0.2; done; exit 9",
        main={"volumeMounts": build_shared_mounts()},
        volumes=SHARED_VOLUMES,
    ),
)
def test_killing_the_daemon_restarts_no_container(kube):
    def list_container_identities():
        return {
            (item.id, item.metadata.attempt)
            for item in kube.runtime.cri.ListContainers().containers
            if item.labels["io.kubernetes.pod.name"] in ("steady", "exiting")
        }

    address = wait_until_ready(kube, "steady")["podIP"]
    wait_until_ready(kube, "exiting")
    uid = kube.get_object("pod", "exiting")["metadata"]["uid"]
    before = list_container_identities()
    warnings = kube.kubelet.log_path.read_text().count("connection refused")
    kube.runtime.kill()
    (kube.kubelet.root / f"pods/{uid}/volumes/kubernetes.io~empty-dir/shared/go").touch()
    kube.wait_until(
        lambda: kube.kubelet.log_path.read_text().count("connection refused") > warnings,
        "kubelet to fail to connect",
    )
    kube.runtime.start()
    kube.apply_objects(build_one_shot_pod("afterwards", "echo fine"))
    assert wait_for_output(kube, "afterwards") == "fine\n"
    wait_for_pod_status(
        kube,
        "exiting",
        lambda status: get_main_container_status(status)["state"]["terminated"]["exitCode"] == 9,
    )
    status = wait_until_ready(kube, "steady")
    assert list_container_identities() == before
    assert status["podIP"] == address
    assert get_main_container_status(status)["restartCount"] == 0
    lines = kube.run_kubectl("logs", "steady").split()
    assert lines == [str(number + 1) for number in range(len(lines))]
    assert exec_shell(kube, "steady", "echo in") == "in\n"


@slow
def test_deleting_everything_leaves_no_pod_running(kube):
    kube.run_kubectl("delete", "deployments,jobs,pods", "--all", "--grace-period=1")
    kube.wait_until(
        lambda: not kube.runtime.cri.ListPodSandboxStats().stats, "the last pod to stop"
    )
    kube.wait_until(
        lambda: not list(Path("/run/netns").glob("cri-*")), "the removal of the namespaces"
    )
