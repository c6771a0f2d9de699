"""Users, capabilities, mounts, devices, namespaces, seccomp and AppArmor."""

import json
import os
import platform
import stat
import struct
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from grpc import StatusCode

from cri_shim.api import cri_pb2 as api
from testing import node as test_node
from testing.client import merge_fields
from testing.images import File, Symlink, build_busybox_layer, build_layer

Profile = api.SecurityProfile
UNCONFINED = {"profile_type": Profile.Unconfined}
CHOWN, NET_BIND_SERVICE, NET_ADMIN, NET_RAW, SYS_ADMIN = (1 << n for n in (0, 10, 12, 13, 21))
HOST_ID = 1_000_000
MAPPING = [{"host_id": HOST_ID, "container_id": 0, "length": 65536}]
USER_NAMESPACE = {"mode": api.POD, "uids": MAPPING, "gids": MAPPING}
HAS_APPARMOR = Path("/sys/kernel/security/apparmor/profiles").exists()
needs_apparmor = pytest.mark.skipif(not HAS_APPARMOR, reason="this kernel has no AppArmor")


def build_security_config(**context):
    return {"linux": {"security_context": context}}


def build_localhost_profile(reference):
    return {"profile_type": Profile.Localhost, "localhost_ref": str(reference)}


def build_mount(source, path="/mnt", **options):
    return {"host_path": str(source), "container_path": path, **options}


def parse_process_status(text):
    return {
        name: value.strip()
        for name, _, value in (line.partition(":") for line in text.splitlines())
    }


def read_process_status(cri, pod, **context):
    return parse_process_status(
        cri.run_and_get_output(
            pod, ["cat", "/proc/self/status"], **build_security_config(**context)
        )
    )


def is_command_permitted(cri, pod, command, **changes):
    script = f"if ({command}) 2>/dev/null >&2; then echo yes; else echo no; fi"
    return {"yes\n": True, "no\n": False}[cri.run_and_get_output(pod, script, **changes)]


def build_i386_executable(syscall_number, argument):
    """Return a 32-bit x86 executable that makes one system call, and exits with its errno."""
    # mov eax, syscall_number; mov ebx, argument
    code = struct.pack("<BIBI", 0xB8, syscall_number, 0xBB, argument)
    code += bytes.fromhex("cd80 f7d8 89c3 b801000000 cd80")  # int 0x80; exit(-eax)
    base = 0x8048000
    size = 84 + len(code)
    header = b"\x7fELF\1\1\1".ljust(16, b"\0")
    header += struct.pack("<HHIIIIIHHHHHH", 2, 3, 1, base + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    return File(header + struct.pack("<8I", 1, 0, base, base, size, size, 5, 4096) + code, 0o755)


@pytest.fixture(scope="module")
def app_image(client, registry):
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n",
        "etc/group": "root:x:0:\nstaff:x:50:other,app\nnear:x:51:apps\napp:x:1001:\n",
        "data/seed": "from the image\n",
        "bin/yield32": build_i386_executable(158, 0),
        "bin/unshare32": build_i386_executable(310, 0),
    }
    image = registry.push_image(
        "app", [build_busybox_layer(), build_layer(files)], User="app", Volumes={"/data": {}}
    )
    client.pull_image(image)
    return image


@pytest.fixture
def host_directory(node):
    directory = node / f"volume-{uuid.uuid4().hex[:8]}"
    directory.mkdir()
    return directory


@pytest.fixture
def mount_tmpfs():
    """Mounts a new tmpfs at a path, until the test ends."""
    with ExitStack() as stack:

        def mount_at(path, *options):
            path.mkdir(exist_ok=True)
            test_node.run_command("mount", "-t", "tmpfs", "tmpfs", path)
            stack.callback(subprocess.run, ["umount", "-Rl", path], capture_output=True)
            for option in options:
                test_node.run_command("mount", option, path)
            return path

        yield mount_at


def get_handler_features(cri):
    return next(handler.features for handler in cri.Status().runtime_handlers if not handler.name)


# Users and groups


