"""The lifecycle of a pod, driven by crictl."""

import json

import pytest

from testing.node import DEFAULT_TIMEOUT, run_command, wait_until


@pytest.mark.needs("crictl")
@pytest.mark.parametrize("network", ["bridge", "cni"])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_crictl_runs_stops_and_removes_pods(daemon, tmp_path, runtime, network):
    shim = daemon(runtime=runtime, network=network, pull=False)
    image = shim.cri.image
    endpoint = f"unix://{shim.socket}"

    def run_crictl(*arguments):
        return run_command(
            "crictl", "-r", endpoint, "-i", endpoint, "-t", f"{DEFAULT_TIMEOUT}s", *arguments
        ).strip()

    def start_pod(name, script):
        """Start a pod and a container from files as minimal as crictl's examples."""
        pod_file = tmp_path / f"{name}-pod.json"
        container_file = tmp_path / f"{name}.json"
        metadata = {"name": name, "namespace": "default", "uid": name}
        pod_config = {"metadata": metadata, "hostname": name, "log_directory": str(tmp_path)}
        pod_file.write_text(json.dumps(pod_config))
        config = {"metadata": {"name": name}, "image": {"image": image}, "log_path": f"{name}.log"}
        container_file.write_text(json.dumps(config | {"command": ["sh", "-c", script]}))
        pod = run_crictl("runp", pod_file)
        container = run_crictl("create", pod, container_file, pod_file)
        run_crictl("start", container)
        return pod, container

    run_crictl("pull", image)
    pod, server = start_pod(
        "server", "trap 'exit 4' TERM; httpd -h /etc; echo up; sleep 1000 & wait"
    )
    client_pod, client = start_pod("client", "exec sleep 1000")
    wait_until(lambda: run_crictl("logs", server) == "up")
    address = json.loads(run_crictl("inspectp", pod[:13]))["status"]["network"]["ip"]
    assert (
        run_crictl("exec", "--sync", client, "wget", "-qO-", f"http://{address}/hostname")
        == "server"
    )
    assert set(run_crictl("ps", "--quiet").split()) == {server, client}

    run_crictl("stop", "--timeout", "60", server)
    status = json.loads(run_crictl("inspect", server))["status"]
    assert (status["state"], status["exitCode"]) == ("CONTAINER_EXITED", 4)
    run_crictl("stopp", pod)
    run_crictl("rmp", pod)
    run_crictl("rmp", "--force", client_pod)
    run_crictl("rmi", image)
    assert not run_crictl("pods", "-q") + run_crictl("ps", "-aq") + run_crictl("images", "-q")
