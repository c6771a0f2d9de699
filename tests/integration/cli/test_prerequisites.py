"""Commands report missing privileges and prerequisites."""

import shutil

import pytest


def build_mount_wrapper(script):
    """A command prefix that changes the mounts for this command alone."""
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "-"]


def test_rootless_rejects_root(run_cli, node):
    assert "root needs only `cri-shim serve`" in run_cli("rootless", "true", expected_status=1)


@pytest.mark.parametrize(
    ("executable", "package"),
    [("rootlesskit", "rootlesskit"), ("slirp4netns", "slirp4netns"), ("newuidmap", "uidmap")],
)
@pytest.mark.needs("rootlesskit", "slirp4netns", "newuidmap")
def test_missing_executable_names_its_package(run_cli, as_nobody, executable, package):
    wrapper = build_mount_wrapper(f"mount --bind /dev/null {shutil.which(executable)}")
    output = run_cli("rootless", "true", wrapper=wrapper + as_nobody, expected_status=1)
    assert f"{executable} is missing: apt install {package}" in output


def test_rootless_requires_cgroup_v2(run_cli, as_nobody):
    wrapper = build_mount_wrapper("mount -t tmpfs tmpfs /sys/fs/cgroup")
    assert "needs cgroup v2" in run_cli(
        "rootless", "true", wrapper=wrapper + as_nobody, expected_status=1
    )


def test_rootless_requires_delegated_cgroup(run_cli, as_nobody):
    wrapper = build_mount_wrapper(
        "umount --lazy /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup"
    )
    output = run_cli("rootless", "true", wrapper=wrapper + as_nobody, expected_status=1)
    assert "systemd-run --user --scope -p Delegate=yes" in output


@pytest.mark.parametrize("command", ["serve", "reset"])
def test_command_requires_root(run_cli, as_nobody, command):
    assert "must run as root. Use sudo" in run_cli(command, wrapper=as_nobody, expected_status=1)
