"""The files of a mounted image, for valid, unusual and malformed layers."""

import asyncio
import bz2
import gzip
import lzma
import os
import stat
import subprocess
import tarfile
from compression import zstd

import pytest

from cri_shim.images.worker.job_runner import RETAINED_CAPABILITIES
from testing.images import compute_digest
from tests.integration.archive.tar_builder import build_member, build_pax_header
from tests.integration.images.fakes import (
    NET_RAW_CAPABILITY,
    build_archive,
    build_directory,
    build_entry,
    build_hard_link,
    build_symlink,
)


def list_paths(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def get_mode_and_owner(path):
    status = path.lstat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def read_worker_status(harness):
    with open(f"/proc/{harness.list_worker_pids()[0]}/status") as lines:
        return dict(line.split(":", 1) for line in lines)


async def test_deleted_files_stay_deleted(harness, fake_registry):
    lower = build_archive(
        build_directory("a"), build_directory("a/b"), build_entry("a/b/old"), build_entry("f")
    )
    upper = build_archive(
        build_entry(".wh.f"),
        build_directory("a"),
        build_directory("a/b"),
        build_entry("a/.wh..wh..opq"),
    )
    assert list_paths(
        await harness.pull_and_mount(fake_registry.push_image("x", lower, upper))
    ) == ["a", "a/b"]


async def test_a_layer_of_only_whiteouts_or_only_links_is_mounted(harness, fake_registry):
    layers = (
        build_archive(build_entry("a"), build_entry("b")),
        build_archive(build_entry(".wh.a")),
        build_archive(build_hard_link("c", "b")),
    )
    assert list_paths(await harness.pull_and_mount(fake_registry.push_image("x", *layers))) == [
        "b",
        "c",
    ]


async def test_whiteouts_hide_only_lower_layers(harness, fake_registry):
    lower = build_archive(
        build_entry("a/old"), build_entry("b/old"), build_entry("c/old"), build_entry("f", b"old")
    )
    upper = build_archive(
        *(build_entry(".wh.a"), build_directory("a"), build_entry("a/new")),
        *(build_directory("b"), build_entry("b/new"), build_entry(".wh.b")),
        *(build_entry(".wh.c"), build_entry("c/new")),
        *(build_entry("f", b"new"), build_entry(".wh.f")),
        *(build_directory("only"), build_entry("only/.wh.nothing")),
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", lower, upper))
    assert list_paths(root) == ["a", "a/new", "b", "b/new", "c", "c/new", "f", "only"]
    assert os.listdir(root / "only") == []
    assert (root / "f").read_text() == "new"


async def test_repeated_and_empty_layers_are_mounted(harness, fake_registry):
    first_layer = build_archive(build_entry("f", b"1"))
    second_layer = build_archive(build_entry("f", b"2"), build_entry("g"))
    root = await harness.pull_and_mount(
        fake_registry.push_image(
            "repeated", first_layer, build_archive(), second_layer, first_layer, b""
        )
    )
    assert (list_paths(root), (root / "f").read_text()) == (["f", "g"], "1")
    assert list_paths(await harness.pull_and_mount(fake_registry.push_image("none"))) == []


@pytest.mark.parametrize("marker", [".wh..wh..opq", "./.wh..wh..opq", "d/../../.wh..wh..opq"])
async def test_opaque_whiteout_at_the_root_is_ignored(harness, fake_registry, marker):
    lower = build_archive(build_directory("d", 0o711), build_entry("d/old"))
    upper = build_archive(build_entry(marker), build_entry("d/new"))
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", lower, upper, build_archive(build_entry(marker)))
    )
    assert list_paths(root) == ["d", "d/new", "d/old"]
    assert get_mode_and_owner(root / "d") == (0o711, 0, 0)


async def test_implicit_directories_keep_lower_attributes(harness, fake_registry):
    lower = build_archive(
        build_directory("tmp", 0o1777),
        build_directory("home", 0o711),
        build_directory("home/app", 0o2750, uid=7, gid=8, xattrs={"user.a": b"b"}),
    )
    upper = build_archive(
        build_entry("etc/ssl/c.pem"), build_entry("tmp/x"), build_entry("home/app/y")
    )
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", lower, upper, build_archive(build_entry("tmp/z")))
    )
    assert get_mode_and_owner(root / "etc") == get_mode_and_owner(root / "etc/ssl") == (0o755, 0, 0)
    assert (get_mode_and_owner(root / "tmp"), get_mode_and_owner(root / "home")) == (
        (0o1777, 0, 0),
        (0o711, 0, 0),
    )
    assert (get_mode_and_owner(root / "home/app"), get_mode_and_owner(root / "home/app/y")) == (
        (0o2750, 7, 8),
        (0o644, 0, 0),
    )
    assert os.getxattr(root / "home/app", "user.a") == b"b"
    other = await harness.pull_and_mount(
        fake_registry.push_image("y", build_archive(build_directory("tmp", 0o700)), upper)
    )
    assert get_mode_and_owner(other / "tmp") == (0o700, 0, 0)


