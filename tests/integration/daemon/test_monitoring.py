"""The daemon's metrics, log, traces, health and reflection."""

import json
import os
import re
import signal
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from cri_shim.api import admin_pb2, admin_pb2_grpc, cri_pb2, cri_pb2_grpc
from testing import node
from testing.assertions import assert_rpc_error

MONITORING_DIRECTORY = node.REPOSITORY_ROOT / "packaging/monitoring"


def scrape_metrics(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        return reply.read().decode()


def parse_samples(text):
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    return {
        (sample.name.removeprefix("cri_shim_"), *sample.labels.values()): sample.value
        for sample in samples
    }


def list_dashboard_queries():
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@pytest.mark.needs("promtool")
def test_metrics_count_rpcs_objects_and_events(daemon):
    port = node.find_free_port()
    instance = daemon(toml=f'metrics.address = "127.0.0.1:{port}"')
    pod = instance.cri.run_default_pod()
    instance.cri.start_container(pod)
    limit = {"memory_limit_in_bytes": 16 << 20, "memory_swap_limit_in_bytes": 16 << 20}
    oom_container = instance.cri.start_container(
        pod, ["dd", "if=/dev/zero", "bs=64M"], linux={"resources": limit}
    )
    assert instance.cri.wait_for_exit(oom_container).reason == "OOMKilled"
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        instance.cri.run_default_pod(handler="absent")

    text = scrape_metrics(port)
    samples = parse_samples(text)
    assert samples["rpc_requests_total", "OK", "StartContainer"] == 2
    assert samples["rpc_requests_total", "INVALID_ARGUMENT", "RunPodSandbox"] == 1
    assert samples["rpc_duration_seconds_count", "RunPodSandbox"] == 2
    assert samples["step_duration_seconds_count", "attach the network"] == 1
    assert (
        samples["pods", "ready"]
        == samples["containers", "running"]
        == samples["containers", "exited"]
        == 1
    )
    assert samples["oom_kills_total",] == samples["keeper_up",] == samples["network_ready",] == 1
    assert samples["pull_received_bytes_total",] > 100_000
    node.run_command(node.require_executable("promtool"), "check", "metrics", stdin=text)
    queries = " ".join(
        [(MONITORING_DIRECTORY / "alerts.yml").read_text(), *list_dashboard_queries()]
    )
    assert {
        name for name in re.findall(r"(?:cri_shim|process)_\w+", queries) if name not in text
    } == set()

    (keeper,) = (
        process
        for process in instance.list_helper_processes()
        if "keeper.server" in process.command
    )
    os.kill(keeper.pid, signal.SIGKILL)
    node.wait_until(
        lambda: parse_samples(scrape_metrics(port))["keeper_reconnections_total",], "the count"
    )


@pytest.mark.usefixtures("node")
@pytest.mark.needs("promtool")
def test_alert_rules_and_dashboard_queries_are_valid(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in list_dashboard_queries()]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    output = node.run_command(
        node.require_executable("promtool"),
        "check",
        "rules",
        MONITORING_DIRECTORY / "alerts.yml",
        tmp_path / "panels.yml",
    )
    assert output.count("SUCCESS") == 2


def test_dashboard_stat_panels_use_instant_queries():
    """A range query would show the last value of a daemon that is down."""
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    stat_targets = [
        target for panel in panels if panel["type"] == "stat" for target in panel["targets"]
    ]
    assert {target.get("instant") for target in stat_targets} == {True}


def test_metrics_port_in_use_fails_startup(daemon):
    with socket.create_server(("127.0.0.1", 0)) as other:
        instance = daemon(
            start=False, toml=f'metrics.address = "127.0.0.1:{other.getsockname()[1]}"'
        )
        assert instance.spawn_process().wait(node.DEFAULT_TIMEOUT) == 1
    assert "Address already in use. Choose another `metrics.address`" in instance.log


@pytest.mark.needs("grpcurl")
def test_grpcurl_discovers_services_by_reflection(shared_daemon):
    def run_grpcurl(*arguments):
        target = f"unix://{shared_daemon.socket}"
        return node.run_command(
            node.require_executable("grpcurl"), "-plaintext", target, *arguments
        )

    services = run_grpcurl("list").split()
    assert {"runtime.v1.RuntimeService", "runtime.v1.ImageService"} < set(services)
    assert "rpc RunPodSandbox" in run_grpcurl("describe")
    assert '"cri-shim"' in run_grpcurl("runtime.v1.RuntimeService/Version")
    assert json.loads(run_grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_health_is_reported_per_service(cri):
    health = health_pb2_grpc.HealthStub(cri.channel)
    request_type = health_pb2.HealthCheckRequest
    watch = health.Watch(request_type(service="runtime.v1.ImageService"))
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    watch.cancel()
    with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
        health.Check(request_type(service="absent"))
    listed = health.List(health_pb2.HealthListRequest()).statuses
    assert listed["runtime.v1.RuntimeService"].status == health_pb2.HealthCheckResponse.SERVING


def test_log_line_starts_with_event_and_names_object(shared_daemon):
    with assert_rpc_error(grpc.StatusCode.INVALID_ARGUMENT):
        admin = admin_pb2_grpc.AdminStub(shared_daemon.cri.channel)
        admin.ImportImages(admin_pb2.ImportImagesRequest(path="/absent.tar"))
    *_, line = (
        json.loads(text) for text in shared_daemon.log.splitlines() if "ImportImages" in text
    )
    assert list(line)[:3] == ["timestamp", "level", "event"]
    assert "/absent.tar" in line["on"]


@pytest.mark.slow
def test_slow_call_logs_its_step(shared_daemon):
    cri = shared_daemon.cri
    cri.exec_shell(cri.start_container(cri.run_default_pod()), "sleep 11")
    (line,) = (line for line in shared_daemon.log.splitlines() if "slow call" in line)
    assert (json.loads(line)["rpc"], json.loads(line)["step"]) == ("ExecSync", "run the command")


def test_sigusr1_logs_every_threads_stack(shared_daemon):
    os.kill(shared_daemon.pid, signal.SIGUSR1)
    node.wait_until(lambda: "daemon/main.py" in shared_daemon.log, "the stacks")
    assert shared_daemon.cri.is_serving()


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):  # noqa: N802
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_traces_continue_caller_context(daemon):
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    instance = daemon(pull=False, toml=f'tracing.endpoint = "http://127.0.0.1:{port}"')
    trace = os.urandom(16)
    parent = os.urandom(8)
    metadata = [("traceparent", f"00-{trace.hex()}-{parent.hex()}-01")]
    runtime = cri_pb2_grpc.RuntimeServiceStub(instance.cri.channel)
    request = cri_pb2.RunPodSandboxRequest(config=instance.cri.build_pod_config())
    instance.cri.pod_ids.append(runtime.RunPodSandbox(request, metadata=metadata).pod_sandbox_id)
    with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
        runtime.ContainerStatus(cri_pb2.ContainerStatusRequest(container_id="x"), metadata=metadata)
    instance.cri.remove_created_pods()  # calls without a trace begin none
    instance.stop()
    server.stop(0)

    assert {span.trace_id for span in collector.spans} == {trace}
    spans = {span.name.rpartition("/")[2]: span for span in collector.spans}
    assert spans["RunPodSandbox"].parent_span_id == parent
    assert spans["attach the network"].parent_span_id == spans["RunPodSandbox"].span_id
    assert spans["ContainerStatus"].status.message == "NOT_FOUND"


def test_malformed_collector_header_is_not_logged(daemon):
    env = {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer s3cret"}
    instance = daemon(pull=False, env=env, toml='tracing.endpoint = "http://127.0.0.1:4317"')
    assert "is not NAME=VALUE" in instance.log
    assert "s3cret" not in instance.log


def test_requests_cannot_add_metric_series(daemon):
    port = node.find_free_port()
    cri = daemon(toml=f'metrics.address = "127.0.0.1:{port}"').cri

    def list_series_after_requests(name):
        pod = cri.run_default_pod(name)
        cri.remove_pod(pod)
        with assert_rpc_error(grpc.StatusCode.UNIMPLEMENTED):
            cri.channel.unary_unary(f"/runtime.v1.RuntimeService/{name}")(b"")
        with assert_rpc_error(grpc.StatusCode.NOT_FOUND):
            cri.ContainerStatus(container_id=name)
        return set(parse_samples(scrape_metrics(port)))

    assert list_series_after_requests("first") == list_series_after_requests("second")
