"""A handler's `arguments` and `privileged_without_host_devices`, and `default_handler`."""

import grpc
import pytest

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.node import require_executable

PRIVILEGED = {"security_context": {"privileged": True}}
LABEL_ARGUMENT = "--label=two words; $HOME 'quoted'"


def write_strict_wrapper(directory, runtime):
    """Write a wrapper that logs each command for a container, or "missing" if it has no label."""
    (wrapper := directory / runtime).write_text(f"""#!/bin/sh
        case $1 in
        --label=*) printf '%s\\n' "$1" >{directory}/label; shift; echo "$*" >>{directory}/calls ;;
        --root) echo missing >>{directory}/calls ;;
        esac
        exec {require_executable(runtime)} "$@"
    """)
    wrapper.chmod(0o755)
    return wrapper


@pytest.mark.parametrize(
    ("runtime", "expected_commands"),
    [
        ("crun", {"create", "start", "exec", "delete"}),
        pytest.param("runsc", {"create", "exec", "wait", "kill"}, marks=pytest.mark.slow),
    ],
)
def test_arguments_precede_every_command_and_outlive_the_handler(
    daemon, tmp_path, runtime, expected_commands
):
    toml = f"""
        default_handler = "custom"
        handlers.custom.runtime = "{write_strict_wrapper(tmp_path, runtime)}"
        handlers.custom.arguments = ["{LABEL_ARGUMENT}"]
    """
    shim = daemon(toml=toml)
    pod = shim.cri.run_default_pod()
    container = shim.cri.start_container(pod)
    shim.toml = ""
    shim.kill()
    shim.start()
    assert shim.cri.exec_shell(container, "echo hello") == "hello\n"
    assert shim.cri.wait_for_exit(shim.cri.start_container(pod, "exit 3")).exit_code == 3
    shim.cri.remove_pod(pod)
    words = set((tmp_path / "calls").read_text().split())
    assert expected_commands <= words
    assert "missing" not in words
    assert (tmp_path / "label").read_text() == f"{LABEL_ARGUMENT}\n"


def test_options_apply_only_to_their_handler(daemon):
    toml = """
        handlers.nested = {runtime = "runc", privileged_without_host_devices = true}
        handlers.runc_typo = {runtime = "runc", arguments = ["--no-such-option"]}
        handlers.crun_typo = {runtime = "crun", arguments = ["--no-such-option"]}
    """
    cri = daemon(toml=toml).cri
    assert {handler.name for handler in cri.Status().runtime_handlers} == {"", "nested"}
    for handler in ("runc_typo", "crun_typo"):
        with assert_rpc_error(grpc.StatusCode.FAILED_PRECONDITION, "--no-such-option"):
            cri.run_default_pod(handler=handler)

    script = """test -c /dev/kmsg; echo $?
        mknod /dev/copy c 1 11; (: </dev/copy) 2>/dev/null && echo allowed || echo denied
        head -c1 /dev/requested | wc -c"""
    devices = [api.Device(host_path="/dev/zero", container_path="/dev/requested")]
    for handler, expected in (("", ["0", "allowed", "1"]), ("nested", ["1", "denied", "1"])):
        pod = cri.run_default_pod(handler=handler, linux=PRIVILEGED)
        assert cri.run_and_get_output(pod, script, linux=PRIVILEGED, devices=devices).split() == (
            expected
        )