@pytest.mark.parametrize(
    ("context", "uid", "gid", "groups"),
    [
        ({}, 1000, 1001, [50, 1001]),
        ({"supplemental_groups": [7]}, 1000, 1001, [7, 50, 1001]),
        (
            {"supplemental_groups": [7], "supplemental_groups_policy": api.Strict},
            1000,
            1001,
            [7, 1001],
        ),
        ({"run_as_user": {"value": 1000}, "run_as_group": {"value": 9}}, 1000, 9, [9, 50]),
        ({"run_as_user": {"value": 4321}}, 4321, 0, [0]),
        ({"run_as_username": "root"}, 0, 0, [0]),
    ],
)
def test_user_and_groups_of_the_container_and_its_execs(
    cri, pod, app_image, context, uid, gid, groups
):
    container = cri.start_container(pod, image=app_image, **build_security_config(**context))
    for process in ("1", "self"):
        status = parse_process_status(cri.exec_shell(container, f"cat /proc/{process}/status"))
        assert status["Uid"].split() == [str(uid)] * 4
        assert status["Gid"].split() == [str(gid)] * 4
        assert sorted(set(map(int, status["Groups"].split()))) == groups
    user = cri.get_container_status(container).user.linux
    assert (user.uid, user.gid, sorted(set(user.supplemental_groups))) == (uid, gid, groups)


@pytest.mark.parametrize(
    "context",
    [
        {"run_as_username": "nobody-here"},
        {"run_as_group": {"value": 5}},
        {"run_as_user": {"value": 2**32}},
    ],
)
def test_invalid_user_is_rejected(cri, pod, context, assert_rejected):
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.start_container(pod, **build_security_config(**context))


def test_users_are_looked_up_inside_the_image(cri, pod, registry, host_directory, assert_rejected):
    (host_directory / "passwd").write_text("outsider:x:77:77::/:/bin/sh\n")
    image = registry.push_image(
        "linked",
        [build_busybox_layer(), build_layer({"etc/passwd": Symlink(f"{host_directory}/passwd")})],
    )
    cri.pull_image(image)
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.start_container(pod, image=image, **build_security_config(run_as_username="outsider"))


# Capabilities and privileges


def test_default_capabilities_are_not_inherited(cri, pod):
    status = read_process_status(cri, pod)
    capability_mask = int(status["CapEff"], 16)
    assert capability_mask & CHOWN and not capability_mask & (SYS_ADMIN | NET_ADMIN)
    assert status["CapBnd"] == status["CapPrm"] == status["CapEff"]
    assert int(status["CapInh"], 16) == int(status["CapAmb"], 16) == 0


def test_named_capabilities_override_all(cri, pod):
    drop_all = {"drop_capabilities": ["ALL"], "add_capabilities": ["NET_ADMIN", "net_raw"]}
    assert (
        int(read_process_status(cri, pod, capabilities=drop_all)["CapBnd"], 16)
        == NET_ADMIN | NET_RAW
    )
    add_all = {"add_capabilities": ["ALL"], "drop_capabilities": ["CHOWN"]}
    capability_mask = int(read_process_status(cri, pod, capabilities=add_all)["CapBnd"], 16)
    assert capability_mask & SYS_ADMIN and not capability_mask & CHOWN


@pytest.mark.beyond_peers
def test_ambient_capability_is_effective_for_non_root_user(cri, pod):
    capabilities = {"add_ambient_capabilities": ["CAP_NET_BIND_SERVICE"]}
    status = read_process_status(cri, pod, run_as_user={"value": 1000}, capabilities=capabilities)
    assert int(status["CapEff"], 16) == NET_BIND_SERVICE


@pytest.mark.beyond_peers
def test_unknown_capability_is_rejected(cri, pod, assert_rejected):
    with assert_rejected(StatusCode.INVALID_ARGUMENT, "NET_RAWW"):
        cri.create_container(
            pod, **build_security_config(capabilities={"drop_capabilities": ["NET_RAWW"]})
        )


@pytest.mark.parametrize("no_new_privs", [False, True])
def test_no_new_privileges(cri, pod, no_new_privs):
    container = cri.start_container(pod, **build_security_config(no_new_privs=no_new_privs))
    for process in ("1", "self"):
        status = parse_process_status(cri.exec_shell(container, f"cat /proc/{process}/status"))
        assert status["NoNewPrivs"] == str(int(no_new_privs))


