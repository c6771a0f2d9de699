import asyncio
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from cri_shim.admission.controller import PluginFailed
from cri_shim.api import admission_pb2
from cri_shim.api import cri_pb2 as cri
from cri_shim.audit.fields import RequestTarget
from cri_shim.errors import PermissionDenied
from testing.node import wait_until

EXAMPLES = Path(__file__).parents[3] / "examples/admission"
OWNED = cri.RunPodSandboxRequest(config={"labels": {"owner": "me"}})
UNLOCKED = RequestTarget(pod_config=cri.PodSandboxConfig())
LOCKED = RequestTarget(
    pod_config=cri.PodSandboxConfig(metadata={"name": "vault"}, labels={"locked": "true"})
)
ALLOW = """echo '{"allowed": true}'"""
PULL = cri.PullImageRequest(image={"image": "app"}, auth={"password": "hunter2", "auth": "hunter2"})


def format_plugin_table(**keys):
    return "[[plugins]]\n" + "".join(f"{key} = {json.dumps(keys[key])}\n" for key in keys)


def format_script_plugin(text, **keys):
    return format_plugin_table(command=["sh", "-c", text], **keys)


async def test_example_command_plugin_decides_and_recovers(create_harness, tmp_path):
    # The fault script runs just before the plugin.
    fault_script = tmp_path / "fate"
    example = f"{sys.executable} {EXAMPLES}/require_owner.py"
    controller, short_timeout_controller = (
        create_harness(
            format_script_plugin(
                f". {fault_script}; exec {example}", name="owners", timeout=timeout
            )
        ).controller
        for timeout in (60, 0.1)
    )
    fault_script.write_text("")
    with pytest.raises(
        PermissionDenied, match=r"pod web needs the label 'owner' .*owners: NoOwner"
    ):
        unowned = cri.RunPodSandboxRequest(config={"metadata": {"name": "web"}})
        await controller.admit_request("RunPodSandbox", unowned, RequestTarget())
    fault_script.write_text("kill -KILL $$")
    with pytest.raises(PluginFailed, match=r"signal 9.*owners"):
        await controller.admit_request("RunPodSandbox", OWNED, RequestTarget())
    fault_script.write_text("kill -STOP $$")
    with pytest.raises(PluginFailed, match=r"timed out.*owners"):
        await short_timeout_controller.admit_request("RunPodSandbox", OWNED, RequestTarget())
    fault_script.write_text("")
    await controller.admit_request("RunPodSandbox", OWNED, RequestTarget())


async def test_example_service_plugin_decides_and_recovers(create_harness, tmp_path):
    path = str(tmp_path / "lock.sock")
    controller, short_timeout_controller = (
        create_harness(format_plugin_table(socket=path, timeout=seconds)).controller
        for seconds in (60, 0.1)
    )

    def is_listening():
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(path) == 0

    for _ in ("start", "restart"):
        with pytest.raises(PluginFailed, match=rf"UNAVAILABLE.*plugin {path}"):
            await controller.admit_request("Exec", cri.ExecRequest(), UNLOCKED)
        with subprocess.Popen([sys.executable, EXAMPLES / "lock_pods.py", path]) as service:  # noqa: ASYNC220
            try:
                wait_until(is_listening)
                await controller.admit_request("Exec", cri.ExecRequest(), UNLOCKED)
                with pytest.raises(PermissionDenied, match=r"pod vault is locked .*Locked"):
                    await controller.admit_request("Exec", cri.ExecRequest(), LOCKED)
                service.send_signal(signal.SIGSTOP)
                with pytest.raises(PluginFailed, match=rf"timed out.*{path}"):
                    await short_timeout_controller.admit_request(
                        "Exec", cri.ExecRequest(), UNLOCKED
                    )
            finally:
                service.kill()


@pytest.mark.parametrize(
    "text",
    [
        "true",
        "echo yes",
        "echo true",
        "echo {}",
        r"printf '\377'",
        """echo '{"allowed": "true"}'""",
        """echo '{"allowed": 1}'""",
        f"{ALLOW}; {ALLOW}",
        f"{ALLOW}; exit 1",
    ],
)
async def test_invalid_response_denies_request(create_harness, text):
    harness = create_harness(format_script_plugin(text, name="odd"))
    with pytest.raises(PluginFailed, match="plugin odd"):
        await harness.controller.admit_request("Exec", cri.ExecRequest(), UNLOCKED)
    assert harness.read_audit_records()[0]["plugin"] == "odd"


