import json
import os
import signal
import tracemalloc

import pytest

from cri_shim.api import cri_pb2 as api
from cri_shim.errors import InvalidRequest, StartupError, Unsupported
from cri_shim.oci import apparmor, process, users, volumes
from cri_shim.oci.daemon_limits import DaemonLimits
from cri_shim.oci.spec import HugepageLimit

MAPPING = [{"host_id": 100_000, "length": 1000}]
USER_NAMESPACE = {"userns_options": {"mode": api.POD, "uids": MAPPING, "gids": MAPPING}}


@pytest.mark.parametrize(
    ("image", "config", "expected"),
    [
        ({"entrypoint": ["e"], "cmd": ["c"]}, {}, ["e", "c"]),
        ({"entrypoint": ["e"], "cmd": ["c"]}, {"args": ["a"]}, ["e", "a"]),
        ({"entrypoint": ["e"], "cmd": ["c"]}, {"command": ["x"]}, ["x"]),
        ({"entrypoint": [""], "cmd": ["c"]}, {}, ["c"]),
    ],
)
def test_command_overrides_entrypoint_and_cmd(build_spec, image, config, expected):
    assert build_spec(image=image, **config)["process"]["args"] == expected


def test_environment_is_merged_in_order_and_accepts_any_bytes(build_spec):
    envs = [{"key": "A", "value": b"x=\n\xc3\xa9"}, {"key": "BINARY", "value": b"a\xffb"}]
    spec = build_spec(image={"env": ["PATH=/image", "A=image", "BARE"]}, envs=envs)
    assert spec["process"]["env"] == ["PATH=/image", "HOSTNAME=host", "A=x=\né", "BINARY=a\ufffdb"]


def test_environment_error_omits_the_value(build_spec):
    with pytest.raises(InvalidRequest, match="TOKEN") as raised:
        build_spec(envs=[{"key": "TOKEN", "value": b"secret\0"}])
    assert "secret" not in str(raised.value)


def test_exec_keeps_the_containers_settings(build_spec):
    main_process = build_spec(tty=True, linux={"resources": {"oom_score_adj": 5}})["process"]
    stored = json.dumps(main_process).encode()
    plain = json.loads(
        process.build_exec_process(stored, ["id"], tty=False, terminal_size=(80, 24))
    )
    assert plain == main_process | {"args": ["id"], "terminal": False}
    shell = json.loads(process.build_exec_process(stored, ["sh"], tty=True, terminal_size=(80, 24)))
    assert shell["consoleSize"] == {"width": 80, "height": 24}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image": {"cmd": None}}, "no command"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"stop_signal": 999}, "stop_signal 999"),
        ({"image": {"user": "-1"}}, "user id -1"),
        ({"image": {"user": "0:4294967296"}}, "group id 4294967296"),
        ({"image": {"user": "0:absent"}}, "absent"),
        ({"security": {"namespace_options": {"pid": api.NODE}}}, "only if its pod does"),
        ({"security": {"namespace_options": USER_NAMESPACE}}, "differ"),
        ({"security": {"seccomp_profile_path": "/no/prefix"}}, "localhost/NAME"),
        ({"security": {"seccomp": {"localhost_ref": "/stray"}}}, "localhost_ref"),
        ({"security": {"masked_paths": [""]}}, "masked_paths"),
        ({"mounts": [{"host_path": "relative", "container_path": "/a"}]}, "absolute path"),
        (
            {"mounts": [{"host_path": "/", "container_path": "/a", "recursive_read_only": True}]},
            "readonly",
        ),
        ({"devices": [{"host_path": __file__}]}, "neither a device"),
        ({"devices": [{"host_path": "/dev/null", "permissions": "x"}]}, "permissions"),
    ],
)
def test_invalid_request_is_rejected_before_a_mount_source_is_created(
    build_spec, tmp_path, config, message
):
    missing = {"host_path": str(tmp_path / "source"), "container_path": "/first"}
    with pytest.raises(InvalidRequest, match=message):
        build_spec(**config | {"mounts": [missing, *config.get("mounts", ())]})
    assert not (tmp_path / "source").exists()