def test_privileged_container(cri):
    pod = cri.run_default_pod(**build_security_config(privileged=True))
    container = cri.start_container(
        pod, **build_security_config(privileged=True, masked_paths=["/proc/uptime"])
    )
    status = parse_process_status(cri.exec_shell(container, "cat /proc/1/status"))
    assert int(status["CapEff"], 16) & SYS_ADMIN
    assert (
        status["Seccomp"] == parse_process_status(Path("/proc/self/status").read_text())["Seccomp"]
    )
    assert cri.exec_shell(container, "cat /proc/uptime")
    assert " /sys sysfs rw," in cri.exec_shell(container, "cat /proc/mounts")
    assert "kmsg" in cri.exec_shell(container, "ls /dev").split()


def test_privileged_container_needs_a_privileged_pod(cri, pod, assert_rejected):
    with assert_rejected(StatusCode.INVALID_ARGUMENT, "privileged"):
        cri.create_container(pod, **build_security_config(privileged=True))


@pytest.mark.beyond_peers
def test_host_process_pod_is_rejected(cri, assert_rejected):
    with assert_rejected(StatusCode.FAILED_PRECONDITION, "Windows"):
        cri.run_default_pod(windows={"security_context": {"host_process": True}})


# Files and devices


def test_read_only_root(cri, pod, app_image):
    context = build_security_config(readonly_rootfs=True, run_as_username="root")
    container = cri.start_container(pod, image=app_image, **context)
    paths = "/new /etc/hosts /etc/resolv.conf /dev/shm/new /data/new"
    script = f"for f in {paths}; do if (echo >>$f) 2>/dev/null; then echo $f; fi; done"
    assert cri.exec_shell(container, script).split() == ["/dev/shm/new", "/data/new"]


def test_masked_and_read_only_paths(cri, pod):
    context = build_security_config(
        masked_paths=["/proc/uptime", "/var", "/absent"], readonly_paths=["/tmp"]
    )
    container = cri.start_container(pod, **context)
    assert cri.exec_shell(container, "cat /proc/uptime; ls /var") == ""
    assert "Read-only" in cri.exec_shell(container, "touch /tmp/new 2>&1; true")
    mounts = cri.exec_shell(container, "cat /proc/mounts").splitlines()
    kernel_mounts = [line for line in mounts if line.split()[2] in ("sysfs", "cgroup", "cgroup2")]
    assert kernel_mounts and all(line.split()[3].startswith("ro") for line in kernel_mounts)


def test_device_is_usable_only_as_granted(cri, pod, host_directory):
    # The runtime allows /dev/zero in every container, so this uses a loop device.
    (host_directory / "disk").write_bytes(b"contents".ljust(4096, b"\0"))
    disk = test_node.run_command("losetup", "--find", "--show", host_directory / "disk").strip()
    try:
        device_number = os.stat(disk).st_rdev
        mknod = f"mknod /dev/own b {os.major(device_number)} {os.minor(device_number)}"
        assert not is_command_permitted(cri, pod, f"{mknod}; head -c8 /dev/own")
        device = {"host_path": disk, "container_path": "/dev/given", "permissions": "r"}
        container = cri.start_container(pod, devices=[device])
        assert cri.exec_shell(container, "head -c8 /dev/given") == "contents"
        assert "not permitted" in cri.exec_shell(container, "(echo >/dev/given) 2>&1; true")
        cri.StopContainer(container_id=container, timeout=0)
    finally:
        test_node.run_command("losetup", "--detach", disk)


