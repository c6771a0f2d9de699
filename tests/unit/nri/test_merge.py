"""Claims, conflicts and removals, and the built-in validator."""

import subprocess
import sys

import pytest

from cri_shim.api import nri_pb2 as nri
from cri_shim.cgroups.resources import Resources
from cri_shim.config.nri import NriValidatorConfig
from cri_shim.nri import resources
from cri_shim.nri.errors import NriConflict, NriPluginFailed, NriRejected
from cri_shim.nri.merge import AdjustmentMerger, UpdateMerger, build_owners
from cri_shim.nri.validator import REQUIRED_PLUGINS_ANNOTATION, validate_container

ZERO = {"value": 0}
CLAIMING_ADJUSTMENTS = [
    {"annotations": {"a": "1"}},
    {"env": [{"key": "A"}]},
    {"mounts": [{"destination": "/a"}]},
    {"args": ["a"]},
    {"rlimits": [{"type": "RLIMIT_CORE"}]},
    {"cdi_devices": [{"name": "a/b=c"}]},
    {"linux": {"devices": [{"path": "/dev/a"}]}},
    {"linux": {"namespaces": [{"type": "-pid"}]}},
    {"linux": {"sysctl": {"a": "1"}}},
    {"linux": {"net_devices": {"eth1": {"name": "a"}}}},
    {"linux": {"cgroups_path": "/a"}},
    {"linux": {"oom_score_adj": ZERO}},
    *({"linux": {name: {}}} for name in ("io_priority", "scheduler", "seccomp_policy")),
    {"linux": {"memory_policy": {}}},
    {"linux": {"rdt": {"clos_id": {}}}},
    {"linux": {"resources": {"memory": {"swappiness": ZERO}}}},
    {"linux": {"resources": {"cpu": {"cpus": "0"}}}},
    {"linux": {"resources": {"pids": {"limit": 1}}}},
    {"linux": {"resources": {"blockio_class": {}}}},
    {"linux": {"resources": {"unified": {"a": "1"}}}},
    {"linux": {"resources": {"hugepage_limits": [{"page_size": "2MB"}]}}},
]


def merge_adjustments(*adjustments):
    merger = AdjustmentMerger()
    for index, adjustment in enumerate(adjustments):
        merger.add_adjustment(nri.ContainerAdjustment(**adjustment), f"0{index}-p")
    return merger


def run_validator(adjustment=None, annotations=None, profile=None, **settings):
    request = nri.EventRequest(
        pod={"annotations": annotations},
        container={"name": "main", "linux": {"seccomp_profile": profile}},
    )
    claims = merge_adjustments(adjustment or {}).claims
    validate_container(NriValidatorConfig(**settings), request, claims, {"10-here", "here"})


@pytest.mark.parametrize("adjustment", CLAIMING_ADJUSTMENTS, ids=str)
def test_a_second_claim_conflicts_even_with_an_equal_value(adjustment):
    with pytest.raises(NriConflict, match="00-p and 01-p both set"):
        merge_adjustments(adjustment, adjustment)


def test_different_fields_do_not_conflict():
    assert len(merge_adjustments(*CLAIMING_ADJUSTMENTS).claims.owners) == len(CLAIMING_ADJUSTMENTS)


def test_two_spellings_of_a_path_conflict():
    with pytest.raises(NriConflict, match="mounts '/a'"):
        merge_adjustments(*({"mounts": [{"destination": path}]} for path in ("/a", "//a/")))


def test_removing_and_setting_takes_a_value_over():
    merger = merge_adjustments(
        {
            "env": [{"key": "A", "value": "1"}],
            "annotations": {"a": "1", "b": "1"},
            "args": ["old"],
            "linux": {"rdt": {"clos_id": {"value": "old"}}},
        },
        {
            "env": [{"key": "-A"}, {"key": "A", "value": "2"}],
            "annotations": {"-a": "", "a": "2", "-b": ""},
            "args": ["", "new"],
            "linux": {"rdt": {"remove": True, "clos_id": {"value": "new"}}},
        },
    )
    adjustment = merger.adjustment
    assert [(entry.key, entry.value) for entry in adjustment.env] == [("-A", ""), ("A", "2")]
    assert dict(adjustment.annotations) == {"-a": "", "a": "2", "-b": ""}
    assert (adjustment.args, adjustment.linux.rdt.clos_id.value) == (["new"], "new")
    owners = build_owners({"id": merger.claims}).owners["id"]
    assert dict(owners.compound[nri.FIELD_ANNOTATIONS].owners) == {"a": "01-p", "b": "-01-p"}


