"""CDI devices, hooks and classes, as they appear in a spec."""

import json

import pytest

from cri_shim.config.containers import BlockIOClass, BlockIOThrottle, RdtClass
from cri_shim.errors import InvalidRequest, Unsupported

GPU_SPEC = """\ufeff# Saved on Windows.
cdiVersion: "1.1.0"
kind: example.com/gpu
containerEdits:
  hooks: [{hookName: createContainer, path: /bin/link, args: [link, libraries]}]
  mounts: [{hostPath: /opt/driver, containerPath: /opt/driver, options: [ro, bind]}]
devices:
  - name: 0
    containerEdits:
      env: [GPU=0]
      additionalGids: [0, 44]
      deviceNodes: [{path: /dev/gpu0, hostPath: /dev/null, permissions: rw, fileMode: 0660}]
  - name: fabric
    containerEdits:
      intelRdt: {closID: fast}
      netDevices: [{hostInterfaceName: ib0, name: net1}]
""".replace("\n", "\r\n")


def build_simple_cdi_spec(value):
    device = {"name": "a", "containerEdits": {"env": [f"FROM={value}"]}}
    return {"cdiVersion": "0.5.0", "kind": "example.com/simple", "devices": [device]}


SIMPLE_REQUEST = {"CDI_devices": [{"name": "example.com/simple=a"}]}


def build_hook_file(name, **when):
    command = {"path": "/bin/sh", "args": [name]}
    return {"version": "1.0.0", "hook": command, "when": when, "stages": ["poststop"]}


def list_hook_names(spec):
    return [entry["args"][0] for entry in spec.get("hooks", {}).get("poststop", ())]


@pytest.mark.parametrize(
    ("options", "expected_paths"),
    [
        (["rbind", "rshared"], ["/dev", "/dev/mqueue"]),
        (["rbind", "rslave"], ["/dev", "/dev/mqueue", "/dev/pts", "/dev/shm"]),
    ],
)
def test_only_default_mounts_are_removed_below_a_shared_cdi_mount(
    build_spec, write_file, options, expected_paths
):
    mounts = [
        {"hostPath": "/dev", "containerPath": "/dev", "options": options},
        {"hostPath": "/dev/mqueue", "containerPath": "/dev/mqueue"},
    ]
    write_file("cdi/a.json", build_simple_cdi_spec("a") | {"containerEdits": {"mounts": mounts}})
    paths = [mount["destination"] for mount in build_spec(**SIMPLE_REQUEST)["mounts"]]
    assert sorted(path for path in paths if path.startswith("/dev")) == expected_paths


def test_every_type_of_cdi_edit_is_applied(build_spec, write_file):
    write_file("cdi/gpu.yaml", GPU_SPEC)
    spec = build_spec(
        CDI_devices=[{"name": "example.com/gpu=0"}],
        annotations={"cdi.k8s.io/plugin": "example.com/gpu=0,example.com/gpu=fabric"},
        envs=[{"key": "GPU", "value": b"all"}],
        image={"user": "7:8"},
        features={"has_rdt": True, "has_net_devices": True},
    )
    null = {"type": "c", "major": 1, "minor": 3}
    linux = spec["linux"]
    assert linux["devices"] == [
        {"path": "/dev/gpu0", "fileMode": 0o660, "uid": 7, "gid": 8, **null}
    ]
    assert linux["resources"]["devices"][1:] == [{"allow": True, "access": "rw", **null}]
    assert (linux["intelRdt"], linux["netDevices"]) == (
        {"closID": "fast"},
        {"ib0": {"name": "net1"}},
    )
    assert spec["hooks"] == {
        "createContainer": [{"path": "/bin/link", "args": ["link", "libraries"]}]
    }
    assert [m["options"] for m in spec["mounts"] if m["source"] == "/opt/driver"] == [
        ["ro", "bind"]
    ]
    assert "GPU=0" in spec["process"]["env"]
    assert spec["process"]["user"]["additionalGids"] == [8, 44]
    with pytest.raises(Unsupported, match="gpu=fabric"):
        build_spec(CDI_devices=[{"name": "example.com/gpu=fabric"}])


@pytest.mark.parametrize("mount_fields", [{}, {"type": "bind"}, {"options": ["rbind"]}])
def test_cdi_mount_is_a_bind_unless_it_has_another_type(build_spec, write_file, mount_fields):
    mounts = [
        {"hostPath": "/opt/a", "containerPath": "/a", **mount_fields},
        {"hostPath": "tmpfs", "containerPath": "/b", "type": "tmpfs"},
    ]
    write_file("cdi/a.json", build_simple_cdi_spec(1) | {"containerEdits": {"mounts": mounts}})
    mounts_by_path = {
        m["destination"]: (m["type"], m.get("options"))
        for m in build_spec(**SIMPLE_REQUEST)["mounts"]
    }
    assert (mounts_by_path["/a"], mounts_by_path["/b"]) == (("bind", ["rbind"]), ("tmpfs", None))