def test_device_directory_is_expanded(cri, pod, host_directory):
    os.mknod(host_directory / "zeros", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    device = {"host_path": str(host_directory), "container_path": "/dev/set", "permissions": "rw"}
    assert (
        cri.run_and_get_output(pod, "head -c3 /dev/set/zeros | wc -c", devices=[device]).strip()
        == "3"
    )


def test_nested_mounts_are_ordered_and_sources_are_resolved(cri, pod, host_directory):
    (host_directory / "inner").mkdir()
    (host_directory / "inner/file").write_text("inner\n")
    (host_directory / "link").symlink_to("inner")
    mounts = [
        build_mount(host_directory / "link", "/mnt/deep"),
        build_mount(host_directory / "created/outer", "/mnt"),
    ]
    assert cri.run_and_get_output(pod, ["cat", "/mnt/deep/file"], mounts=mounts) == "inner\n"
    assert (host_directory / "created/outer").is_dir()


@pytest.mark.parametrize("recursive", [False, True])
def test_recursive_read_only(cri, pod, host_directory, mount_tmpfs, recursive):
    if not get_handler_features(cri).recursive_read_only_mounts:
        pytest.skip("the handler has no recursive read-only mounts")
    mount_tmpfs(host_directory / "below")
    mounts = [build_mount(host_directory, readonly=True, recursive_read_only=recursive)]
    assert is_command_permitted(cri, pod, "touch /mnt/below/new", mounts=mounts) != recursive


@pytest.mark.parametrize(
    ("propagation", "reaches_container", "reaches_host"),
    [
        (api.PROPAGATION_PRIVATE, False, False),
        (api.PROPAGATION_HOST_TO_CONTAINER, True, False),
        (api.PROPAGATION_BIDIRECTIONAL, True, True),
    ],
)
def test_mount_propagation(
    cri, host_directory, mount_tmpfs, propagation, reaches_container, reaches_host
):
    mount_tmpfs(host_directory, "--make-shared")
    pod = cri.run_default_pod(**build_security_config(privileged=True))
    mounts = [build_mount(host_directory, propagation=propagation)]
    container = cri.start_container(pod, mounts=mounts, **build_security_config(privileged=True))
    (mount_tmpfs(host_directory / "in") / "file").touch()
    cri.exec_shell(
        container, "mkdir /mnt/out && mount -t tmpfs tmpfs /mnt/out && touch /mnt/out/file"
    )
    assert bool(cri.exec_shell(container, "ls /mnt/in")) == reaches_container
    assert (host_directory / "out/file").exists() == reaches_host


def test_propagation_from_private_mount_is_rejected(
    cri, pod, host_directory, mount_tmpfs, assert_rejected
):
    mount_tmpfs(host_directory, "--make-private")
    with assert_rejected(StatusCode.FAILED_PRECONDITION, "shared"):
        cri.create_container(
            pod, mounts=[build_mount(host_directory, propagation=api.PROPAGATION_HOST_TO_CONTAINER)]
        )


# Namespaces


def test_debug_container_sees_only_its_target(cri, pod):
    target = cri.start_container(pod, ["sleep", "1001"])
    cri.start_container(pod, ["sleep", "1002"])
    options = {"pid": api.TARGET, "target_id": target}
    listed = cri.run_and_get_output(pod, ["ps"], **build_security_config(namespace_options=options))
    assert "sleep 1001" in listed
    assert "sleep 1002" not in listed


def test_target_in_another_pod_is_rejected(cri, pod, assert_rejected):
    options = {"pid": api.TARGET, "target_id": cri.start_container(cri.run_default_pod())}
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.start_container(pod, **build_security_config(namespace_options=options))


@pytest.fixture
def run_userns_pod(cri):
    if not get_handler_features(cri).user_namespaces:
        pytest.skip("the handler has no user namespaces")

    def run_pod(**options):
        options["userns_options"] = USER_NAMESPACE
        return cri.run_default_pod(hostname="", **build_security_config(namespace_options=options))

    return run_pod


@pytest.mark.parametrize("pid", [api.CONTAINER, api.POD])
def test_user_namespace_maps_the_root_and_volumes(
    cri, run_userns_pod, app_image, host_directory, pid
):
    mounts = [build_mount(host_directory, uidMappings=MAPPING, gidMappings=MAPPING)]
    context = build_security_config(run_as_username="root")
    container = cri.start_container(
        run_userns_pod(pid=pid), image=app_image, mounts=mounts, **context
    )
    assert cri.exec_shell(container, "cat /proc/self/uid_map").split() == [
        "0",
        str(HOST_ID),
        "65536",
    ]
    cri.exec_shell(container, "touch /new /mnt/new /data/new /dev/shm/new && echo >>/etc/hosts")
    owners = cri.exec_shell(container, "stat -c %u:%g / /bin/sh /mnt /mnt/new /data /data/seed")
    assert set(owners.split()) == {"0:0"}
    assert (host_directory / "new").stat().st_uid == 0


def test_user_namespace_owns_the_pods_network(cri, run_userns_pod):
    context = build_security_config(capabilities={"add_capabilities": ["NET_ADMIN"]})
    assert is_command_permitted(
        cri, run_userns_pod(), "ip address add 192.0.2.1/32 dev lo", **context
    )


@pytest.mark.beyond_peers
def test_device_under_another_name_in_a_user_namespace(cri, run_userns_pod):
    device = {"host_path": "/dev/zero", "container_path": "/dev/renamed", "permissions": "r"}
    assert (
        cri.run_and_get_output(
            run_userns_pod(), "head -c3 /dev/renamed | wc -c", devices=[device]
        ).strip()
        == "3"
    )


def test_user_namespace_on_the_nodes_network(cri, run_userns_pod):
    links = cri.run_and_get_output(run_userns_pod(network=api.NODE), ["ls", "/sys/class/net"])
    assert "lo" in links.split()


@pytest.mark.parametrize(
    "change",
    [
        {"mode": api.CONTAINER},
        {"mode": api.NODE},
        {"uids": []},
        {"gids": [{"host_id": HOST_ID, "container_id": 1, "length": 10}]},
        {"uids": [*MAPPING, {"host_id": 9, "container_id": 70000, "length": 1}]},
    ],
)
def test_invalid_user_namespace_is_rejected(cri, change, assert_rejected):
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.run_default_pod(
            **build_security_config(namespace_options={"userns_options": USER_NAMESPACE | change})
        )


def test_container_cannot_leave_its_pods_user_namespace(cri, run_userns_pod, assert_rejected):
    pod = run_userns_pod()
    outside = {"userns_options": {"mode": api.NODE, "uids": [], "gids": []}}
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.create_container(pod, **build_security_config(namespace_options=outside))


def test_pause_process_runs_as_the_sandboxs_user_without_capabilities(cri):
    user = {"run_as_user": {"value": 1234}, "run_as_group": {"value": 99}}
    default = {"profile_type": Profile.RuntimeDefault}
    pod = cri.run_default_pod(
        **build_security_config(namespace_options={"pid": api.POD}, seccomp=default, **user)
    )
    status = parse_process_status(cri.run_and_get_output(pod, ["cat", "/proc/1/status"]))
    assert (status["Uid"].split()[0], status["Gid"].split()[0]) == ("1234", "99")
    assert (int(status["CapEff"], 16), status["Seccomp"]) == (0, "2")


# Seccomp


def test_default_seccomp_profile_follows_capabilities(cri, pod):
    assert not is_command_permitted(cri, pod, "unshare -U true")
    assert is_command_permitted(
        cri,
        pod,
        "unshare -u true",
        **build_security_config(capabilities={"add_capabilities": ["SYS_ADMIN"]}),
    )
    assert "Seccomp:\t2" in cri.exec_shell(cri.start_container(pod), "cat /proc/self/status")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the executables are for x86")
def test_default_seccomp_profile_runs_and_filters_32_bit_executables(cri, pod, app_image):
    script = "yield32; echo $?; unshare32; echo $?"
    assert (
        cri.run_and_get_output(
            pod, script, image=app_image, **build_security_config(seccomp=UNCONFINED)
        )
        == "0\n0\n"
    )
    assert cri.run_and_get_output(pod, script, image=app_image) in ("0\n1\n", "0\n38\n")


@pytest.mark.parametrize(("text", "filters"), [("runtime/default", 1), ("unconfined", 0), ("", 0)])
def test_deprecated_seccomp_profile_path_is_applied(cri, pod, text, filters):
    inherited = int(parse_process_status(Path("/proc/self/status").read_text())["Seccomp_filters"])
    status = read_process_status(cri, pod, seccomp=None, seccomp_profile_path=text)
    assert int(status["Seccomp_filters"]) == inherited + filters


def build_deny_rule(*names, **conditions):
    return {"names": names, "action": "SCMP_ACT_ERRNO", **conditions}


def test_localhost_seccomp_profile(cri, pod, host_directory):
    profile = {
        "defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [build_deny_rule("mkdir", "mkdirat", errnoRet=28)],
    }
    (host_directory / "profile.json").write_text(json.dumps(profile))
    container = cri.start_container(
        pod,
        **build_security_config(seccomp=build_localhost_profile(host_directory / "profile.json")),
    )
    assert "No space left" in cri.exec_shell(container, "mkdir /new 2>&1; true")


@pytest.mark.beyond_peers
def test_localhost_seccomp_profile_with_conditions(cri, pod, host_directory):
    profile = {
        "defaultAction": "SCMP_ACT_ALLOW",
        "archMap": [
            {"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]},
            {"architecture": "SCMP_ARCH_AARCH64", "subArchitectures": ["SCMP_ARCH_ARM"]},
        ],
        "syscalls": [
            build_deny_rule("mkdir", "mkdirat", excludes={"caps": ["CAP_NET_ADMIN"]}),
            build_deny_rule("symlink", "symlinkat", includes={"arches": ["s390x"]}),
        ],
    }
    (host_directory / "profile.json").write_text(json.dumps(profile))
    confined = build_security_config(
        seccomp=build_localhost_profile(host_directory / "profile.json")
    )
    exempt = merge_fields(
        confined, build_security_config(capabilities={"add_capabilities": ["NET_ADMIN"]})
    )
    assert not is_command_permitted(cri, pod, "mkdir /new", **confined)
    assert is_command_permitted(cri, pod, "mkdir /new && ln -s new /link", **exempt)


@pytest.mark.parametrize("text", [None, "", "{not json"])
def test_missing_or_malformed_seccomp_profile_is_rejected(
    cri, pod, host_directory, text, assert_rejected
):
    if text is not None:
        (host_directory / "profile.json").write_text(text)
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.start_container(
            pod,
            **build_security_config(
                seccomp=build_localhost_profile(host_directory / "profile.json")
            ),
        )
    with assert_rejected(StatusCode.INVALID_ARGUMENT):
        cri.run_default_pod(
            **build_security_config(
                seccomp=build_localhost_profile(host_directory / "profile.json")
            )
        )


# AppArmor


def test_unloaded_apparmor_profile_is_rejected(cri, pod, assert_rejected):
    code = StatusCode.INVALID_ARGUMENT if HAS_APPARMOR else StatusCode.FAILED_PRECONDITION
    with assert_rejected(code):
        cri.start_container(
            pod, **build_security_config(apparmor=build_localhost_profile("not-loaded"))
        )


@needs_apparmor
def test_default_apparmor_profile(cri, pod):
    admin = {"capabilities": {"add_capabilities": ["SYS_ADMIN"]}}
    container = cri.start_container(pod, **build_security_config(**admin))
    labels = cri.exec_shell(container, "cat /proc/1/attr/current /proc/self/attr/current")
    assert labels.count("(enforce)") == 2
    attempts = {
        "mount": "mount -t tmpfs tmpfs /tmp",
        "sysctl": "cat /proc/sys/kernel/printk >/proc/sys/kernel/printk",
        "firmware": "ls /sys/firmware/*/",
        "shm": "echo 4096 >/proc/sys/kernel/shmmni",
        "own": "echo 500 >/proc/self/oom_score_adj",
        "signal": "sleep 100 & kill $!",
    }
    script = "; ".join(
        f"({command}) >/dev/null 2>&1 && echo {name}" for name, command in attempts.items()
    )
    assert cri.exec_shell(container, script).split() == ["shm", "own", "signal"]
    assert is_command_permitted(
        cri, pod, attempts["mount"], **build_security_config(apparmor=UNCONFINED, **admin)
    )


@needs_apparmor
def test_localhost_apparmor_profile(cri, pod):
    name = f"conformance-{uuid.uuid4().hex[:8]}"
    text = (
        f"profile {name} flags=(attach_disconnected) {{\n file,\n signal,\n deny /tmp/** w,\n}}\n"
    )
    test_node.run_command("apparmor_parser", "--skip-cache", "--add", stdin=text)
    try:
        assert not is_command_permitted(
            cri,
            pod,
            "touch /tmp/new",
            **build_security_config(apparmor=build_localhost_profile(name)),
        )
        assert is_command_permitted(
            cri, pod, "touch /new", **build_security_config(apparmor_profile=f"localhost/{name}")
        )
    finally:
        test_node.run_command("apparmor_parser", "--skip-cache", "--remove", stdin=text)