async def test_implicit_directory_over_a_symlink_writes_through_it(harness, fake_registry):
    lower = build_archive(
        *(
            build_directory("usr", 0o711),
            build_directory("usr/lib"),
            build_entry("usr/lib/a"),
            build_entry("usr/lib/gone"),
        ),
        *(
            build_symlink("lib", "usr/lib"),
            build_symlink("lib64", "/lib"),
            build_symlink("opt", "usr"),
        ),
    )
    upper = build_archive(
        *(
            build_entry("lib/b", b"b"),
            build_hard_link("lib/b2", "lib/b"),
            build_entry("lib/.wh.gone"),
        ),
        *(
            build_entry("lib64/deep/c", b"c"),
            build_directory("opt"),
            build_hard_link("lib/a2", "lib/a"),
        ),
    )
    root = await harness.pull_and_mount(
        fake_registry.push_image(
            "x", lower, upper, build_archive(build_entry("usr/lib/deep/c", b"top"))
        )
    )
    assert (os.readlink(root / "lib"), os.readlink(root / "lib64")) == ("usr/lib", "/lib")
    assert list_paths(root / "usr/lib") == ["a", "a2", "b", "b2", "deep", "deep/c"]
    assert (root / "usr/lib/deep/c").read_text() == "top"
    assert (root / "usr/lib/b").samefile(root / "usr/lib/b2")
    assert get_mode_and_owner(root / "usr") == (0o711, 0, 0)
    assert not (root / "opt").is_symlink()


async def test_hard_links_reach_files_of_lower_layers(harness, fake_registry):
    lower = build_archive(
        build_directory("d", 0o750), build_entry("d/f", b"data", mode=0o4755, uid=3)
    )
    await harness.pull_image(base := fake_registry.push_image("base", lower))
    shared = (await harness.images.activate_lease(harness.images.acquire_lease(base, "")))[
        0
    ] / "d/f"
    before = shared.stat()
    upper = build_archive(
        build_hard_link("l", "d/f"), build_hard_link("no/entry/m", "l"), build_entry("own", b"own")
    )
    top = build_archive(
        build_entry("n", b"n"), build_hard_link("un/listed", "n"), build_hard_link("far", "l")
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", lower, upper, top))
    assert [(root / name).read_text() for name in ("l", "no/entry/m", "far")] == ["data"] * 3
    assert (root / "un/listed").read_text() == "n"
    assert (root / "d/f").samefile(root / "no/entry/m")
    assert (get_mode_and_owner(root / "l"), get_mode_and_owner(root / "d")) == (
        (0o4755, 3, 0),
        (0o750, 0, 0),
    )
    assert (shared.stat().st_nlink, shared.stat().st_ctime_ns) == (1, before.st_ctime_ns)


async def test_hard_link_keeps_the_data_of_its_deleted_target(harness, fake_registry):
    upper = build_archive(build_hard_link("new", "old"), build_entry(".wh.old"))
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", build_archive(build_entry("old", b"data")), upper)
    )
    assert (list_paths(root), (root / "new").read_text()) == (["new"], "data")