def test_pod_annotation_cannot_request_a_cdi_device(build_spec, write_file):
    write_file("cdi/gpu.yaml", GPU_SPEC)
    assert "hooks" not in build_spec(pod={"annotations": {"cdi.k8s.io/mine": "example.com/gpu=0"}})


def test_cdi_specs_are_reloaded_and_later_directories_have_priority(build_spec, write_file):
    for name, value in [("cdi/a.json", "1"), ("cdi/a.json", "22"), ("cdi-run/b.json", "3")]:
        write_file(name, build_simple_cdi_spec(value))
        assert f"FROM={value}" in build_spec(**SIMPLE_REQUEST)["process"]["env"]
    write_file("cdi-run/c.json", build_simple_cdi_spec("4"))
    with pytest.raises(InvalidRequest, match=r"twice: .*b\.json and .*c\.json"):
        build_spec(**SIMPLE_REQUEST)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "flow node"), (GPU_SPEC.replace("env:", "envs:"), "unknown field `envs`")],
)
def test_invalid_cdi_spec_is_reported_and_does_not_affect_others(
    build_spec, write_file, text, cause
):
    write_file("cdi/broken.yaml", text)
    write_file("cdi/good.json", build_simple_cdi_spec("1"))
    assert "FROM=1" in build_spec(**SIMPLE_REQUEST)["process"]["env"]
    with pytest.raises(InvalidRequest, match=rf"(?s)gpu=0 is in no spec.*broken\.yaml.*{cause}"):
        build_spec(CDI_devices=[{"name": "example.com/gpu=0"}])


def test_hook_needs_all_of_its_conditions(build_spec, write_file, tmp_path):
    write_file("hooks/1.json", build_hook_file("always", always=True))
    write_file(
        "hooks/2.json", build_hook_file("both", commands=["/init$"], annotations={"^team$": "^a"})
    )
    write_file("hooks/3.json", build_hook_file("mounts", hasBindMounts=True))
    assert list_hook_names(build_spec(command=["/sbin/init"])) == ["always"]
    mounts = [{"host_path": str(tmp_path), "container_path": "/mnt"}]
    spec = build_spec(command=["/sbin/init"], pod={"annotations": {"team": "abc"}}, mounts=mounts)
    assert list_hook_names(spec) == ["always", "both", "mounts"]


def test_hook_patterns_accept_posix_classes(build_spec, write_file):
    write_file("hooks/1.json", build_hook_file("digits", commands=["^gpu[[:digit:]_]+$"]))
    write_file(
        "hooks/2.json", build_hook_file("no-space", annotations={"^team$": "^[^[:space:]]+$"})
    )
    write_file("hooks/3.json", build_hook_file("invalid", commands=["[[:gpu:]]"]))
    spec = build_spec(command=["gpu_12"], pod={"annotations": {"team": "abc"}})
    assert list_hook_names(spec) == ["digits", "no-space"]
    assert "hooks" not in build_spec(command=["gpud"], pod={"annotations": {"team": "a c"}})


def test_hooks_are_sorted_by_file_name_and_invalid_ones_are_ignored(build_spec, write_file):
    write_file("hooks/B.json", build_hook_file("hidden", always=True))
    write_file("hooks-etc/B.json", build_hook_file("second", always=True))
    write_file("hooks-etc/a.json", build_hook_file("first", always=True))
    write_file("hooks/pattern.json", build_hook_file("broken", commands=["("]))
    write_file(
        "hooks/gone.json",
        build_hook_file("gone", always=True) | {"hook": {"path": "/no/such/hook"}},
    )
    assert list_hook_names(build_spec()) == ["first", "second"]


def test_most_specific_annotation_selects_the_class(build_spec):
    classes = {name: RdtClass(l3_cache="L3:0=f", memory_bandwidth="MB:0=20") for name in "abc"}
    node = {"settings": {"rdt_classes": classes}, "features": {"has_rdt": True}}
    pod_annotations = {"rdt.resources.beta.kubernetes.io/pod": "a"}

    def get_rdt_settings(**config):
        return build_spec(pod={"annotations": pod_annotations}, **node, **config)["linux"][
            "intelRdt"
        ]

    assert get_rdt_settings() == {
        "closID": "a",
        "l3CacheSchema": "L3:0=f",
        "memBwSchema": "MB:0=20",
    }
    pod_annotations["rdt.resources.beta.kubernetes.io/container.main"] = "b"
    assert get_rdt_settings()["closID"] == "b"
    assert get_rdt_settings(metadata={"name": "other"})["closID"] == "a"
    assert get_rdt_settings(annotations={"io.kubernetes.cri.rdt-class": "c"})["closID"] == "c"
    with pytest.raises(Unsupported, match="RDT"):
        build_spec(pod={"annotations": pod_annotations}, settings=node["settings"])


