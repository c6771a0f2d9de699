import json
import operator
import threading

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.cgroups.hierarchy import CgroupManager
from cri_shim.config.settings import Config
from cri_shim.errors import InvalidProfile
from cri_shim.oci import capabilities, config_files
from cri_shim.oci.builder import SpecBuilder
from cri_shim.oci.context import RuntimeFeatures
from cri_shim.oci.seccomp import default, localhost
from cri_shim.oci.spec import SeccompArgument

ALWAYS_DENIED = {
    "io_uring_setup",
    "keyctl",
    "add_key",
    "userfaultfd",
    "kexec_load",
    "swapon",
    "pivot_root",
}
PROFILE = {
    "defaultAction": "SCMP_ACT_ERRNO",
    "defaultErrno": "ENOSYS",
    "archMap": [
        {"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]},
        {"architecture": "SCMP_ARCH_AARCH64", "subArchitectures": None},
    ],
    "syscalls": [
        {"name": "always", "action": "SCMP_ACT_ALLOW", "args": None, "includes": {}, "comment": ""},
        {"names": ["both"], "action": "SCMP_ACT_ALLOW", "includes": {"caps": ["CAP_A", "CAP_B"]}},
        {"names": ["neither"], "action": "SCMP_ACT_LOG", "excludes": {"caps": ["CAP_A", "CAP_B"]}},
        {"names": ["x86"], "action": "SCMP_ACT_ALLOW", "includes": {"arches": ["amd64", "x32"]}},
        {"names": ["new"], "action": "SCMP_ACT_ALLOW", "includes": {"minKernel": "5.10"}},
    ],
}


def get_unconditional_syscalls(capability_names, machine="x86_64"):
    return set(default.build_profile(frozenset(capability_names), machine).syscalls[0].names)


@pytest.mark.parametrize("machine", default.ARCHITECTURES)
def test_default_profile_grows_only_with_capabilities(machine):
    minimal = get_unconditional_syscalls(set(), machine)
    maximal = get_unconditional_syscalls(set(capabilities.CAPABILITY_NAMES), machine)
    assert {"openat", "futex", "execve"} < minimal
    assert {"mount", "unshare", "clone", "clone3", "bpf", "reboot", "chroot"} < maximal - minimal
    assert not maximal & (ALWAYS_DENIED | {"socket", "personality"})


def test_default_profile_denies_socket_families_despite_64_bit_arguments():
    rules = default.build_profile(frozenset(), "x86_64").syscalls
    conditions = [rule.args[0] for rule in rules if rule.names == ("socket",)]
    compare = {"SCMP_CMP_LT": operator.lt, "SCMP_CMP_EQ": operator.eq, "SCMP_CMP_GT": operator.gt}
    families = [*range(46), 2**32 + 38, 2**32 + 40]
    denied = [
        family
        for family in families
        if not any(compare[condition.op](family, condition.value) for condition in conditions)
    ]
    assert denied == [38, 40, 2**32 + 38, 2**32 + 40]


@pytest.mark.parametrize(
    ("target", "names", "architectures"),
    [
        ((set(), "x86_64", (5, 9)), "always neither x86", ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"]),
        (({"CAP_A"}, "aarch64", (5, 10)), "always new", ["SCMP_ARCH_AARCH64"]),
        (({"CAP_A", "CAP_B"}, "aarch64", (4, 19)), "always both", ["SCMP_ARCH_AARCH64"]),
    ],
)
def test_localhost_rules_are_filtered_by_their_conditions(write_file, target, names, architectures):
    document = config_files.load_config_file(
        write_file("p.json", PROFILE), localhost.decode_profile
    )
    spec = document.to_spec(localhost.RuleMatchInput(*target))
    assert [name for rule in spec.syscalls for name in rule.names] == names.split()
    assert (spec.architectures, spec.default_errno_ret) == (architectures, 38)


def test_profile_may_have_a_bom_and_crlf(write_file):
    saved = "\ufeff" + json.dumps(PROFILE, indent=2).replace("\n", "\r\n")
    clean = localhost.load_profile(write_file("clean.json", PROFILE), set())
    assert localhost.load_profile(write_file("saved.json", saved), set()) == clean


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({}, "defaultAction"),
        (PROFILE | {"syscalls": [{"names": ["chroot "], "action": "SCMP_ACT_ERRNO"}]}, "names"),
        (PROFILE | {"defaultAction": "SCMP_ACT_DENY"}, "SCMP_ACT_DENY"),
        (PROFILE | {"architectures": ["SCMP_ARCH_X86"]}, "archMap"),
        (PROFILE | {"defaultErrno": "errorcode"}, "not an errno"),
        (PROFILE | {"syscalls": [{"action": "SCMP_ACT_ERRNO"}]}, "names"),
        (PROFILE | {"syscalls": [{"name": "a", "action": "SCMP_ACT_ALLOW", "arg": []}]}, "`arg`"),
    ],
)
def test_invalid_profile_names_the_file_and_the_cause(write_file, profile, cause):
    with pytest.raises(InvalidProfile, match=f"p.json: .*{cause}"):
        localhost.load_profile(write_file("p.json", profile), set())


