"""`cri-shim export`, whose archives `import`, skopeo and containerd read."""

import json
import os
import pty
import stat
import subprocess
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

from testing.images import build_busybox_layer, build_layer
from testing.node import run_command, wait_until
from testing.processes import list_processes
from testing.runtimes import Containerd
from tests.integration.archive.tar_builder import END_OF_ARCHIVE, build_member, build_pax_header

EXECUTABLE = Path(sys.executable).with_name("cri-shim")
CAPABILITY = b"\x01\0\0\x02\0\x20\0\0" + bytes(12)
LOWER_MEMBERS = [
    build_member("data", b"5", mode=0o2750, uid=12, gid=3_000_000),
    build_member("data/deleted", data=b"deleted"),
    build_member("data/linked", data=b"linked", uid=5),
    build_member("data/opaque", b"5", mode=0o755),
    build_member("data/opaque/hidden", data=b"hidden"),
    build_member("data/real", b"5", mode=0o700),
    build_member("data/symlink", b"2", link="real"),
    build_member("data/replaced", b"5", mode=0o755),
    build_member("data/replaced/hidden", data=b"hidden"),
]
UPPER_MEMBERS = [
    build_member("data/.wh.deleted"),
    build_member("data/opaque/.wh..wh..opq"),
    build_member("data/opaque/visible", data=b"visible"),
    build_member("data/symlink/moved", data=b"moved"),
    build_member("data/link-to-lower", b"1", link="data/linked", uid=5),
    build_member("data/replaced", data=b"now a file"),
    build_pax_header(
        {
            "SCHILY.xattr.user.binary": "\udcff\0\n",
            "SCHILY.xattr.security.capability": CAPABILITY.decode(),
            "mtime": "1700000000.000000123",
        }
    ),
    build_member("data/attributes", data=b"attributes", mode=0o4755),
    build_member("data/link", b"1", link="data/attributes", mode=0o4755),
    build_pax_header({"path": "data/" + "\udcfe" * 200, "mtime": "1.5"}),
    build_member("long", data=os.urandom(3 << 20), mode=0),
    build_member("data/fifo", b"6"),
    build_member("data/device", b"3", device=(1, 3)),
]


@pytest.fixture
def complex_image(registry):
    """An image with whiteouts, extended attributes and hard links, which needs a fix-up layer."""
    layers = [b"".join(members) + END_OF_ARCHIVE for members in (LOWER_MEMBERS, UPPER_MEMBERS)]
    return registry.push_image("export/complex:1", [build_busybox_layer(), END_OF_ARCHIVE, *layers])


def describe_files(cri, image):
    """Return the attributes and contents of each file below /data in a container of `image`."""
    pod = cri.run_default_pod()
    container = cri.start_container(pod, image={"image": image})
    info = json.loads(cri.ContainerStatus(container_id=container, verbose=True).info["info"])
    root = Path(f"/proc/{info['pid']}/root")
    files = {}
    first_paths = {}
    for path in sorted([root / "data", *(root / "data").rglob("*")]):
        status = path.lstat()
        name = str(path.relative_to(root))
        xattrs = os.listxattr(path, follow_symlinks=False)
        files[name] = {
            "stat": (status.st_mode, status.st_uid, status.st_gid, status.st_rdev),
            "mtime": status.st_mtime_ns,
            "first_link": first_paths.setdefault((status.st_dev, status.st_ino), name),
            "target": path.is_symlink() and os.readlink(path),
            "data": stat.S_ISREG(status.st_mode) and hash(path.read_bytes()),
            "xattrs": {key: os.getxattr(path, key, follow_symlinks=False) for key in xattrs},
        }
    cri.remove_pod(pod)
    return files


def run_skopeo(*arguments):
    return run_command("skopeo", "--insecure-policy", *arguments)


def test_repacked_image_has_the_same_files_and_names(
    shared_daemon, run_cli, complex_image, tmp_path
):
    cri = shared_daemon.cri
    socket = ("--socket", shared_daemon.socket)
    image_id = cri.pull_image(complex_image)
    expected = describe_files(cri, complex_image)
    assert expected["data/link"]["xattrs"]["user.binary"] == b"\xff\0\n"
    assert expected["data/linked"]["first_link"] == "data/link-to-lower"
    assert "data/real/moved" in expected
    assert not {"data/deleted", "data/opaque/hidden"} & expected.keys()
    archive = tmp_path / "image.tar"
    output = run_cli("export", *socket, "--json", "--output", archive, complex_image, image_id)
    (exported,) = json.loads(output)["images"]
    assert exported["digests_changed"]
    assert exported["original_id"] == image_id != exported["id"]
    assert os.listdir(tmp_path) == [archive.name]
    run_skopeo("copy", f"oci-archive:{archive}", f"dir:{tmp_path}/copy")
    cri.RemoveImage(image={"image": image_id})
    assert run_cli("import", *socket, archive).split() == [exported["id"], *exported["names"]]
    imported = json.loads(run_cli("import", *socket, "--json", archive))
    assert imported == {"images": [{"id": exported["id"], "names": exported["names"]}]}
    assert exported["names"][0] == complex_image
    assert describe_files(cri, complex_image) == expected
    cri.RemoveImage(image={"image": complex_image})


