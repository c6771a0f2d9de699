"""Seccomp profiles from a real registry, in real containers."""

import base64
import errno
import json
import signal
from pathlib import Path

import grpc
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from cri_shim.api import cri_pb2 as api
from testing.assertions import assert_rpc_error
from testing.node import find_free_port, wait_until
from testing.registry import MANIFEST_MEDIA_TYPE, SECCOMP_MEDIA_TYPE, Registry
from tests.integration.images.helpers import create_key, format_policy

INVALID_ARGUMENT = grpc.StatusCode.INVALID_ARGUMENT
NOT_FOUND = grpc.StatusCode.NOT_FOUND
OCI = api.SecurityProfile.OCI
LOCALHOST_BASE = api.SecurityProfileBase.Localhost
ABSENT_DIGEST = "sha256:" + "0" * 64
# Prints the name of each command that succeeds.
PROBE_SCRIPT = """exec 2>/dev/null
    mkdir /new && echo mkdir; ln -s a /link && echo ln; unshare -U true && echo unshare; true"""


def build_denylist(*names, **rule_fields):
    rule = {"names": names, "action": "SCMP_ACT_ERRNO"} | rule_fields
    return {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}


DENY_MKDIR = build_denylist("mkdir", "mkdirat")


def get_digest(reference):
    return reference.partition("@")[2]


def pull_profile(cri, reference, **fields):
    """Return whether the profile was cached."""
    request = {"image": {"image": reference}, "profile_kind": api.Seccomp} | fields
    return cri.PullSecurityProfile(**request).cached


def list_profiles(cri):
    return {item.digest: list(item.refs) for item in cri.ListSecurityProfiles().profiles}


def build_linux_config(reference, **fields):
    return {"security_context": {"seccomp": {"profile_type": OCI, "oci_ref": reference} | fields}}


def run_probe(cri, pod, reference, **fields):
    linux = build_linux_config(reference, **fields)
    return cri.run_and_get_output(pod, PROBE_SCRIPT, linux=linux).split()