async def test_missing_executable_denies_request(create_harness):
    with pytest.raises(PluginFailed, match="/not/there"):
        await create_harness(format_plugin_table(command=["/not/there"])).controller.admit_request(
            "Exec", cri.ExecRequest(), UNLOCKED
        )


async def test_plugins_run_in_order_until_first_denial(create_harness, tmp_path):
    call_log = tmp_path / "asked"
    harness = create_harness(
        'exempt_namespaces = ["kube-system"]\n'
        + format_script_plugin(f"echo 1 >> {call_log}; {ALLOW}")
        + format_script_plugin(f"echo 2 >> {call_log}; {ALLOW}", rpcs=["Attach"])
        + format_script_plugin(
            f"""echo 3 >> {call_log}; echo '{{"allowed": false}}'""", rpcs=["Exec"]
        )
        + format_script_plugin(f"echo 4 >> {call_log}; {ALLOW}")
    )
    exempt = RequestTarget(pod_config=cri.PodSandboxConfig(metadata={"namespace": "kube-system"}))
    with pytest.raises(PermissionDenied, match="Exec is denied"):
        await harness.controller.admit_request("Exec", cri.ExecRequest(), exempt)
    assert call_log.read_text().split() == ["1", "3"]


async def test_command_input_has_stored_pod_and_no_credentials(create_harness, tmp_path):
    captured_input = tmp_path / "seen"
    controller = create_harness(format_script_plugin(f"cat > {captured_input}; {ALLOW}")).controller
    await controller.admit_request("PullImage", PULL, RequestTarget())
    assert json.loads(captured_input.read_text()) == {
        "rpc": "PullImage",
        "request": {"image": {"image": "app"}},
    }
    assert PULL.auth.password == "hunter2"
    request = cri.CreateContainerRequest(sandbox_config={"labels": {"locked": "no"}})
    await controller.admit_request("CreateContainer", request, LOCKED)
    assert json.loads(captured_input.read_text())["request"]["sandboxConfig"]["labels"] == {
        "locked": "true"
    }


async def test_service_gets_no_credentials_and_must_allow_explicitly(create_harness, tmp_path):
    requests = []
    responses = [admission_pb2.AdmitResponse(allowed=True).SerializeToString(), b"", b"\xff"]

    async def admit(request, _):
        requests.append(request)
        return responses.pop(0)

    server = grpc.aio.server()
    methods = {"Admit": grpc.unary_unary_rpc_method_handler(admit)}
    service = grpc.method_handlers_generic_handler("crishim.admission.v1.Admission", methods)
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"unix:{tmp_path}/s")
    await server.start()
    controller = create_harness(format_plugin_table(socket=f"{tmp_path}/s", timeout=60)).controller
    await controller.admit_request("PullImage", PULL, RequestTarget())
    for error_type in (PermissionDenied, PluginFailed):
        with pytest.raises(error_type):
            await controller.admit_request("PullImage", PULL, RequestTarget())
    await server.stop(0)
    assert b"app" in requests[0]
    assert b"hunter2" not in requests[0]


async def test_hung_plugin_has_bounded_process_count(create_harness, tmp_path, monkeypatch):
    monkeypatch.setattr("cri_shim.admission.controller.MAX_PLUGIN_CALLS", 3)
    calls = tmp_path / "calls"
    unblocked = tmp_path / "unblocked"
    calls.touch()
    text = f"echo >>{calls}; until [ -e {unblocked} ]; do sleep 0.02; done; {ALLOW}"
    controller = create_harness(format_script_plugin(text, timeout=60)).controller
    requests = asyncio.gather(
        *(controller.admit_request("Exec", cri.ExecRequest(), UNLOCKED) for _ in range(20))
    )
    while calls.stat().st_size < 3:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    concurrent_count = calls.stat().st_size
    unblocked.touch()
    await requests
    assert (concurrent_count, calls.stat().st_size) == (3, 20)