@pytest.mark.slow
async def test_fixup_layer_reaches_the_maximum_depth(harness, fake_registry):
    deep = "/".join("d" * 399)
    lower = build_archive(
        *(build_directory(deep[:offset], 0o711) for offset in range(1, len(deep) + 1, 2))
    )
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", lower, build_archive(build_entry(f"{deep}/f")))
    )
    assert get_mode_and_owner(root / deep) == (0o711, 0, 0)


@pytest.mark.parametrize(
    "target",
    ["link", "file", "file/d", "d/" * 2000, "d" * 300],
    ids=["loop", "file", "below a file", "too deep", "name too long"],
)
async def test_implicit_directory_replaces_a_symlink_to_a_non_directory(
    harness, fake_registry, target
):
    lower = build_archive(build_symlink("link", target), build_entry("file", b"data"))
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", lower, build_archive(build_entry("link/new")))
    )
    assert list_paths(root) == ["file", "link", "link/new"]
    assert (root / "file").read_text() == "data"


async def test_decompression_bomb_is_rejected(harness, fake_registry):
    harness.apply_config("pull.max_layer_bytes = 1_000_000")
    bomb = fake_registry.push_image("x", build_archive(build_entry("zeros", bytes(9 << 20))))
    assert "size limit is 1000000" in str(await harness.assert_pull_fails(bomb))


async def test_later_entries_replace_earlier_ones(harness, fake_registry):
    layer = build_archive(
        *(build_entry("a/inner"), build_entry("a", b"file")),
        *(build_entry("b"), build_directory("b"), build_symlink("c", "a"), build_entry("c", b"c")),
        *(
            build_directory("d", 0o700, uid=5),
            build_entry("d/f"),
            build_directory("d"),
            build_hard_link("d/f", "d/f"),
        ),
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    assert list_paths(root) == ["a", "b", "c", "d", "d/f"]
    assert ((root / "a").read_text(), get_mode_and_owner(root / "d")) == ("file", (0o755, 0, 0))


async def test_xattrs_are_kept_except_overlayfs_and_foreign_ones(harness, fake_registry):
    foreign_xattrs = {"com.apple.provenance": b"x", "user.kept": b"\xff\0"}
    overlay_xattrs = {"trusted.overlay.opaque": b"y", "user.overlay.opaque": b"y"}
    upper = build_archive(
        build_entry(
            "ping", b"x", uid=5, mode=0o755, xattrs={"security.capability": NET_RAW_CAPABILITY}
        ),
        build_entry("mac", xattrs=foreign_xattrs),
        build_directory("d", xattrs=overlay_xattrs),
    )
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", build_archive(build_entry("d/below")), upper)
    )
    assert os.getxattr(root / "ping", "security.capability") == NET_RAW_CAPABILITY
    assert os.listxattr(root / "mac") == ["user.kept"]
    assert os.getxattr(root / "mac", "user.kept") == b"\xff\0"
    assert (list_paths(root / "d"), os.listxattr(root / "d")) == (["below"], [])


async def test_image_with_150_layers_is_mounted(harness, fake_registry):
    layers = [build_archive(build_entry(f"d/{index}")) for index in range(150)]
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", build_archive(build_directory("d", 0o700)), *layers)
    )
    assert (len(os.listdir(root / "d")), get_mode_and_owner(root / "d")) == (150, (0o700, 0, 0))