@pytest.mark.parametrize(
    ("missing_feature", "config"),
    [
        ("seccomp", {"security": {"seccomp": {}}}),
        ("apparmor", {"security": {"apparmor": {}}}),
        (
            "user_namespaces",
            {"pod": {"linux": {"security_context": {"namespace_options": USER_NAMESPACE}}}},
        ),
        (
            "recursive_read_only",
            {
                "mounts": [
                    {
                        "host_path": "/",
                        "container_path": "/a",
                        "readonly": True,
                        "recursive_read_only": True,
                    }
                ]
            },
        ),
    ],
)
def test_unsupported_setting_is_rejected(build_spec, missing_feature, config):
    prefix = "^RROUnsupported" if missing_feature == "recursive_read_only" else None
    with pytest.raises(Unsupported, match=prefix):
        build_spec(features={f"has_{missing_feature}": False}, **config)


def test_default_apparmor_profile_requires_the_parser(build_spec, monkeypatch):
    monkeypatch.setattr(apparmor, "is_enabled", lambda: True)
    monkeypatch.setattr(apparmor, "_has_parser", lambda: False)
    assert "apparmorProfile" not in build_spec()["process"]
    with pytest.raises(Unsupported, match="apparmor_parser"):
        build_spec(security={"apparmor": {}})


def test_user_outside_the_user_namespace_is_rejected(build_spec):
    pod = {"linux": {"security_context": {"namespace_options": USER_NAMESPACE}}}
    with pytest.raises(InvalidRequest, match="group id 1000 is outside"):
        build_spec(pod=pod, security={"supplemental_groups": [1000]})


def test_limits_are_clamped_to_the_daemon_limits(build_spec, monkeypatch):
    monkeypatch.setattr(
        DaemonLimits, "detect", lambda: DaemonLimits(frozenset({"CAP_KILL"}), 4096, 0)
    )
    main_process = build_spec(linux={"resources": {"oom_score_adj": -997}})["process"]
    assert main_process["rlimits"] == [{"type": "RLIMIT_NOFILE", "soft": 4096, "hard": 4096}]
    assert (main_process["oomScoreAdj"], main_process["capabilities"]["bounding"]) == (
        0,
        ["CAP_KILL"],
    )
    with pytest.raises(Unsupported, match="CAP_SYS_TIME"):
        build_spec(security={"capabilities": {"add_capabilities": ["SYS_TIME"]}})


def test_default_capabilities_are_configurable(build_spec):
    spec = build_spec(settings={"capabilities": ("kill",)})
    assert spec["process"]["capabilities"]["bounding"] == ["CAP_KILL"]
    with pytest.raises(StartupError, match="KIL"):
        build_spec(settings={"capabilities": ("KIL",)})


def test_unsafe_annotations_are_not_passed_to_the_runtime(build_spec):
    annotations = dict.fromkeys(
        ["org.systemd.property.X", "io.kubernetes.cri.sandbox-id", "own.x"], "1"
    )
    pod = {"annotations": annotations | {"example.com/team": "a"}}
    assert all(name.startswith("io.kubernetes.cri.") for name in build_spec(pod=pod)["annotations"])
    settings = {"pass_annotations": ("*",)}
    declared = {"unsafe_annotations": ("own.",)}
    passed = build_spec(pod=pod, settings=settings, features=declared)["annotations"]
    assert passed.pop("io.kubernetes.cri.sandbox-id") == "p1"
    assert [name for name in passed if "kubernetes" not in name] == ["example.com/team"]


def test_mounting_dev_drops_the_defaults_below_it(build_spec, tmp_path):
    spec = build_spec(mounts=[{"host_path": str(tmp_path), "container_path": "/dev/"}])
    sources_below_dev = [m["source"] for m in spec["mounts"] if m["destination"].startswith("/dev")]
    assert sources_below_dev == [str(tmp_path)]


def test_volume_is_copied_from_inside_the_root(build_spec, tmp_path, write_file):
    write_file("outside/secret", "")
    write_file(f"rootfs{tmp_path}/outside/seed", "").chmod(0o604)
    (tmp_path / "rootfs/data").symlink_to(tmp_path / "outside")
    spec = build_spec(image={"volumes": {"data": {}, "/absent": {}, "/proc": {}}})
    sources = {mount["destination"]: mount["source"] for mount in spec["mounts"]}
    assert (os.listdir(sources["/data"]), os.listdir(sources["/absent"])) == (["seed"], [])
    assert os.stat(f"{sources['/data']}/seed").st_mode & 0o777 == 0o604
    assert sources["/proc"] == "proc"


