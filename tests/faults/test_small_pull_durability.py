"""A small pull beside unsynced data syncs only its own files, and they survive a power cut."""

import hashlib
import os
import subprocess

import pytest

from conformance.power_boot import shut_down_filesystem
from testing.images import Symlink, build_layer
from testing.node import create_temporary_directory, require_executable, run_command, wait_until

FOREIGN_BYTES = 96 << 20


@pytest.mark.slow
@pytest.mark.parametrize("has_journal", [True, False])
def test_small_pull_survives_a_power_cut(daemon, registry, has_journal):
    directory = create_temporary_directory("disk")
    disk_image = directory.with_suffix(".img")
    run_command("truncate", "--size=512M", disk_image)
    features = "has_journal" if has_journal else "^has_journal"
    run_command(require_executable("mkfs.ext4"), "-q", "-O", features, disk_image)
    run_command("mount", "-o", "loop", disk_image, directory)
    shim = daemon(start=False)
    shim.root = directory / "root"
    cri = shim.start().cri
    cri.pull_image()
    files = {f"data/{index % 3}/{index}": os.urandom(50_000) for index in range(20)}
    links = {"link": Symlink("data/0/0")} if has_journal else {}  # or else it needs syncfs
    image = registry.push_image("small", [build_layer(files | links)])
    (directory / "foreign").write_bytes(b"x" * FOREIGN_BYTES)

    cri.pull_image(image)
    shut_down_filesystem(directory)
    shim.kill()
    wait_until(lambda: not subprocess.run(["umount", directory]).returncode, "the unmount")
    assert subprocess.run([require_executable("e2fsck"), "-fy", disk_image]).returncode <= 1
    run_command("mount", "-o", "loop", disk_image, directory)

    foreign_path = directory / "foreign"
    assert not foreign_path.exists() or foreign_path.read_bytes().count(b"x") < FOREIGN_BYTES
    shim.start()
    volume = {"container_path": "/image", "image": {"image": image}, "readonly": True}
    script = f"cd /image; cat {' '.join([*files, *links])} | sha256sum"
    output = cri.run_and_get_output(cri.run_default_pod(), script, mounts=[volume])
    content = b"".join([*files.values(), files["data/0/0"] * len(links)])
    assert output.split()[0] == hashlib.sha256(content).hexdigest()
    shim.close()
    run_command("umount", "--lazy", directory)