def test_hooks_accumulate_with_their_owners():
    merger = merge_adjustments(*[{"hooks": {"poststop": [{"path": "/a"}]}}] * 2)
    assert len(merger.adjustment.hooks.poststop) == 2
    assert merger.claims.list_owners(nri.FIELD_OCI_HOOKS) == ["00-p,01-p"]


def test_updates_are_claimed_by_container():
    def build_update(container_id, cpus, **fields):
        linux = {"resources": {"cpu": {"cpus": cpus}}}
        return nri.ContainerUpdate(container_id=container_id, linux=linux, **fields)

    merger = UpdateMerger("new")
    merger.add_updates([build_update("a", "0")], "00-p")
    merger.add_updates(
        [build_update("b", "1"), build_update("a", "1", ignore_failure=True)], "01-p"
    )
    assert [update.linux.resources.cpu.cpus for update in merger.updates.values()] == ["0", "1"]
    with pytest.raises(NriConflict):
        merger.add_updates([build_update("a", "1")], "02-p")
    with pytest.raises(NriPluginFailed, match="being created"):
        merger.add_updates([build_update("new", "1")], "02-p")


def test_zero_removes_a_limit_at_creation():
    limits = Resources(
        cpu_shares=5, cpu_quota=5000, memory_limit_in_bytes=9, memory_swap_limit_in_bytes=9
    )
    adjustment = nri.LinuxResources(cpu={"quota": ZERO}, memory={"limit": ZERO})
    assert resources.adjust_limits(limits, adjustment) == Resources(cpu_shares=5)


@pytest.mark.parametrize(
    ("key", "adjustment", "profile"),
    [
        ("reject_hooks", {"hooks": {"prestart": [{"path": "/a"}]}}, None),
        ("reject_namespaces", {"linux": {"namespaces": [{"type": "-pid"}]}}, None),
        ("reject_sysctls", {"linux": {"sysctl": {"a": "1"}}}, None),
        ("reject_unconfined_seccomp", {"linux": {"seccomp_policy": {}}}, None),
        ("reject_default_seccomp", {"linux": {"seccomp_policy": {}}}, {}),
        ("reject_custom_seccomp", {"linux": {"seccomp_policy": {}}}, {"profile_type": "LOCALHOST"}),
    ],
)
def test_only_its_own_switch_rejects_an_adjustment(key, adjustment, profile):
    switches = [name for name in NriValidatorConfig.__struct_fields__ if name.startswith("reject_")]
    run_validator(adjustment, profile=profile, **{name: name != key for name in switches})
    with pytest.raises(NriRejected, match=key):
        run_validator(adjustment, profile=profile, **{key: True})


def test_the_most_specific_annotation_decides_which_plugins_are_required():
    key = REQUIRED_PLUGINS_ANNOTATION
    run_validator(annotations={key: "[absent]", f"{key}/container.main": "- here\n- 10-here"})
    with pytest.raises(NriRejected, match="absent"):
        run_validator(annotations={key: "[here]", f"{key}/pod": "[absent]"})
    settings = {"required_plugins": ("absent",), "tolerate_missing_annotation": "waive"}
    run_validator(annotations={"waive": "true"}, **settings)
    with pytest.raises(NriRejected, match="expected true or false"):
        run_validator(annotations={"waive": "maybe"}, **settings)


@pytest.mark.parametrize("value", ["[" * 100_000, "[" * 1000 + "]" * 1000, "a: b", "&a [*a]"])
def test_a_malformed_list_of_required_plugins_is_rejected(value):
    with pytest.raises(NriRejected, match="expected a YAML list"):
        run_validator(annotations={REQUIRED_PLUGINS_ANNOTATION: value})


def test_the_daemon_does_not_load_the_protocol_at_start():
    script = "import sys, cri_shim.daemon.application; print(*sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    loaded = [name for name in modules if name.startswith(("cri_shim.nri.", "cri_shim.api.nri"))]
    assert loaded == ["cri_shim.nri.service", "cri_shim.nri.tracking"]