@pytest.mark.parametrize("has_content", [True, False])
@pytest.mark.parametrize(
    ("volume", "mount_path", "is_kept"),
    [
        ("/var/run/data", "/run/data", False),
        ("/all", "/run/data", False),
        ("/run/data", "/short", False),
        ("/var/run/data", "/short/sub", False),
        ("/run", "/short", True),  # it is mounted first
        ("/var/run/data", "/run/database", True),
        ("/var/run/data", "/run", False),
        ("/run/data/a/b", "/var/run", False),
        ("/var/run/data", "/var", False),  # the mount hides the link
        ("/run/data", "/", False),
    ],
)
def test_volume_never_hides_a_mount_through_a_symlink(
    build_spec, tmp_path, write_file, has_content, volume, mount_path, is_kept
):
    write_file("rootfs/run/data/seed" if has_content else "rootfs/run/other", "")
    (tmp_path / "rootfs/var").mkdir()
    for link, target in {"var/run": "../run", "all": "/", "short": "/var/run/data"}.items():
        (tmp_path / "rootfs" / link).symlink_to(target)
    mount = {"host_path": str(tmp_path / "mount_path"), "container_path": mount_path}
    spec = build_spec(image={"volumes": {volume: {}}}, mounts=[mount])
    assert (volume in {mount["destination"] for mount in spec["mounts"]}) == is_kept


def test_volume_at_a_symlink_loop_is_rejected(build_spec, tmp_path):
    (tmp_path / "rootfs/loop").symlink_to("loop")
    with pytest.raises(InvalidRequest, match="'/loop': Too many levels"):
        build_spec(image={"volumes": {"/loop": {}}})


def test_volume_behind_a_very_long_symlink_is_rejected(build_spec, tmp_path, write_file):
    write_file("rootfs/data/seed", "")
    (tmp_path / "rootfs/long").symlink_to("data/../" * 200 + "data")
    mount = {"host_path": str(tmp_path / "mount_path"), "container_path": "/data"}
    with pytest.raises(InvalidRequest, match="'/long': Too many levels"):
        build_spec(image={"volumes": {"/long": {}}}, mounts=[mount])


def test_volume_count_is_limited(build_spec, tmp_path):
    with pytest.raises(InvalidRequest, match="257 VOLUMEs"):
        build_spec(image={"volumes": {f"/{n}": {} for n in range(volumes.MAX_VOLUMES + 1)}})
    assert not (tmp_path / "volumes").exists()


def test_device_can_be_owned_by_the_container_user(build_spec):
    config = {"devices": [{"host_path": "/dev/null"}], "image": {"user": "5:6"}}
    (device,) = build_spec(settings={"devices_owned_by_user": True}, **config)["linux"]["devices"]
    assert (device["uid"], device["gid"]) == (5, 6)


@pytest.mark.parametrize(
    ("image_user", "expected"),
    [
        ("", (0, 0, [0])),
        ("app", (7, 8, [8, 50])),
        ("7", (7, 8, [8, 50])),
        ("app:staff", (7, 50, [50])),
        ("1000", (1000, 0, [0])),  # not the root account whose name is "1000"
        (":9", (0, 9, [9])),
    ],
)
def test_image_user_is_resolved_from_the_databases(image_user, expected):
    passwd = b"# app:x:1:1\r\nbroken\r\n1000:x:0:0::/:\r\napp:x:7:8:\xff:/:\r\n"
    databases = users.UserDatabases(passwd, b"staff:x:50:a,app\r\nbad:x::app\r\n")
    user = users.resolve_container_user(api.LinuxContainerSecurityContext(), image_user, databases)
    assert (user.uid, user.gid, user.additional_gids) == expected


def test_user_database_must_be_a_small_regular_file(build_spec, tmp_path):
    group = tmp_path / "rootfs/etc/group"
    os.mkfifo(group)
    with pytest.raises(InvalidRequest, match="/etc/group: not a regular file"):
        build_spec()
    group.unlink()
    group.touch()
    os.truncate(group, users.MAX_DATABASE_BYTES + 1)
    with pytest.raises(InvalidRequest, match="larger than 10 MiB"):
        build_spec()