def test_kept_blobs_preserve_digests_and_damage_leaves_no_output(
    daemon, run_cli, registry, tmp_path
):
    shim = daemon(toml="[pull]\nkeep_blobs = true", pull=False)
    socket = ("--socket", shim.socket)
    manifest = registry.push_image_manifest("export/kept:one", [build_layer({"a": "kept"})])
    other_platform = registry.push_image_manifest("export/kept:other", [], architecture="s390x")
    digest = registry.push_index("export/kept:all", [other_platform, manifest])["digest"]
    name = f"{registry.address}/export/kept:all"
    image_id = shim.cri.pull_image(name)
    expected = shim.cri.ImageStatus(image={"image": name}).image
    archive = tmp_path / "image.tar"
    assert "changed" not in run_cli("export", *socket, "--output", archive, name)
    assert json.loads(run_skopeo("inspect", f"oci-archive:{archive}"))["Digest"] == digest
    shim.cri.RemoveImage(image={"image": image_id})
    run_cli("import", *socket, archive)
    assert shim.cri.ImageStatus(image={"image": name}).image == expected
    contents = archive.read_bytes()
    (shim.root / "images/content/blobs" / image_id.replace(":", "/")).write_text("damaged")
    output = run_cli("export", *socket, "--output", archive, name, expected_status=1)
    assert "is damaged" in output
    assert os.listdir(tmp_path) == [archive.name]
    assert archive.read_bytes() == contents


def test_several_images_go_to_stdout_with_progress_on_a_terminal(shared_daemon, registry, tmp_path):
    cri = shared_daemon.cri
    derived = registry.push_image(
        "export/derived", [build_busybox_layer(), build_layer({"a": "b"})]
    )
    empty = registry.push_image("export/empty", [])
    image_ids = [cri.pull_image(derived), cri.pull_image(empty)]
    command = [EXECUTABLE, "export", "--socket", shared_daemon.socket, "-o", "-", derived, empty]
    master_fd, terminal_fd = pty.openpty()
    archive = tmp_path / "images.tar"
    with archive.open("wb") as output, open(master_fd, "rb", buffering=0) as master:
        environment = os.environ | {"TERM": "xterm"}
        with subprocess.Popen(
            [*command, cri.image], stdout=output, stderr=terminal_fd, env=environment
        ) as export:
            os.close(terminal_fd)
            messages = b""
            with suppress(OSError):  # EIO, once the command has exited
                while chunk := master.read(4096):
                    messages += chunk
    assert export.returncode == 0, messages
    assert b"Exporting" in messages
    assert f"The digests of {derived} changed".encode() in messages
    with tarfile.open(archive) as members:
        index = json.load(members.extractfile("index.json"))
        assert len(members.getnames()) == len(set(members.getnames()))
    names = [entry["annotations"]["io.containerd.image.name"] for entry in index["manifests"]]
    assert names[:2] == [derived, empty]
    assert cri.image in names
    assert len(json.loads(run_skopeo("inspect", f"oci-archive:{archive}:{derived}"))["Layers"]) == 2
    for image_id in image_ids:
        cri.RemoveImage(image={"image": image_id})


def test_bad_input_names_the_cause_and_writes_nothing(shared_daemon, run_cli, tmp_path):
    image = shared_daemon.cri.image
    command = ("export", "--socket", shared_daemon.socket, "--output")
    output = run_cli(*command, tmp_path / "a.tar", image, "absent:1", expected_status=1)
    assert "'absent:1' not found" in output
    output = run_cli(*command, tmp_path / "absent/a.tar", image, expected_status=1)
    assert f"cannot write --output {tmp_path}/absent/a.tar: No such file" in output
    assert not os.listdir(tmp_path)


def test_failed_write_ends_the_export_and_releases_the_image(
    shared_daemon, run_cli, registry, tmp_path
):
    cri = shared_daemon.cri
    name = registry.push_image(
        "export/large", [build_layer({"zeros": bytes(64 << 20), "marker": "large"})]
    )
    image_id = cri.pull_image(name)
    command = ("export", "--socket", shared_daemon.socket, "--output", tmp_path / "a.tar", name)
    output = run_cli(*command, wrapper=["prlimit", "--fsize=2000000"], expected_status=1)
    assert "File too large" in output
    assert not os.listdir(tmp_path)
    cri.RemoveImage(image={"image": image_id})
    wait_until(lambda: not list(shared_daemon.root.glob("images/layers/*/fs/zeros")))
    wait_until(lambda: all("images.export" not in process.command for process in list_processes()))


@pytest.mark.slow
@pytest.mark.needs("containerd", "ctr")
@pytest.mark.parametrize("keep_blobs", ["false", "true"])
def test_containerd_runs_the_exported_image(
    daemon, run_cli, registry, complex_image, tmp_path, keep_blobs
):
    shim = daemon(toml=f"[pull]\nkeep_blobs = {keep_blobs}", pull=False)
    name = shim.cri.image if keep_blobs == "true" else complex_image
    image_id = shim.cri.pull_image(name)
    run_cli("export", "--socket", shim.socket, "--output", tmp_path / "a.tar", name)
    with Containerd(registry.address) as peer:
        run_command(
            "ctr", "-a", peer.socket, "-n", "k8s.io", "images", "import", tmp_path / "a.tar"
        )
        peer_id = wait_until(lambda: peer.cri.ImageStatus(image={"image": name}).image.id)
        if keep_blobs == "true":
            assert peer_id == image_id
        else:
            peer.cri.pull_image()
            assert describe_files(peer.cri, name) == describe_files(shim.cri, name)
