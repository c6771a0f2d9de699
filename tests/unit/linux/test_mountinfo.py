from pathlib import Path

from cri_shim.linux import mountinfo

TABLE = rb"""
20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
21 20 0:30 / /a\040b rw - tmpfs tmpfs rw
22 21 0:31 /part /a\040b rw master:2 - overlay overlay rw
"""


def test_find_mount_returns_the_last_of_the_deepest_mounts():
    mounts = mountinfo.parse_mounts(TABLE)
    assert mountinfo.find_mount(Path("/a"), mounts).fs_type == "ext4"
    mount = mountinfo.find_mount(Path("/a b/c"), mounts)
    assert mount == ("0:31", Path("/part"), Path("/a b"), {"master"}, "overlay")