@pytest.mark.parametrize(
    "group", [b"ab\n" * 50_000, b"g:x:5:" + b"ab," * 50_000 + b"roots"], ids=len
)
def test_user_database_memory_use_is_proportional_to_its_size(group):
    databases = users.UserDatabases(b"root:x:0:0", group)
    tracemalloc.start()
    user = users.resolve_container_user(api.LinuxContainerSecurityContext(), "root", databases)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (user.additional_gids, peak < 5 * len(group)) == ([0], True)


def test_stop_signal_is_resolved_and_converted_to_cri():
    assert process.resolve_stop_signal(0, None) == signal.SIGTERM
    assert process.resolve_stop_signal(api.SIGNAL_SIGUSR1, "SIGQUIT") == signal.SIGUSR1
    assert [process.resolve_stop_signal(0, text) for text in ("quit", "3", "SIGRTMIN+3")] == [
        3,
        3,
        37,
    ]
    assert process.convert_signal_to_cri(37) == api.SIGNAL_SIGRTMINPLUS3
    for value in api.Signal.values()[1:]:
        number = process.resolve_stop_signal(value, None)
        assert process.resolve_stop_signal(process.convert_signal_to_cri(number), None) == number


def test_host_is_unchanged_until_the_prepare_step(create_builder_and_context, tmp_path):
    mounts = [{"host_path": str(tmp_path / "source"), "container_path": "/mnt"}]
    builder, context = create_builder_and_context(mounts=mounts, image={"volumes": {"/data": {}}})
    initial_paths = set(tmp_path.rglob("*"))
    draft = builder.build_draft(context)
    builder.adjust_draft(draft, context)
    assert "/mnt" in [mount.destination for mount in draft.spec.mounts]
    assert set(tmp_path.rglob("*")) == initial_paths
    builder.prepare_host(draft, context)
    assert (tmp_path / "source").is_dir()
    assert (tmp_path / "volumes/0").is_dir()


def test_stored_values_come_from_the_adjusted_spec(create_builder_and_context):
    limits = {"cpu_shares": 10, "cpu_quota": -1, "oom_score_adj": 5, "unified": {}}
    builder, context = create_builder_and_context(linux={"resources": limits})
    draft = builder.build_draft(context)
    assert builder.encode_draft(draft, context).resources == api.LinuxContainerResources(**limits)
    draft.spec.process.env = ["ADJUSTED=1"]
    draft.spec.process.user.uid = 7
    draft.spec.linux.resources.cpu.shares = 20
    draft.spec.linux.resources.hugepage_limits = [HugepageLimit("2MB", 4)]
    result = builder.encode_draft(draft, context)
    assert json.loads(result.process)["env"] == ["ADJUSTED=1"]
    assert result.user.uid == 7
    adjusted = {"cpu_shares": 20, "hugepage_limits": [{"page_size": "2MB", "limit": 4}]}
    assert result.resources == api.LinuxContainerResources(**limits | adjusted)


@pytest.mark.parametrize(
    ("add", "drop", "expected"),
    [
        ([], ["NONE"], ["CAP_CHOWN", "CAP_KILL"]),
        (["none", ""], ["", " kill "], ["CAP_CHOWN"]),
        (["NET_BIND"], [], ["CAP_CHOWN", "CAP_KILL"]),
        (["KILL"], ["all", "NET_RAWW"], ["CAP_KILL"]),
    ],
)
def test_capability_names_that_cannot_widen_the_set_are_ignored(build_spec, add, drop, expected):
    security = {"capabilities": {"add_capabilities": add, "drop_capabilities": drop}}
    spec = build_spec(settings={"capabilities": ("CHOWN", "KILL")}, security=security)
    assert spec["process"]["capabilities"]["bounding"] == expected


@pytest.mark.parametrize("name", ["NET_RAWW", "AL", "KILL,CHOWN"])
def test_misspelled_capability_drop_is_rejected(build_spec, name):
    with pytest.raises(InvalidRequest, match=f"drop_capabilities: '{name}'"):
        build_spec(security={"capabilities": {"drop_capabilities": [name]}})


@pytest.mark.parametrize(
    ("text", "expected"), [("03", 3), ("+9", 9), ("0", 15), ("99", 15), ("SIGUNKNOWN", 15)]
)
def test_image_stop_signal_is_parsed_leniently(text, expected):
    assert process.resolve_stop_signal(0, text) == expected
