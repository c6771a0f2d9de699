"""crun runs from a read-only mount, so that a container cannot overwrite it (CVE-2019-5736)."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from cri_shim.linux import readonly_executable, syscalls
from cri_shim.linux.filesystem import closing_fd
from testing import streams
from testing.images import build_busybox_layer, build_layer, collect_executables
from testing.node import require_executable, wait_until

pytestmark = pytest.mark.usefixtures("node")


def install_executable(path, name):
    """Replace `path` with a copy of the executable `name`, as a package manager does."""
    shutil.copy(shutil.which(name), path.with_name("new"))
    path.with_name("new").rename(path)
    return str(path)


def run_executable(path):
    return subprocess.run(
        [path], executable=readonly_executable.prepare_executable(path)[0]
    ).returncode


def test_not_even_root_can_change_the_file_or_the_mount(tmp_path):
    executable, _ = readonly_executable.prepare_executable(
        install_executable(tmp_path / "crun", "true")
    )
    for modify_file in (lambda: os.chmod(executable, 0), lambda: os.open(executable, os.O_WRONLY)):
        with pytest.raises(OSError, match="Read-only"):
            modify_file()
    with closing_fd(os.open(executable, os.O_PATH)) as fd, pytest.raises(OSError, match="Invalid"):
        syscalls.mount_setattr(fd, syscalls.MOUNT_ATTR_RDONLY)


def test_a_replaced_executable_is_used_at_once_and_leaks_no_mount(tmp_path):
    path = install_executable(tmp_path / "crun", "true")
    assert run_executable(path) == 0
    descriptors = len(os.listdir("/proc/self/fd"))
    install_executable(tmp_path / "crun", "false")
    assert run_executable(path) == 1
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_non_executable_or_deleted_file_fails_to_run(tmp_path):
    path = install_executable(tmp_path / "crun", "true")
    assert run_executable(path) == 0
    os.chmod(path, 0o644)
    with pytest.raises(PermissionError):
        run_executable(path)
    os.unlink(path)
    with pytest.raises(FileNotFoundError, match=path):
        run_executable(path)


def test_scripts_and_other_runtimes_are_not_mounted(tmp_path):
    script = tmp_path / "crun"
    script.write_text('#!/bin/sh\nexec "$0.real" "$@"\n')
    script.chmod(0o755)
    for path in (str(script), install_executable(tmp_path / "runc", "true")):
        assert readonly_executable.prepare_executable(path) == (path, {})


def test_an_executable_with_a_security_label_is_not_mounted(tmp_path):
    path = install_executable(tmp_path / "crun", "true")
    os.setxattr(path, "security.example", b"label")
    assert readonly_executable.prepare_executable(path) == (path, {})


def test_the_original_path_is_used_without_mount_setattr(tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "mount_setattr")

    monkeypatch.setattr(syscalls, "mount_setattr", raise_enosys)
    path = install_executable(tmp_path / "crun", "true")
    assert readonly_executable.prepare_executable(path) == (path, {})


def test_a_container_inherits_no_descriptor_or_variable_of_the_mount(daemon):
    cri = daemon(runtime="crun").cri
    container = cri.start_container(cri.run_default_pod())
    descriptors = cri.exec_shell(container, "ls /proc/1/fd; ls /proc/$$/fd; true")
    assert descriptors.split() == ["0", "1", "2"] * 2
    assert "LIBCONTAINER" not in cri.exec_shell(container, "env; cat /proc/1/environ")


def test_a_container_that_runs_the_runtime_cannot_change_it(daemon, registry, tmp_path):
    crun = install_executable(tmp_path / "crun", require_executable("crun"))
    image = registry.push_image(
        "readonly/libraries", [build_busybox_layer(), build_layer(collect_executables(crun))]
    )
    cri = daemon(runtime=crun).cri
    cri.pull_image(image)
    container = cri.start_container(cri.run_default_pod(), image=image)
    cri.exec_shell(container, "mkfifo /tmp/never")
    with streams.start_exec(
        cri, container, ["/proc/self/exe", "run", "--config", "/tmp/never", "x"]
    ):
        pid = wait_until(
            lambda: cri.exec_shell(container, "pgrep -f '^/proc/self/exe'; true").strip()
        )
        assert "Read-only" in cri.exec_shell(container, f"chmod 0 /proc/{pid}/exe 2>&1; true")
    assert Path(crun).stat().st_mode & 0o100
    assert cri.run_and_get_output(cri.run_default_pod(), "echo ok") == "ok\n"
