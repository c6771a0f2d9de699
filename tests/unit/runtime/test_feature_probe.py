"""Detecting the features of an OCI runtime."""

import pytest

from cri_shim.errors import Unsupported
from cri_shim.runtime import features


def test_features_depend_on_runtime_and_kernel_version():
    linux = {"namespaces": ["user"], "seccomp": {"enabled": True}}
    old = {"mountOptions": ["rro"], "linux": linux}
    new = old | {"linux": linux | {"mountExtensions": {"idmap": {"enabled": True}}}}

    def summarize_features(*arguments):
        parsed = features.parse_features(*arguments)
        return (
            parsed.has_user_namespaces,
            parsed.has_recursive_read_only,
            parsed.has_seccomp,
            parsed.is_vm_isolated,
        )

    assert summarize_features("runc version 1.4.1", new, (6, 1)) == (True, True, True, False)
    assert summarize_features("runc version 1.4.1", new, (5, 10)) == (False, False, True, False)
    assert summarize_features("runc version 1.1.5", old, (6, 1)) == (False, True, True, False)
    assert summarize_features("crun version 1.8.1\n+SYSTEMD +SECCOMP", {}, (6, 1)) == (
        False,
        True,
        True,
        False,
    )
    assert summarize_features("crun version 1.8.1\n+SYSTEMD", {}, (6, 1)) == (
        False,
        True,
        False,
        False,
    )
    assert summarize_features("runsc version 0.0~2022", {}, (6, 1)) == (False, False, False, True)


@pytest.mark.parametrize("executable", ["/no/such/runtime", "false"])
async def test_error_names_a_runtime_that_fails(executable, tmp_path):
    with pytest.raises(Unsupported, match=executable):
        await features.probe_features(executable, tmp_path)


@pytest.mark.parametrize("executable", ["true", "echo", "ls"])
async def test_unrelated_executable_is_rejected(executable, tmp_path):
    with pytest.raises(Unsupported, match=f"{executable} is not an OCI runtime"):
        await features.probe_features(executable, tmp_path)


@pytest.mark.parametrize(
    ("version_line", "case_branch"),
    [
        ("runc version 1.0.0", ""),
        ("youki version 0.5.0", """features) echo '{"ociVersionMin": "1.0.0"}' ;;"""),
        ("wrapper 1", "--help) echo 'usage: create|delete|kill|start|state' >&2; exit 2 ;;"),
    ],
)
async def test_runtime_is_recognized_by_version_features_or_help(
    tmp_path, version_line, case_branch
):
    script = (
        f"#!/bin/sh\ncase $1 in --version) echo '{version_line}' ;; {case_branch} *) exit 1 ;; esac"
    )
    (executable := tmp_path / "runtime").write_text(script)
    executable.chmod(0o755)
    assert (await features.probe_features(str(executable), tmp_path)).version == version_line