@pytest.mark.parametrize(
    "options",
    [["--format=gnu"], *(["--format=pax", f"--sparse-version={v}"] for v in ("0.0", "0.1", "1.0"))],
)
async def test_sparse_files_stay_sparse(harness, fake_registry, tmp_path, options):
    offsets = [index << 24 for index in range(1, 40)]
    with (tmp_path / "holes").open("wb") as file:
        for offset in offsets:
            os.pwrite(file.fileno(), b"%d" % offset, offset)
        file.truncate(1 << 30)
    (tmp_path / "after").write_text("after")
    command = ["tar", "-C", tmp_path, "--sparse", *options, "-c", "holes", "after"]
    layer = await asyncio.to_thread(subprocess.check_output, command)
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    status = (root / "holes").stat()
    assert status.st_size == 1 << 30
    assert status.st_blocks * 512 < 1 << 20
    with (root / "holes").open("rb") as file:
        assert all(
            os.pread(file.fileno(), 12, offset).rstrip(b"\0") == b"%d" % offset
            for offset in offsets
        )
    assert (root / "after").read_text() == "after"


async def test_zeros_become_a_hole(harness, fake_registry):
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", build_archive(build_entry("zeros", bytes(64 << 20))))
    )
    assert (root / "zeros").stat().st_size == 64 << 20
    assert (root / "zeros").stat().st_blocks * 512 < 1 << 20