async def test_localhost_profile_of_a_pod_is_read_outside_the_event_loop(
    unrestricted_node, monkeypatch, tmp_path
):
    reader_threads = []
    load_config_file = config_files.load_config_file

    def record_thread(*arguments):
        reader_threads.append(threading.current_thread())
        return load_config_file(*arguments)

    monkeypatch.setattr(config_files, "load_config_file", record_thread)
    builder = SpecBuilder(Config(), CgroupManager(is_unified=False, is_systemd=False))
    security = {"seccomp_profile_path": f"localhost/{tmp_path}/missing.json"}
    config = api.PodSandboxConfig(linux={"security_context": security})
    builder.validate_pod(config, RuntimeFeatures())
    with pytest.raises(InvalidProfile, match=r"missing\.json"):
        await builder.check_pod_profiles(config, RuntimeFeatures())
    assert len(reader_threads) == 1
    assert reader_threads[0] is not threading.current_thread()


@pytest.mark.parametrize(
    "extra",
    [
        {"$schema": "https://example.com/seccomp.json"},
        {"description": "for the web tier", "name": "web", "version": 2},
        {"metadata": {"owner": "a"}, "tags": ["a"], "_notes": [{"date": "today"}]},
        {"baseProfileName": "runc", "disabled": False},
        {"flags": None, "listenerPath": None},
    ],
)
def test_descriptive_top_level_keys_are_ignored(write_file, extra):
    expected = localhost.load_profile(write_file("a.json", PROFILE), set())
    assert localhost.load_profile(write_file("b.json", PROFILE | extra), set()) == expected


def test_profile_is_decoded_like_go(tmp_path):
    (tmp_path / "p.json").write_bytes(b"""{"DefaultAction": "SCMP_ACT_ERRNO", "Syscalls": [
        {"Names": ["read", "not a name"], "ACTION": "SCMP_ACT_ALLOW", "reason": "caf\xe9",
         "args": [{"Index": 1, "value": 18446744073709551615, "valueTwo": null,
                   "op": "SCMP_CMP_EQ"}]},
        {"names": null, "action": "SCMP_ACT_ALLOW"}]}""")
    (rule,) = localhost.load_profile(tmp_path / "p.json", set()).syscalls
    assert (rule.names, rule.action) == (["read"], "SCMP_ACT_ALLOW")
    assert rule.args == [SeccompArgument(1, "SCMP_CMP_EQ", 2**64 - 1, 0)]


@pytest.mark.parametrize(
    ("top_level", "rule_fields", "key"),
    [
        ({"syscall": []}, {}, "syscall"),
        ({"architecture": ["SCMP_ARCH_X86"]}, {}, "architecture"),
        ({"rules": [{"names": ["chroot"]}]}, {}, "rules"),
        ({}, {"arguments": [{"index": 0}]}, "arguments"),
        ({}, {"include": {"caps": ["CAP_BPF"]}}, "include"),
        ({}, {"includes": {"minKernal": "9.0"}}, "minKernal"),
        ({}, {"minKernel": "9.0"}, "minKernel"),
        ({}, {"args": [{"op": "SCMP_CMP_EQ", "val": 1}]}, "val"),
    ],
)
def test_unknown_key_that_could_widen_a_rule_is_rejected(write_file, top_level, rule_fields, key):
    rule = {"names": ["bpf"], "action": "SCMP_ACT_ALLOW"} | rule_fields
    path = write_file("p.json", PROFILE | {"syscalls": [rule]} | top_level)
    with pytest.raises(InvalidProfile, match=f"unknown field `{key}`"):
        localhost.load_profile(path, set())
