"""Pulling, identifying and removing images."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from testing.images import HardLink, Symlink, build_busybox_layer, build_layer


@pytest.fixture
def name(request):
    """A repository for this test alone."""
    return request.node.originalname.replace("_", "-")


@pytest.fixture
def image(registry, name):
    return registry.push_image(name, [build_busybox_layer(), build_layer({"name": name})])


def get_image_status(cri, image):
    response = cri.ImageStatus(image={"image": image})
    return response.image if response.HasField("image") else None


def test_status_by_tag_digest_and_id(cri, registry, name):
    manifest = registry.push_image_manifest(f"{name}:1", [build_layer({"name": name})])
    tag = f"{registry.address}/{name}:1"
    digest = f"{registry.address}/{name}@{manifest['digest']}"
    cri.pull_image(tag)
    image_status = get_image_status(cri, tag)
    assert (image_status.repo_tags, image_status.repo_digests) == ([tag], [digest])
    assert image_status.size > 0
    for alias in (digest, image_status.id, image_status.id.removeprefix("sha256:")):
        assert get_image_status(cri, alias).id == image_status.id
    assert [entry.id for entry in cri.ListImages().images].count(image_status.id) == 1


def test_image_id_is_consistent_across_rpcs(cri, pod, image):
    image_id = cri.pull_image(image)
    container = cri.create_container(pod, image={"image": image_id, "user_specified_image": image})
    (listed,) = cri.ListContainers(filter={"id": container}).containers
    assert (
        get_image_status(cri, image).id
        == cri.get_container_status(container).image_id
        == listed.image_id
        == image_id
    )
    assert (
        cri.get_container_status(container).image_ref in get_image_status(cri, image).repo_digests
    )


def test_missing_tag_means_latest(cri, image):
    cri.pull_image(image.removesuffix(":latest"))
    assert get_image_status(cri, image).repo_tags == [image]


def test_pull_by_digest_adds_no_tag(cri, registry, name):
    manifest = registry.push_image_manifest(name, [build_layer({"name": name})])
    cri.pull_image(reference := f"{registry.address}/{name}@{manifest['digest']}")
    image_status = get_image_status(cri, reference)
    assert (image_status.repo_tags, image_status.repo_digests) == ([], [reference])


def test_absent_image_has_an_empty_status(cri, image):
    assert get_image_status(cri, image) is None


def test_index_resolves_to_native_platform(cri, pod, registry, name):
    foreign = registry.push_image_manifest(
        f"{name}:a", [build_layer({"name": "foreign"})], architecture="s390x"
    )
    native = registry.push_image_manifest(
        f"{name}:b", [build_busybox_layer(), build_layer({"name": "native"})]
    )
    index = registry.push_index(name, [foreign, native])
    cri.pull_image(image := f"{registry.address}/{name}")
    assert cri.run_and_get_output(pod, "cat /name", image=image) == "native"
    assert f"{image}@{index['digest']}" in get_image_status(cri, image).repo_digests


def test_zstd_layers(cri, pod, registry, name):
    cri.pull_image(
        image := registry.push_image(
            name, [build_busybox_layer(), build_layer({"a": "zstd"})], compression="zstd"
        )
    )
    assert cri.run_and_get_output(pod, "cat /a", image=image) == "zstd"


def test_upper_layer_overwrites_and_whiteouts(cri, pod, registry, name):
    lower = build_layer({"d/gone": "", "d/kept": "old", "d/opaque/hidden": ""})
    upper = {
        "d/.wh.gone": "",
        "d/kept": "new",
        "d/hard": HardLink("d/kept"),
        "d/soft": Symlink("kept"),
        "d/opaque/.wh..wh..opq": "",
        "d/opaque/shown": "",
    }
    cri.pull_image(
        image := registry.push_image(name, [build_busybox_layer(), lower, build_layer(upper)])
    )
    output = cri.run_and_get_output(
        pod, "cd /d; find * | sort; cat kept hard soft", image=image
    ).split()
    assert output == ["hard", "kept", "opaque", "opaque/shown", "soft", "newnewnew"]


def test_image_with_100_layers_runs(cri, pod, registry, name):
    layers = [build_layer({f"d/{number}": ""}) for number in range(99)]
    cri.pull_image(image := registry.push_image(name, [build_busybox_layer(), *layers]))
    assert len(cri.run_and_get_output(pod, "ls /d", image=image).split()) == 99


@pytest.mark.parametrize(
    ("user", "uid", "username"),
    [("1002", 1002, ""), ("0:5", 0, ""), ("www-data:33", None, "www-data")],
)
def test_status_reports_image_user(cri, registry, name, user, uid, username):
    cri.pull_image(image := registry.push_image(name, [build_busybox_layer()], User=user))
    image_status = get_image_status(cri, image)
    assert (
        image_status.uid.value if image_status.HasField("uid") else None,
        image_status.username,
    ) == (uid, username)


def test_pull_follows_a_moved_tag(cri, pod, registry, name, image):
    cri.pull_image(image)
    old_id = get_image_status(cri, image).id
    cri.pull_image(
        registry.push_image(name, [build_busybox_layer(), build_layer({"name": "moved"})])
    )
    assert cri.run_and_get_output(pod, "cat /name", image=image) == "moved"
    assert image not in get_image_status(cri, old_id).repo_tags


def test_removal_by_id_removes_all_tags(cri, registry, name):
    tags = [registry.push_image(f"{name}:{tag}", [build_layer({"name": name})]) for tag in "ab"]
    for tag in tags:
        cri.pull_image(tag)
    assert sorted(get_image_status(cri, tags[0]).repo_tags) == tags
    cri.RemoveImage(image={"image": get_image_status(cri, tags[0]).id})
    assert [get_image_status(cri, tag) for tag in tags] == [None, None]


def test_removal_keeps_shared_layers(cri, pod, image):
    cri.pull_image(image)
    cri.RemoveImage(image={"image": image})
    assert cri.run_and_get_output(pod, "echo whole") == "whole\n"


@pytest.mark.beyond_peers  # CRI-O rejects the removal
def test_container_outlives_its_image(cri, pod, name, image):
    cri.pull_image(image)
    container = cri.start_container(pod, image=image)
    before = cri.get_container_status(container)
    cri.RemoveImage(image={"image": image})
    assert cri.exec_shell(container, "cat /name") == name
    assert cri.get_container_status(container).image_id == before.image_id
    assert cri.get_container_status(container).image.image


def test_concurrent_pulls_and_removals_all_succeed(cri, image):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(cri.pull_image, [image] * 4))) == 1
        list(pool.map(lambda _: cri.RemoveImage(image={"image": image}), range(4)))
    assert get_image_status(cri, image) is None


def test_corrupt_layer_is_rejected(cri, registry, name, assert_rejected):
    before = set(registry.storage_directory.rglob("data"))
    image = registry.push_image(name, [build_layer({"name": name})])
    new_blobs = set(registry.storage_directory.rglob("data")) - before
    (blob,) = (path for path in new_blobs if path.read_bytes().startswith(b"\x1f\x8b"))
    data = blob.read_bytes()
    blob.write_bytes(data[:4] + b"\1" + data[5:])  # the time stamp, so still a valid archive
    with assert_rejected(StatusCode.UNKNOWN):
        cri.pull_image(image)
    assert get_image_status(cri, image) is None