def assert_pull_is_rejected(cri, reference, expected_text, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        pull_profile(cri, reference, **fields)
    assert caught.value.code() == INVALID_ARGUMENT
    assert caught.value.details().startswith("SecurityProfileInvalid: ")
    assert expected_text in caught.value.details()
    assert list_profiles(cri) == {}


def sign_profile(registry, reference, key):
    """Attach a signature by `key` to `reference`, as cosign 2 does."""
    name, _, digest = reference.partition("@")
    repository = name.partition("/")[2]
    claim = {
        "type": "cosign container image signature",
        "identity": {"docker-reference": name},
        "image": {"docker-manifest-digest": digest},
    }
    payload = json.dumps({"critical": claim}).encode()
    signature = base64.b64encode(key.sign(payload, ec.ECDSA(hashes.SHA256()))).decode()
    layer = registry.push_blob(repository, payload, "application/json")
    body = {
        "config": registry.push_blob(repository, b"{}", "application/json"),
        "layers": [layer | {"annotations": {"dev.cosignproject.cosign/signature": signature}}],
    }
    registry.put_manifest(f"{repository}:{digest.replace(':', '-')}.sig", MANIFEST_MEDIA_TYPE, body)


@pytest.fixture
def cri(cri):
    """The shared daemon's client. Its profiles are removed after the test."""
    yield cri
    for digest in list_profiles(cri):
        cri.RemoveSecurityProfile(digest=digest)


def test_pulled_profile_is_listed_cached_and_removed(shared_daemon, cri):
    assert cri.Status().features.seccomp_profile_oci
    images = cri.ListImages()
    with Registry(with_fixture_images=False) as registry:
        shared_daemon.route_registry(registry.address, registry.address)
        reference = registry.push_seccomp_profile("profile", DENY_MKDIR)
        assert not pull_profile(cri, reference)
    digest = get_digest(reference)
    alias = f"{registry.address}/other:v1@{digest}"
    assert all(pull_profile(cri, name) for name in (reference, alias, reference))
    [info] = cri.ListSecurityProfiles().profiles
    assert info == api.SecurityProfileInfo(
        digest=digest, refs=[reference, alias], size=len(json.dumps(DENY_MKDIR))
    )
    assert cri.ListImages() == images
    assert not cri.ImageStatus(image={"image": reference}).HasField("image")

    pod = cri.run_default_pod()
    container = cri.start_container(pod, linux=build_linux_config(alias))
    for _ in range(2):
        cri.RemoveSecurityProfile(digest=digest)
    assert list_profiles(cri) == {}
    assert cri.exec_shell(container, PROBE_SCRIPT) == "ln\n"
    with assert_rpc_error(NOT_FOUND, "has not been pulled"):
        cri.create_container(pod, linux=build_linux_config(alias))
    for invalid_digest in ("", reference):
        with assert_rpc_error(INVALID_ARGUMENT, "expected a digest"):
            cri.RemoveSecurityProfile(digest=invalid_digest)


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_container_may_call_only_what_the_profile_and_its_base_allow(
    daemon, registry, tmp_path, runtime
):
    instance = daemon(runtime=runtime)
    cri = instance.cri
    pull_profile(cri, reference := registry.push_seccomp_profile("profile", DENY_MKDIR))
    instance.kill()
    instance.start()
    assert list_profiles(cri) == {get_digest(reference): [reference]}
    pod = cri.run_default_pod()
    assert run_probe(cri, pod, reference) == ["ln"]
    assert run_probe(cri, pod, reference, base_profile={}) == ["ln"]
    (base_file := tmp_path / "base.json").write_text(
        json.dumps(build_denylist("symlink", "symlinkat"))
    )
    base = {"type": LOCALHOST_BASE, "localhost_ref": str(base_file)}
    assert run_probe(cri, pod, reference, base_profile=base) == ["unshare"]

    condition = {"index": 1, "op": "SCMP_CMP_EQ", "value": signal.SIGCONT}
    reference = registry.push_seccomp_profile("profile", build_denylist("kill", args=[condition]))
    pull_profile(cri, reference)
    script = "for name in CHLD CONT URG; do kill -$name $$ 2>/dev/null && echo $name; done"
    linux = build_linux_config(reference)
    assert cri.run_and_get_output(pod, script, linux=linux).split() == ["CHLD", "URG"]

    # An errno that the runtime ignores must not leave the container more capabilities.
    capbset_drop = {"index": 0, "op": "SCMP_CMP_EQ", "value": 24}
    profile = build_denylist("prctl", args=[capbset_drop], errnoRet=errno.EINVAL)
    pull_profile(cri, reference := registry.push_seccomp_profile("profile", profile))
    command = ["grep", "Cap", "/proc/self/status"]
    container = cri.create_container(pod, command, linux=build_linux_config(reference))
    try:
        cri.StartContainer(container_id=container)
    except grpc.RpcError as error:
        assert "not permitted" in error.details()
    else:
        cri.wait_for_exit(container)
        assert cri.read_logs(container) == cri.run_and_get_output(pod, command)


def test_pause_process_gets_the_profile(shared_daemon, cri, registry):
    reference = registry.push_seccomp_profile("profile", build_denylist("getpriority"))
    linux = build_linux_config(reference)
    linux["security_context"]["namespace_options"] = {"pid": api.POD}
    with assert_rpc_error(NOT_FOUND, "has not been pulled"):
        cri.run_default_pod(linux=linux)
    assert (list_profiles(cri), list(cri.ListPodSandbox().items)) == ({}, [])
    pull_profile(cri, reference)
    pod = cri.run_default_pod(linux=linux)
    assert cri.run_and_get_output(pod, "grep Seccomp: /proc/1/status").split() == ["Seccomp:", "2"]
    spec = json.loads(Path(shared_daemon.root, "pods", pod.id, "config.json").read_bytes())
    rules = spec["linux"]["seccomp"]["syscalls"]
    allowed = {name for rule in rules if "ALLOW" in rule["action"] for name in rule["names"]}
    assert allowed & {"read", "getpriority", "mount"} == {"read"}


def test_artifact_type_identifies_a_profile_with_the_empty_config(cri, registry):
    config = registry.push_blob("profile", b"{}", "application/vnd.oci.empty.v1+json")
    untyped = registry.push_seccomp_profile("profile", DENY_MKDIR, config=config)
    assert_pull_is_rejected(cri, untyped, "the artifact's type is ''")
    fields = {"config": config, "artifactType": SECCOMP_MEDIA_TYPE}
    assert not pull_profile(cri, registry.push_seccomp_profile("profile", DENY_MKDIR, **fields))


@pytest.mark.parametrize(
    ("profile", "expected_text"),
    [
        (b"\xff not JSON", "is invalid"),
        (b"[" * 100_000, "is invalid"),
        (b" " * (1 << 20) + b"{}", "the limit is 1048576"),
        ({}, "defaultAction"),
        ({"defaultAction": "SCMP_ACT_PERMIT"}, "SCMP_ACT_PERMIT"),
        (DENY_MKDIR | {"listenerPath": "/agent"}, "listenerPath"),
        (build_denylist("mkdir", action="SCMP_ACT_NOTIFY"), "SCMP_ACT_NOTIFY"),
        (build_denylist("capset", errnoRet=0), "errno 0"),
        (build_denylist("capset", errnoRet=1 << 16), "errno 65536"),
        ({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 0}, "errno 0"),
        (build_denylist(*["kill"] * 129), "the limit is 128"),
        (build_denylist(*(f"call{index}" for index in range(4097))), "the limit is 4096"),
        (build_denylist("kill", args=[{"op": "SCMP_CMP_EQ"}] * 1025), "the limit is 1024"),
        (build_denylist("kill", args=[{"op": "SCMP_CMP_EQ", "value": 1 << 64}]), "is invalid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_content_is_rejected_permanently(cri, registry, profile, expected_text):
    assert_pull_is_rejected(cri, registry.push_seccomp_profile("profile", profile), expected_text)


def test_other_artifacts_are_rejected_permanently(cri, registry):
    layer = registry.push_blob("profile", json.dumps(DENY_MKDIR).encode(), "application/json")
    for layers in ([], [layer, layer]):
        reference = registry.push_seccomp_profile("profile", DENY_MKDIR, layers=layers)
        assert_pull_is_rejected(cri, reference, f"{len(layers)} layers; expected 1")
    reference = registry.push_seccomp_profile("profile", DENY_MKDIR, layers=[layer] * 501)
    assert_pull_is_rejected(cri, reference, "501 layers")
    image = registry.push_image_manifest("profile", [])
    index = registry.push_index("profile", [image])
    for descriptor, expected_text in ((image, "image.config"), (index, "names an index")):
        reference = f"{registry.address}/profile@{descriptor['digest']}"
        assert_pull_is_rejected(cri, reference, expected_text)


def test_invalid_pull_request_is_rejected_permanently(cri, registry):
    reference = registry.push_seccomp_profile("profile", DENY_MKDIR)
    for profile_kind in (api.SecurityProfileKindUnspecified, 7):
        assert_pull_is_rejected(cri, reference, "profile_kind", profile_kind=profile_kind)
    assert_pull_is_rejected(cri, "", "invalid image reference")
    assert_pull_is_rejected(cri, f"{registry.address}/profile:latest", "has no digest")
    image = {"image": reference, "runtime_handler": "absent"}
    assert_pull_is_rejected(cri, reference, "absent", image=image)


def test_registry_failures_are_retryable(shared_daemon, cri, registry):
    shared_daemon.route_registry("offline.test", f"127.0.0.1:{find_free_port()}")
    for address, code, prefix in (
        (registry.address, NOT_FOUND, "cannot pull"),
        ("offline.test", grpc.StatusCode.UNKNOWN, "RegistryUnavailable: "),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            pull_profile(cri, f"{address}/profile@{ABSENT_DIGEST}")
        assert caught.value.code() == code
        assert caught.value.details().startswith(prefix)
    assert list_profiles(cri) == {}


def test_invalid_security_context_creates_nothing(cri, registry):
    pull_profile(cri, reference := registry.push_seccomp_profile("profile", DENY_MKDIR))
    valid = {"profile_type": OCI, "oci_ref": reference}
    invalid_bases = [
        {"type": 7},
        {"localhost_ref": "/base.json"},
        *(
            {"type": LOCALHOST_BASE, "localhost_ref": path}
            for path in ("", "localhost/", "relative.json", "/absent.json")
        ),
    ]
    invalid_contexts = [
        {"apparmor": valid},
        {"apparmor": {"oci_ref": reference}},
        {"seccomp": {"profile_type": OCI}},
        {"seccomp": valid | {"oci_ref": f"{registry.address}/profile:latest"}},
        {"seccomp": valid | {"localhost_ref": "/base.json"}},
        {"seccomp": {"oci_ref": reference}},
        {"seccomp": {"profile_type": api.SecurityProfile.Unconfined, "base_profile": {}}},
        {"seccomp": {"profile_type": api.SecurityProfile.Localhost, "localhost_ref": "localhost/"}},
        *({"seccomp": valid | {"base_profile": base}} for base in invalid_bases),
    ]
    other_repository = f"{registry.address}/other@{get_digest(reference)}"
    pod = cri.run_default_pod()
    for code, security in [
        *((INVALID_ARGUMENT, security) for security in invalid_contexts),
        (NOT_FOUND, {"seccomp": valid | {"oci_ref": other_repository}}),
    ]:
        with assert_rpc_error(code):
            cri.run_default_pod(linux={"security_context": security})
        with assert_rpc_error(code):
            cri.create_container(pod, linux={"security_context": security})
    assert [item.id for item in cri.ListPodSandbox().items] == [pod.id]
    assert not cri.ListContainers().containers


def test_signature_policy_applies_to_new_and_stored_profiles(daemon, registry, tmp_path):
    instance = daemon()
    cri = instance.cri
    pod = cri.run_default_pod()
    pull_profile(cri, reference := registry.push_seccomp_profile("signed/one", DENY_MKDIR))
    key = create_key(tmp_path / "key")
    instance.config.write_text(format_policy(tmp_path / "key", prefix=f"{registry.address}/signed"))
    instance.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "signature_keys" in instance.log, "the reload")
    with assert_rpc_error(NOT_FOUND, "must be pulled again"):
        run_probe(cri, pod, reference)
    with assert_rpc_error(grpc.StatusCode.UNKNOWN, "SignatureValidationFailed: "):
        pull_profile(cri, reference)

    sign_profile(registry, reference, key)
    assert [pull_profile(cri, reference) for _ in range(2)] == [False, True]
    assert run_probe(cri, pod, reference) == ["ln"]
    with assert_rpc_error(grpc.StatusCode.UNKNOWN, "no signature"):
        pull_profile(cri, registry.push_seccomp_profile("signed/two", DENY_MKDIR))
    create_key(tmp_path / "key")
    with assert_rpc_error(grpc.StatusCode.UNKNOWN, "no signature is by a trusted key"):
        pull_profile(cri, reference)
    assert list_profiles(cri) == {get_digest(reference): [reference]}


def test_admission_checks_the_pull_and_each_use_without_credentials(daemon, registry, tmp_path):
    requests_file = tmp_path / "requests"
    script = f"""cat >>{requests_file}; echo '{{"allowed": true}}'"""
    cri = daemon(
        toml=f"""[admission]
        allowed_registries = ["docker.io/library"]
        exempt_namespaces = ["kube-system"]
        plugins = [{{command = ["sh", "-c", {json.dumps(script)}], rpcs = ["PullSecurityProfile"]}}]
        """
    ).cri
    reference = registry.push_seccomp_profile("profile", DENY_MKDIR)
    assert_pull_is_rejected(cri, "UPPER CASE", "invalid image reference")
    exempt_pod = {"metadata": {"namespace": "kube-system"}}
    pull_profile(cri, reference, sandbox_config=exempt_pod, auth={"password": "hunter2"})
    request = json.loads(requests_file.read_text())
    assert (request["rpc"], request["pod"]) == ("PullSecurityProfile", exempt_pod)
    assert "auth" not in request["request"]
    linux = build_linux_config(reference)
    for call in (
        lambda: pull_profile(cri, reference),
        lambda: cri.run_default_pod(linux=linux),
        lambda: cri.create_container(cri.run_default_pod(), linux=linux),
    ):
        with assert_rpc_error(grpc.StatusCode.PERMISSION_DENIED, "seccomp profile 127.0.0.1"):
            call()
