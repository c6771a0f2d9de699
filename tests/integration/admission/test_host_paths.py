import pytest

from cri_shim.linux import mounts, syscalls
from tests.unit.admission.test_rules import build_mount_request, is_allowed


@pytest.mark.parametrize(
    ("source", "allowed"),
    [("pods/uid-1/volumes/config/a file", True), ("data/part", True), ("secret/part", False)],
)
async def test_sub_path_is_checked_by_its_source(node, create_harness, tmp_path, source, allowed):
    harness = create_harness(f'allowed_host_paths = ["{tmp_path}/data"]')
    bind_target = tmp_path / "pods/uid-1/volume-subpaths/volume/main/0"
    for directory in (tmp_path / "pods/uid-1/volumes", tmp_path / source, bind_target):
        directory.mkdir(parents=True)
    syscalls.mount(tmp_path / source, bind_target, flags=syscalls.MS_BIND)
    try:
        assert await is_allowed(harness, build_mount_request(bind_target)) == allowed
    finally:
        mounts.unmount(bind_target)
