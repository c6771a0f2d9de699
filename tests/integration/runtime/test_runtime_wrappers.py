"""Executables that wrap an OCI runtime, and print its version."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from cri_shim.runtime.oci_cli import is_runc_or_crun
from testing import streams
from testing.assertions import assert_rpc_error
from testing.node import require_executable, wait_until

ADD_VARIABLE_SCRIPT = """
import json, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
spec = json.load(open(path))
spec["process"]["env"].append("INJECTED=yes")
json.dump(spec, open(path, "w"))
"""


def write_wrapper(directory, runtime):
    """Write a wrapper that edits the spec on `create`, and fails `start` if `fail` exists."""
    (directory / "edit.py").write_text(ADD_VARIABLE_SCRIPT)
    (wrapper := directory / runtime).write_text(f"""#!/bin/sh
        case " $* " in
        *" create "*) {sys.executable} -IS {directory}/edit.py "$@" ;;
        *" start "*) [ ! -e {directory}/fail ] || exit 9 ;;
        esac
        exec {require_executable(runtime)} "$@"
    """)
    wrapper.chmod(0o755)
    return str(wrapper)


@pytest.mark.parametrize("runtime", ["runc", "crun", "runsc"])
def test_wrapper_edits_the_spec_on_create(daemon, tmp_path, runtime):
    cri = daemon(runtime=write_wrapper(tmp_path, runtime)).cri
    pod = cri.run_default_pod(linux={"security_context": {"namespace_options": {"pid": api.POD}}})
    container = cri.start_container(pod, "echo $INJECTED; exit 3")
    assert (cri.wait_for_exit(container).exit_code, cri.read_logs(container)) == (3, "yes\n")
    with assert_rpc_error(StatusCode.UNKNOWN, "no-such-program"):
        cri.start_container(pod, ["no-such-program"])


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.slow
def test_wrapper_passes_stdio_and_leaks_nothing_when_start_fails(
    daemon, no_leaks, tmp_path, runtime
):
    shim = daemon(runtime=write_wrapper(tmp_path, runtime))
    with no_leaks(shim):
        pod = shim.cri.run_default_pod()
        assert (
            shim.cri.run_and_get_output(pod, "test -t 1 && echo $INJECTED", tty=True).strip()
            == "yes"
        )
        container = shim.cri.start_container(pod, "read line; echo got $line", stdin=True)
        with streams.attach_container(shim.cri, container, stdin=True) as session:
            session.stdin.write(b"input\n")
            shim.cri.wait_for_log(container, "got input")
        (tmp_path / "fail").touch()
        container = shim.cri.create_container(pod)
        with assert_rpc_error(StatusCode.UNKNOWN, "status 9"):
            shim.cri.StartContainer(container_id=container)
        assert shim.cri.get_container_status(container).reason == "StartError"
        shim.cri.remove_pod(pod)


def test_runc_and_crun_are_identified_by_file_contents(node, tmp_path):
    path = tmp_path / "runc"
    for source, expected in [
        (require_executable("runc"), True),
        (write_wrapper(tmp_path, "crun"), False),
        (require_executable("crun"), True),
        (require_executable("runsc"), False),
        (require_executable("sh"), False),
        ("/dev/null", False),
    ]:
        with open(source, "rb") as source_file, path.open("wb") as copy:
            shutil.copyfileobj(source_file, copy)
        assert is_runc_or_crun(str(path)) == expected, source


@pytest.mark.parametrize("version", ["kata-runtime  : 3.2.0", "Wrapper 1\nkata-runtime : 1.13.0"])
def test_kata_is_rejected_and_not_listed(daemon, tmp_path, version):
    (runtime := tmp_path / "runtime").write_text(f"#!/bin/sh\necho '{version}'")
    runtime.chmod(0o755)
    cri = daemon(toml=f'handlers.vm.runtime = "{runtime}"', pull=False).cri
    assert [handler.name for handler in cri.Status().runtime_handlers] == [""]
    with assert_rpc_error(StatusCode.FAILED_PRECONDITION, "Kata Containers"):
        cri.run_default_pod(handler="vm")


@pytest.mark.needs("nvidia-container-runtime")
def test_nvidia_container_runtime_injects_a_cdi_device(daemon, tmp_path):
    (tmp_path / "cdi").mkdir()
    device_node = {"path": "/dev/nvidia0", "hostPath": "/dev/zero"}
    device = {"name": "0", "containerEdits": {"deviceNodes": [device_node]}}
    cdi_spec = {"cdiVersion": "0.6.0", "kind": "nvidia.com/gpu", "devices": [device]}
    (tmp_path / "cdi/mock.json").write_text(json.dumps(cdi_spec))
    (tmp_path / "config.toml").write_text(f"""
        [nvidia-container-runtime]
        mode = "cdi"
        runtimes = ["{require_executable("runc")}"]
        modes.cdi.spec-dirs = ["{tmp_path}/cdi"]
    """)
    # As NVIDIA's GPU operator installs it: behind a script that names its configuration.
    (wrapper := tmp_path / "nvidia-container-runtime").write_text(f"""#!/bin/sh
        export NVIDIA_CTK_CONFIG_FILE_PATH={tmp_path}/config.toml
        exec {require_executable("nvidia-container-runtime")} "$@"
    """)
    wrapper.chmod(0o755)
    assert not is_runc_or_crun(require_executable("nvidia-container-runtime"))
    cri = daemon(toml=f'handlers.nvidia.runtime = "{wrapper}"').cri
    variables = [{"key": "NVIDIA_VISIBLE_DEVICES", "value": b"0"}]
    script = "head -c 4 /dev/nvidia0 | wc -c"
    assert (
        cri.run_and_get_output(cri.run_default_pod(handler="nvidia"), script, envs=variables)
        == "4\n"
    )


def test_a_timed_out_exec_does_not_read_the_spec_of_a_later_one(daemon, tmp_path):
    (wrapper := tmp_path / "crun").write_text(f"""#!/bin/sh
        for argument; do
          if [ "$previous" = --process ]; then
            touch {tmp_path}/waiting-$$
            until [ -e {tmp_path}/resume ]; do sleep 0.02; done
            cat "$argument" >{tmp_path}/partial-$$; mv {tmp_path}/partial-$$ {tmp_path}/spec-$$
          fi
          previous=$argument
        done
        exec {require_executable("crun")} "$@"
    """)
    wrapper.chmod(0o755)
    cri = daemon(runtime=str(wrapper)).cri
    container = cri.start_container(cri.run_default_pod())
    with assert_rpc_error(StatusCode.DEADLINE_EXCEEDED):
        cri.ExecSync(container_id=container, cmd=["echo", "first"], timeout=1)
    with ThreadPoolExecutor() as pool:
        probe = pool.submit(cri.ExecSync, container_id=container, cmd=["echo", "second"])
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        (tmp_path / "resume").touch()
        assert probe.result().stdout == b"second\n"
    wait_until(lambda: len(list(tmp_path.glob("spec-*"))) == 2)
    specs = [json.loads(path.read_text()) for path in tmp_path.glob("spec-*")]
    assert sorted(spec["args"][1] for spec in specs) == ["first", "second"]
