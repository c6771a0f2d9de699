"""Real NRI plugins under a real kubelet."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest

from testing.node import wait_until
from testing.nri_samples import run_sample_plugin
from tests.e2e.cluster.kube import LONG_TIMEOUT, build_one_shot_pod, wait_for_output

CDI_DIRECTORY = Path("/run/test-cdi")
pytestmark = [
    pytest.mark.slow,
    LONG_TIMEOUT,
    pytest.mark.parametrize(
        "cluster", [{"toml": f'containers.cdi_dirs = ["{CDI_DIRECTORY}"]'}], indirect=True, ids=[""]
    ),
]


def run_annotated_pod(cluster, plugin_count, name, script, annotations):
    """Return the output of `script` in the pod `name`, once `plugin_count` plugins are ready."""

    def count_plugins():
        return len(json.loads(cluster.runtime.cri.Status(verbose=True).info["nri"])["plugins"])

    wait_until(lambda: count_plugins() == plugin_count, "the plugins' synchronization")
    pod = build_one_shot_pod(name, script)
    pod["metadata"]["annotations"] = annotations
    cluster.apply_objects(pod)
    return wait_for_output(cluster, name)


@pytest.mark.needs("nri-logger", "nri-ulimit-adjuster", "nri-device-injector")
def test_sample_plugins_adjust_a_pod(cluster, tmp_path):
    (tmp_path / "file").write_text("mounted\n")
    mount = {"source": str(tmp_path), "destination": "/data", "type": "bind", "options": ["bind"]}
    device = {"path": "/dev/extra", "type": "c", "major": 1, "minor": 5}
    annotations = {
        "ulimits.nri.containerd.io/container.main": "[{type: nofile, soft: 321, hard: 654}]",
        "devices.noderesource.dev/container.main": json.dumps([device]),
        "mounts.noderesource.dev/container.main": json.dumps([mount]),
    }
    script = "ulimit -n; head -c 4 /dev/extra | wc -c; cat /data/file; echo ${LOGGER%%-*}"
    with ExitStack() as stack:
        log_path = stack.enter_context(run_sample_plugin("logger", 10, "-set-env=LOGGER"))
        stack.enter_context(run_sample_plugin("ulimit-adjuster", 20))
        stack.enter_context(run_sample_plugin("device-injector", 30))
        output = run_annotated_pod(cluster, 3, "adjusted", script, annotations)
        assert output.split() == ["321", "4", "mounted", "logger"]
        cluster.run_kubectl("delete", "pod", "adjusted")
        for event in ("RunPodSandbox", "PostStartContainer", "StopContainer", "StopPodSandbox"):
            wait_until(lambda event=event: f"{event}:" in log_path.read_text(), event)


@pytest.mark.needs("nri-nvidia")
def test_nvidia_plugin_injects_a_mock_gpu(cluster):
    """nri-nvidia is a program that only starts the NRI package of NVIDIA's container toolkit."""
    device_node = {"path": "/dev/nvidia0", "hostPath": "/dev/zero"}
    edits = {"deviceNodes": [device_node], "env": ["GPU=mock"]}
    CDI_DIRECTORY.mkdir(exist_ok=True)
    (CDI_DIRECTORY / "nvidia.json").write_text(
        json.dumps(
            {
                "cdiVersion": "0.6.0",
                "kind": "nvidia.com/gpu",
                "devices": [{"name": "0", "containerEdits": edits}],
            }
        )
    )
    annotations = {"nvidia.cdi.k8s.io/container.main": "nvidia.com/gpu=0"}
    with run_sample_plugin("nvidia", 10):
        script = "echo $GPU; head -c 4 /dev/nvidia0 | wc -c"
        assert run_annotated_pod(cluster, 1, "gpu", script, annotations).split() == ["mock", "4"]
