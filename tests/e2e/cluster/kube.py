"""Building Kubernetes manifests, and waiting for pod states."""

import json
import re

import pytest

from testing.node import DEFAULT_TIMEOUT

IMAGE = "docker.io/library/busybox:latest"
IDLE_SCRIPT = "trap exit TERM; sleep 100000 & wait"
WEB_SERVER_SCRIPT = f"hostname > /tmp/index.html; httpd -p 8080 -h /tmp; {IDLE_SCRIPT}"
PROBE_TIMING = {"periodSeconds": int(DEFAULT_TIMEOUT / 30), "timeoutSeconds": int(DEFAULT_TIMEOUT)}
LONG_TIMEOUT = pytest.mark.timeout(20 * DEFAULT_TIMEOUT)
"""Longer than any wait, whose error is more specific."""

_SAMPLE = re.compile(r"^(\w+)\{(.*)\} (\S+)", re.MULTILINE)


def declare_objects(*objects):
    """Declare a test's `objects`. A module's objects are all created before its first test."""

    def decorate(test):
        test.objects = objects
        return test

    return decorate


def build_container(script=IDLE_SCRIPT, name="main", **fields):
    defaults = {"image": IMAGE, "imagePullPolicy": "IfNotPresent"}
    return {"name": name, "command": ["sh", "-c", script], **defaults, **fields}


def build_pod_spec(*containers, **fields):
    return {
        "containers": list(containers or [build_container()]),
        "automountServiceAccountToken": False,
        "dnsPolicy": "Default",
        **fields,
    }


def build_resource(resource_kind, name, version="v1", **fields):
    return {"apiVersion": version, "kind": resource_kind, "metadata": {"name": name}, **fields}


def build_pod(name, *containers, **fields):
    return build_resource("Pod", name, spec=build_pod_spec(*containers, **fields))


def build_one_shot_pod(name, script, **fields):
    """Return the pod `name`, which runs `script` once."""
    return build_pod(
        name, build_container(script, **fields.pop("main", {})), restartPolicy="Never", **fields
    )


def build_exec_action(script):
    return {"exec": {"command": ["sh", "-c", script]}}


def wait_for_pod_status(cluster, name, condition):
    """Wait until the status of the pod `name` meets `condition`, and return the status."""
    status = {}

    def is_condition_met():
        nonlocal status
        status = cluster.get_object("pod", name)["status"]
        try:
            return condition(status)
        except KeyError, IndexError:
            return False

    try:
        cluster.wait_until(is_condition_met, f"pod {name}")
    except TimeoutError as error:
        error.add_note(f"{json.dumps(status, indent=1)}\n{get_events(cluster, name)}")
        raise
    return status


def get_main_container_status(status):
    return status["containerStatuses"][0]


def wait_until_ready(cluster, name):
    def is_ready(status):
        conditions = {item["type"]: item["status"] for item in status["conditions"]}
        return conditions["Ready"] == "True" and status["podIP"]

    return wait_for_pod_status(cluster, name, is_ready)


def wait_for_output(cluster, name):
    """Wait until the pod `name` succeeds, and return its log."""
    status = wait_for_pod_status(
        cluster, name, lambda status: status["phase"] in ("Succeeded", "Failed")
    )
    log = cluster.run_kubectl("logs", name, "-c", "main")
    assert status["phase"] == "Succeeded", (log, status)
    return log


def exec_shell(cluster, name, script, *options):
    return cluster.run_kubectl("exec", name, *options, "--", "sh", "-c", script)


def get_events(cluster, name):
    events = cluster.get_object("events", f"--field-selector=involvedObject.name={name}")["items"]
    return "\n".join(f"{event['reason']}: {event['message']}" for event in events)


def scrape_metrics(cluster, path):
    """Return the (name, labels, value) samples of kubelet's metrics endpoint `path`."""
    return [
        (name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
        for name, labels, value in _SAMPLE.findall(cluster.query_kubelet(path))
    ]


def get_stats_summary(cluster, name):
    pods = json.loads(cluster.query_kubelet("/stats/summary"))["pods"] or []
    return next((item for item in pods if item["podRef"]["name"] == name), {})
