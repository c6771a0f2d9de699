"""Runs probe.sh in a container, and parses its output."""

from pathlib import Path

from conformance.differential.normalize import Properties, normalize_properties
from conformance.differential.scenarios import Scenario
from testing import images, streams
from testing.client import SLEEP_COMMAND, Client, Fields, merge_fields
from testing.registry import Registry

_COMMAND = ["sh", "-c", Path(__file__).with_name("probe.sh").read_text()]
# What kubelet sends for every pod and container, beyond the client's defaults.
_POD: Fields = {
    "hostname": "probe",
    "dns_config": {"servers": ["192.0.2.53"], "searches": ["a.test"], "options": ["ndots:5"]},
}
_CONTAINER: Fields = {
    "envs": [{"key": "FROM_POD", "value": b"1"}],
    "linux": {
        "resources": {"oom_score_adj": 1000},
        "security_context": {"masked_paths": ["/proc/version"], "readonly_paths": ["/proc/sys"]},
    },
}


def run_probe(cri: Client, registry: Registry, scenario: Scenario) -> Properties:
    """Run probe.sh under `scenario` through `cri`, and return the normalized properties."""
    image = cri.image
    if scenario.image:
        image = registry.push_image(
            "differential", [images.build_busybox_layer()], **scenario.image
        )
        cri.pull_image(image)
    pod = cri.run_default_pod(**merge_fields(_POD, scenario.pod))
    try:
        command = SLEEP_COMMAND if scenario.exec_mode else _COMMAND
        container = cri.start_container(
            pod, command, image=image, **merge_fields(_CONTAINER, scenario.container)
        )
        output = _read_output(cri, container, scenario)
    finally:
        cri.remove_pod(pod)
    # With a user namespace, runc may write a warning to a CRI-O container's stderr.
    *lines, last_line = (line for line in output.splitlines() if not line.startswith("time="))
    if last_line != "end=" or not all("=" in line for line in lines):
        raise RuntimeError(f"the probe failed:\n{output}")
    pairs = (line.split("=", 1) for line in lines)
    properties = {name.strip(): " ".join(value.split()) for name, value in pairs}
    return normalize_properties(properties, privileged=scenario.is_privileged)


def _read_output(cri: Client, container: str, scenario: Scenario) -> str:
    match scenario.exec_mode:
        case None:
            cri.wait_for_log(container, "\nend=")
            return cri.read_logs(container)
        case "sync":
            reply = cri.ExecSync(container_id=container, cmd=_COMMAND)
            return str((reply.stderr + reply.stdout).decode())
        case mode:
            options = {"stdin": mode != "stream", "tty": mode == "terminal"}
            result = streams.start_exec(cri, container, _COMMAND, **options).wait_for_result()
            return (result.stderr + result.stdout).decode()