def test_unknown_class_and_unmatched_throttle_are_rejected(build_spec):
    throttle = BlockIOThrottle(devices=("/dev/no-such-disk*",), read_bps=1)
    settings = {"blockio_classes": {"slow": BlockIOClass(throttles=(throttle,))}}
    key = "blockio.resources.beta.kubernetes.io/container.other"
    with pytest.raises(InvalidRequest, match="unknown blockio class 'slwo'"):
        build_spec(pod={"annotations": {key: "slwo"}}, settings=settings)
    with pytest.raises(Unsupported, match="no-such-disk"):
        build_spec(annotations={"io.kubernetes.cri.blockio-class": "slow"}, settings=settings)


def test_volume_does_not_hide_part_of_a_cdi_mount(build_spec, write_file, tmp_path):
    mounts = [{"hostPath": str(tmp_path), "containerPath": "/opt/driver/"}]
    devices = [{"name": "0", "containerEdits": {"mounts": mounts}}]
    write_file("cdi/a.json", {"cdiVersion": "0.7.0", "kind": "example.com/gpu", "devices": devices})
    spec = build_spec(
        image={"volumes": {"/opt/driver/lib": {}, "/opt/other": {}}},
        CDI_devices=[{"name": "example.com/gpu=0"}],
    )
    destinations = {mount["destination"] for mount in spec["mounts"]}
    assert {path for path in destinations if "/opt" in path} == {"/opt/driver", "/opt/other"}


def test_unquoted_cdi_scalars_keep_their_source_text(build_spec, write_file):
    text = """
cdiVersion: 0.7.0
kind: example.com/gpu
annotations: {built: 2024-01-02, count: 2}
devices:
  - name: 010
    containerEdits:
      hooks:
        - &hook {hookName: poststop, path: /bin/a, args: [a, 755, 1.10, 0x1f, no, true, 1:30]}
        - {<<: *hook, args: null, timeout: 5}
      deviceNodes: [{path: /dev/gpu, hostPath: /dev/null, fileMode: 0o640, type: null}]
---
"""
    write_file("cdi/a.yaml", text)
    spec = build_spec(CDI_devices=[{"name": "example.com/gpu=010"}])
    assert spec["hooks"]["poststop"] == [
        {"path": "/bin/a", "args": ["a", "755", "1.10", "0x1f", "no", "true", "1:30"]},
        {"path": "/bin/a", "args": ["/bin/a"], "timeout": 5},
    ]
    assert spec["linux"]["devices"][0]["fileMode"] == 0o640


def test_number_in_json_cdi_hook_args_is_a_string(build_spec, write_file):
    edits = {"hooks": [{"hookName": "poststop", "path": "/bin/a", "args": [755]}]}
    document = build_simple_cdi_spec("1") | {"containerEdits": edits}
    write_file("cdi/a.json", json.dumps(document, indent="\t"))
    assert list_hook_names(build_spec(**SIMPLE_REQUEST)) == ["755"]


def test_hook_file_ignores_descriptive_keys_but_not_a_misspelled_condition(build_spec, write_file):
    write_file("hooks/1.json", build_hook_file("a", Always=True, commands=None) | {"author": "b"})
    write_file("hooks/2.json", build_hook_file("widened", always=True, command=["^init$"]))
    assert list_hook_names(build_spec()) == ["a"]


@pytest.mark.parametrize("version", [{}, {"version": "0.1.0"}])
def test_legacy_hook_file_needs_any_one_condition(build_spec, write_file, version):
    conditions = {"cmd": ["/init$"], "annotations": ["^gpu$", "^fpga$"], "hasbindmounts": True}
    hook = {"hook": "/bin/sh", "arguments": ["-c"], "stage": ["prestart"]}
    write_file("hooks/1.json", hook | conditions | version)
    expected = {"prestart": [{"path": "/bin/sh", "args": ["/bin/sh", "-c"]}]}
    assert "hooks" not in build_spec()
    assert build_spec(command=["/sbin/init"])["hooks"] == expected
    assert build_spec(annotations={"device": "fpga"})["hooks"] == expected