def compress_in_chunks(tar, compress):
    return b"".join(compress(tar[offset : offset + 3000]) for offset in range(0, len(tar), 3000))


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
ENCODINGS = {
    "plain": lambda tar: tar,
    "xz streams": lambda tar: compress_in_chunks(
        tar, lambda chunk: lzma.compress(chunk, preset=0) + bytes(4)
    ),
    "bzip2 streams": lambda tar: compress_in_chunks(tar, bz2.compress),
    "gzip members": lambda tar: compress_in_chunks(tar, gzip.compress) + gzip.compress(b""),
    "zstd frames": lambda tar: (
        SKIPPABLE_FRAME
        + compress_in_chunks(tar, lambda chunk: zstd.compress(chunk) + SKIPPABLE_FRAME)
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_blobs_are_decoded_to_their_end(harness, fake_registry, encoding):
    harness.apply_config("pull.buffer_kib = 16")
    files = {f"f{index}": os.urandom(index * 999) for index in range(30)}
    tar = build_archive(*(build_entry(name, data) for name, data in files.items()))
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", tar, compress=ENCODINGS[encoding])
    )
    assert {path.name: path.read_bytes() for path in root.iterdir()} == files


async def test_links_cannot_redirect_writes_outside_the_layer(harness, fake_registry, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("host")
    before = outside.stat(), (outside / "file").stat()
    links = build_symlink("abs", outside), build_symlink("up", "../" * 30 + str(outside))
    writes = build_entry("abs/a"), build_entry("up/b"), build_entry("abs/.wh.file")
    replaced = (
        build_symlink("s", outside / "file"),
        build_entry("s", b"own"),
        build_entry(f"{outside}/c"),
    )
    for layers in (
        [build_archive(*links, *writes, *replaced)],
        [build_archive(*links), build_archive(*writes, *replaced)],
    ):
        root = await harness.pull_and_mount(fake_registry.push_image("x", *layers))
        assert list_paths(root / outside.relative_to("/")) == ["a", "b", "c"]
    assert (outside.stat(), (outside / "file").stat()) == before
    escaping_layer = build_archive(
        build_symlink("abs", outside), build_hard_link("link", "abs/file")
    )
    assert "no layer has a file" in str(
        await harness.assert_pull_fails(fake_registry.push_image("escaping_layer", escaping_layer))
    )


BAD_ARCHIVES = {
    "link to parent": (build_archive(build_hard_link("a", "../../../../state.db")), "no layer has"),
    "whiteout of parent": (build_archive(build_entry(".wh...")), "outside its directory"),
    "loop": (build_archive(build_symlink("a", "a"), build_entry("a/x")), "too many levels"),
    "file as directory": (build_archive(build_entry("a"), build_entry("a/x")), "Not a directory"),
    "deep": (build_archive(build_entry("d/" * 500 + "x")), "nested"),
    "huge header": (build_archive(build_entry("a", xattrs={"user.a": bytes(2 << 20)})), "limit"),
    "unknown type": (build_archive(build_entry("a", entry_type=b"M")), "unknown entry type"),
    "link to root": (build_archive(build_hard_link("a", "/")), "root directory"),
    "truncated": (build_archive(build_entry("a", bytes(5000)))[:2000], "truncated"),
    "text": (b"not an archive\n" * 99, "tar archive"),
}


@pytest.mark.parametrize("case", BAD_ARCHIVES)
async def test_bad_archive_is_rejected(harness, fake_registry, case):
    tar, expected_message = BAD_ARCHIVES[case]
    message = str(
        await harness.assert_pull_fails(
            fake_registry.push_image("x", build_archive(build_entry("good")), tar)
        )
    )
    assert expected_message in message
    assert fake_registry.layers[1]["digest"] in message


async def test_wrong_diff_id_and_truncated_gzip_are_rejected(harness, fake_registry):
    tar = build_archive(build_entry("a", os.urandom(9000)))
    mismatched_image = fake_registry.add_image(
        "x", [fake_registry.add_blob("x", gzip.compress(tar))], [compute_digest(b"other")]
    )
    assert "diff ID mismatch" in str(await harness.assert_pull_fails(mismatched_image))
    truncated_image = fake_registry.push_image(
        "y", tar, compress=lambda tar: gzip.compress(tar)[:-4]
    )
    assert "truncated" in str(await harness.assert_pull_fails(truncated_image))


async def test_artifact_blobs_become_files_or_are_extracted(harness, fake_registry):
    def push_artifact(repository, *layers):
        empty = fake_registry.add_blob(repository, b"{}", "application/vnd.oci.empty.v1+json")
        fake_registry.add_manifest(
            repository, {"artifactType": "x/model", "config": empty, "layers": layers}
        )
        return f"{fake_registry.address}/{repository}:latest"

    def add_titled_blob(repository, title):
        annotations = {"org.opencontainers.image.title": title}
        return fake_registry.add_blob(
            repository, gzip.compress(b"w", mtime=0), "x/y", annotations=annotations
        )

    archive_blob = fake_registry.add_blob(
        "a", gzip.compress(build_archive(build_entry("docs/readme", b"r")))
    )
    root = await harness.pull_and_mount(
        push_artifact("a", add_titled_blob("a", "m/weights.gz"), archive_blob)
    )
    assert list_paths(root) == ["docs", "docs/readme", "m", "m/weights.gz"]
    assert gzip.decompress((root / "m/weights.gz").read_bytes()) == b"w"
    assert list_paths(
        await harness.pull_and_mount(push_artifact("b", add_titled_blob("b", "other")))
    ) == ["other"]
    assert len(await harness.list_images()) == 2
    assert list_paths(
        await harness.pull_and_mount(push_artifact("c", add_titled_blob("c", "../x")))
    ) == ["x"]


async def test_workers_keep_only_the_capabilities_for_files(harness, fake_registry):
    harness.apply_config("pull.idle_seconds = 60")
    await harness.pull_image(fake_registry.push_image("x", build_archive(build_entry("a"))))
    status = read_worker_status(harness)
    assert int(status["CapPrm"], 16) & ~RETAINED_CAPABILITIES == 0
    assert int(status["NoNewPrivs"]) == 1


@pytest.mark.parametrize(
    ("upper", "expected_paths"),
    [
        ([".wh.a", "a/.wh.b", "a/b/.wh.old"], []),
        (["a/b/.wh.old", "a/.wh.c", ".wh.a"], []),
        (["a", "a/b/.wh.old"], ["a"]),
        (["a/b/.wh.old", "a/b/new", ".wh.a"], ["a", "a/b", "a/b/new"]),
    ],
)
async def test_whiteouts_inside_a_deleted_directory_do_not_recreate_it(
    harness, fake_registry, upper, expected_paths
):
    lower = build_archive(
        build_directory("a"), build_directory("a/b"), build_entry("a/b/old"), build_entry("a/c")
    )
    root = await harness.pull_and_mount(
        fake_registry.push_image("x", lower, build_archive(*map(build_entry, upper)))
    )
    assert list_paths(root) == expected_paths


async def test_parent_components_stop_at_the_layer_root(harness, fake_registry):
    layer = build_archive(
        build_entry("./../external/f", b"data"),
        build_entry("a/../../../../escaped"),
        build_hard_link("../link", "../../external/f"),
        build_entry("./" * 3000 + "long"),
        build_entry(".", entry_type=tarfile.SYMTYPE, linkname="/"),
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    assert list_paths(root) == ["escaped", "external", "external/f", "link", "long"]
    assert (root / "link").read_text() == "data"
    assert {path.parent.name for path in harness.root.rglob("escaped")} == {"fs"}


async def test_last_hard_link_header_sets_the_inode_attributes(harness, fake_registry, tmp_path):
    (host_file := tmp_path / "host").touch(0o600)
    layer = build_archive(
        build_entry("file", mode=0o600),
        build_entry("link", entry_type=tarfile.LNKTYPE, linkname="file", mode=0o4755, uid=3, gid=4),
        build_symlink("symlink", host_file),
        build_entry("other", entry_type=tarfile.LNKTYPE, linkname="symlink", mode=0o777, uid=5),
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    assert get_mode_and_owner(root / "file") == (0o4755, 3, 4)
    assert get_mode_and_owner(root / "symlink") == (0o777, 5, 0)
    assert get_mode_and_owner(host_file) == (0o600, 0, 0)


async def test_out_of_range_numbers_are_converted_as_in_go(harness, fake_registry):
    layer = build_archive(
        build_entry("wrapped", uid=(1 << 40) + 7, gid=2**32 - 1, mtime=1 << 62),
        build_entry("negative", uid=-2, mtime=-5),
    )
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    assert get_mode_and_owner(root / "wrapped") == (0o644, 7, 0)
    assert get_mode_and_owner(root / "negative") == (0o644, 2**32 - 2, 0)
    assert [path.stat().st_mtime for path in root.iterdir()] == [0, 0]


async def test_explicit_directory_may_have_the_implicit_mtime(harness, fake_registry):
    lower = build_archive(build_directory("d", 0o777))
    upper = build_archive(build_directory("d", 0o700, mtime=86_399), build_entry("implicit/f"))
    root = await harness.pull_and_mount(fake_registry.push_image("x", lower, upper))
    assert get_mode_and_owner(root / "d") == (0o700, 0, 0)


async def test_directory_that_replaces_a_file_merges_with_lower_layers(harness, fake_registry):
    lower = build_archive(build_entry("d/old"))
    upper = build_archive(build_entry("d"), build_directory("d"))
    root = await harness.pull_and_mount(fake_registry.push_image("x", lower, upper))
    assert list_paths(root) == ["d", "d/old"]


async def test_global_header_creates_only_its_parent_directory(harness, fake_registry):
    layer = build_pax_header({"uid": "9"}, b"g", "tmp/GlobalHead.1") + build_member("f")
    root = await harness.pull_and_mount(fake_registry.push_image("x", layer))
    assert list_paths(root) == ["f", "tmp"]
    assert get_mode_and_owner(root / "f") == (0o644, 0, 0)


async def test_hard_link_to_a_whiteout_is_a_whiteout(harness, fake_registry):
    lower = build_archive(build_entry("a"), build_entry("b"), build_entry("c"))
    upper = build_archive(build_entry(".wh.a"), build_hard_link("b", "a"))
    root = await harness.pull_and_mount(fake_registry.push_image("x", lower, upper))
    assert list_paths(root) == ["c"]
