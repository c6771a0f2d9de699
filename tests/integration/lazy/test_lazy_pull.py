"""Lazy pulls through a daemon: the start, the completion, trust and the fallbacks."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import pytest

from cri_shim.api import containerd_content_pb2 as content_api
from cri_shim.api import cri_pb2 as api
from cri_shim.api.containerd_content_pb2_grpc import ContentStub
from cri_shim.snapshots.read_ahead import READ_AHEAD_KIB, list_backing_devices
from testing import chunked_layers, images
from testing.node import wait_until
from testing.processes import kill_processes
from tests.integration.lazy.lazy_images import (
    FILE_BYTES,
    LazyImage,
    assert_reader_finishes,
    get_base_layer,
    list_fetcher_pids,
    list_pulls,
    read_checksum,
    start_blocked_reader,
    wait_for_completion,
)


def list_span_files(daemon):
    return list(daemon.root.glob("images/layers/*/spans/*"))


@pytest.mark.parametrize(
    "layer_format",
    [chunked_layers.ZSTD_CHUNKED, pytest.param(chunked_layers.ESTARGZ, marks=pytest.mark.slow)],
)
def test_container_starts_before_the_download_ends(lazy_daemon, proxy, layer_format):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy, layer_format)
    image.withhold_file("third")
    cri.pull_image(image.name)
    assert (
        sum(path.stat().st_blocks * 512 for path in list_span_files(lazy_daemon)) > 3 * FILE_BYTES
    )
    assert cri.ImageStatus(image={"image": image.name}).image.size > 3 * FILE_BYTES
    assert read_checksum(cri, image, "first") == image.format_checksum("first")
    (pull,) = list_pulls(cri)
    assert (pull.image, pull.stage) == (image.name, "background")
    assert pull.bytes < pull.total_bytes == len(image.layer.blob)

    container = start_blocked_reader(cri, image, "third")
    image.release_files()
    assert_reader_finishes(cri, container, image, "third")
    wait_for_completion(cri)
    request_count = len(proxy.blob_requests)
    assert read_checksum(cri, image, "second") == image.format_checksum("second")
    assert len(proxy.blob_requests) == request_count
    assert not [x for x in proxy.blob_requests if x.end - x.start == len(image.layer.blob)]


def test_reader_waits_through_kills_and_an_expired_token(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    image.withhold_file("second")
    proxy.password = "lazy-secret"
    cri.pull_image(image.name, auth={"username": "user", "password": proxy.password})
    container = start_blocked_reader(cri, image, "second")
    for _ in range(2):  # The kernel would repeat a failed read only once.
        (pid,) = wait_until(list_fetcher_pids)
        request_count = len(proxy.blob_requests)
        kill_processes([pid])
        wait_until(lambda: len(proxy.blob_requests) > request_count + 1)  # noqa: B023
    lazy_daemon.kill()
    helpers = lazy_daemon.list_helper_processes()
    kill_processes([x.pid for x in helpers if "keeper.server" in x.command] + list_fetcher_pids())
    for directory in (lazy_daemon.root, lazy_daemon.state):
        exclusions = ["--exclude-dir=*fs", "--exclude-dir=spans"]  # A read of these would wait.
        command = ["grep", "-rl", "-Dskip", *exclusions, proxy.password, directory]
        assert subprocess.run(command, capture_output=True).stdout == b""
    proxy.tokens.clear()
    lazy_daemon.start()
    image.release_files()
    assert_reader_finishes(cri, container, image, "second")
    wait_for_completion(cri)


@pytest.mark.slow
def test_fetcher_completes_the_image_without_a_daemon(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    image.withhold_file("second")
    image_id = cri.pull_image(image.name)
    container = start_blocked_reader(cri, image, "second")
    lazy_daemon.stop()
    image.release_files()
    wait_until(lambda: not list_fetcher_pids(), "the fetcher to finish")
    lazy_daemon.start()
    assert_reader_finishes(cri, container, image, "second")
    assert cri.ImageStatus(image={"image": image.name}).image.id == image_id
    assert not list_pulls(cri)


def test_corrupt_chunk_is_never_stored(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    proxy.corrupt_ranges[image.blob_digest] = image.locate_file("first")
    cri.pull_image(image.name)
    container = start_blocked_reader(cri, image, "first")
    wait_until(lambda: "the table of contents has sha256" in list_pulls(cri)[0].last_error)
    (span,) = lazy_daemon.root.glob("images/layers/*/spans/1")
    assert span.stat().st_size == 0
    proxy.corrupt_ranges.clear()
    assert_reader_finishes(cri, container, image, "first")


def test_toc_that_contradicts_the_archive_removes_the_image(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy, edit_toc=lambda entries: entries[0].update(mode=0o4755))
    image.withhold_file("third")
    lazy_id = cri.pull_image(image.name)
    pod = cri.run_host_network_pod()
    running = cri.start_container(pod, image=image.name)
    cri.create_container(pod, image=image.name)
    image.release_files()
    assert cri.wait_for_exit(running).exit_code == 128 + signal.SIGKILL
    wait_for_completion(cri)
    assert not cri.ImageStatus(image={"image": lazy_id}).image.id
    assert not cri.ListContainers(filter={"state": {"state": api.CONTAINER_CREATED}}).containers
    assert "differs from the TOC's entry 'first'" in lazy_daemon.log

    assert cri.pull_image(image.name) != lazy_id
    assert cri.run_and_get_output(pod, "stat -c %a /first", image=image.name) == "644\n"


@pytest.mark.slow
def test_toc_with_a_wrong_offset_is_rejected_and_then_extracted(lazy_daemon, proxy):
    def move_chunk(entries):
        entries[3]["offset"] += 7

    cri = lazy_daemon.cri
    image = LazyImage.push(proxy, edit_toc=move_chunk)
    lazy_id = cri.pull_image(image.name)
    wait_for_completion(cri)
    assert not cri.ImageStatus(image={"image": lazy_id}).image.id
    assert cri.pull_image(image.name) != lazy_id
    assert read_checksum(cri, image, "first") == image.format_checksum("first")


@pytest.mark.slow
def test_layer_is_shared_by_diff_id_only_once_verified(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    plain_layer = chunked_layers.compress_layer(images.build_layer(image.files), level=0)
    chunked_layers.push_layers(proxy.registry, "plain", [get_base_layer(), plain_layer])
    plain_name = f"{proxy.address}/plain"

    def count_extracted_copies():
        files = lazy_daemon.root.glob("images/layers/*/fs/first")
        return sum(not os.path.ismount(file.parent) for file in files)

    image.withhold_file("third")
    lazy_id = cri.pull_image(image.name)
    assert cri.pull_image(plain_name) != lazy_id  # although the configs are equal
    assert count_extracted_copies() == 1
    cri.RemoveImage(image={"image": plain_name})
    image.release_files()
    wait_for_completion(cri)
    wait_until(lambda: not count_extracted_copies())
    cri.pull_image(plain_name)
    assert count_extracted_copies() == 0
    cri.RemoveImage(image={"image": lazy_id})
    output = cri.run_and_get_output(
        cri.run_host_network_pod(), "sha256sum /third", image=plain_name
    )
    assert output == image.format_checksum("third")


def test_content_api_serves_the_config_that_the_manifest_names(lazy_daemon, proxy):
    image = LazyImage.push(proxy)
    image_id = lazy_daemon.cri.pull_image(image.name)
    stub = ContentStub(lazy_daemon.cri.channel)

    def read_content(digest):
        return b"".join(x.data for x in stub.Read(content_api.ReadContentRequest(digest=digest)))

    config_digest = json.loads(read_content(image.manifest["digest"]))["config"]["digest"]
    assert images.compute_digest(read_content(config_digest)) == config_digest != image_id


@pytest.mark.slow  # It needs a host on which nothing else mounts EROFS at that instant.
def test_only_a_complete_layer_has_the_larger_read_ahead(lazy_daemon, proxy):
    image = LazyImage.push(proxy)
    image.withhold_file("third")
    previous_devices = list_backing_devices()
    lazy_daemon.cri.pull_image(image.name)
    devices = list_backing_devices() - previous_devices

    def read_settings():
        for device in devices:
            with suppress(OSError):
                yield int((device / "read_ahead_kb").read_text())

    assert min(read_settings()) < READ_AHEAD_KIB
    image.release_files()
    wait_for_completion(lazy_daemon.cri)
    assert READ_AHEAD_KIB in read_settings()


def test_remove_image_stops_the_download(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    image.withhold_file("first")
    cri.pull_image(image.name)
    wait_until(list_fetcher_pids)
    cri.RemoveImage(image={"image": image.name})
    wait_for_completion(cri)
    wait_until(lambda: not os.listdir(lazy_daemon.root / "images/layers"))
    wait_until(lambda: not (lazy_daemon.state / "span-fetcher").exists())


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        pytest.param("no ranges", "does not support range requests", marks=pytest.mark.slow),
        pytest.param("no TOC", "has no table of contents", marks=pytest.mark.slow),
        pytest.param("overlap", "overlaps the previous one", marks=pytest.mark.slow),
        ("wrong digest", "digest mismatch"),
    ],
)
def test_unusable_toc_falls_back_to_extraction(lazy_daemon, proxy, fault, expected_reason):
    cri = lazy_daemon.cri
    offset = {"offset": 1} if fault == "overlap" else {}
    image = LazyImage.push(proxy, edit_toc=lambda entries: entries[-1].update(offset))
    proxy.supports_ranges = fault != "no ranges"
    if fault in ("no TOC", "wrong digest"):
        annotations = {
            key: images.compute_digest(b"") if key.endswith("checksum") else value
            for key, value in image.layer.annotations.items()
            if fault == "wrong digest"
        }
        layers = [get_base_layer(), image.layer._replace(annotations=annotations)]
        chunked_layers.push_layers(proxy.registry, image.repository, layers)
    log_offset = len(lazy_daemon.log)
    cri.pull_image(image.name)
    assert not list_span_files(lazy_daemon)
    assert read_checksum(cri, image, "third") == image.format_checksum("third")
    assert expected_reason in lazy_daemon.log[log_offset:]


def test_lazy_layer_as_a_volume_in_a_user_namespace(lazy_daemon, proxy):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy, extra_files={"bin/.wh.vi": "", "link": images.HardLink("bin/ls")})
    image.withhold_file("third")
    cri.pull_image(image.name)
    mapping = [{"host_id": 100_000, "container_id": 0, "length": 65536}]
    options = {"userns_options": {"mode": api.POD, "uids": mapping, "gids": mapping}}
    pod = cri.run_default_pod(linux={"security_context": {"namespace_options": options}})
    mounts = [{"container_path": "/volume", "image": {"image": image.name}, "readonly": True}]
    script = (
        "cmp /first /volume/first && cmp /link /bin/ls && ! ls /bin/vi /volume/bin/vi 2>/dev/null"
        " && echo more >>/second && stat -c '%u %s' /first /second"
        " && stat -c %d / /first /second /bin/ls | uniq | wc -l"
    )
    output = cri.run_and_get_output(pod, script, image=image.name, mounts=mounts)
    assert output == f"0 {FILE_BYTES}\n0 {FILE_BYTES + 5}\n1\n"


@pytest.mark.slow
def test_recorded_prefetch_list_is_fetched_before_any_read(lazy_daemon, proxy, run_cli):
    cri = lazy_daemon.cri
    image = LazyImage.push(proxy)
    cri.pull_image(image.name)
    read_checksum(cri, image, "third")
    prefetch_list = run_cli("prefetch-list", "--socket", lazy_daemon.socket, image.name)
    assert json.loads(prefetch_list) == {"files": {"/third": [[0, FILE_BYTES]]}}

    other = LazyImage.push(proxy)
    chunked_layers.attach_prefetch_list(
        proxy.registry, other.repository, other.manifest, prefetch_list.encode()
    )
    other.withhold_file("first")  # The background download goes in order, and stops here.
    cri.pull_image(other.name)

    def has_requested_only_third():
        requests = [x for x in proxy.blob_requests if x.digest == other.blob_digest]
        return any(
            x.start > FILE_BYTES and other.locate_file("third")[0] in range(*x[1:])
            for x in requests
        )

    wait_until(has_requested_only_third, "a request for the listed file")


@pytest.mark.slow
def test_files_before_the_landmark_are_fetched_before_any_read(lazy_daemon, proxy):
    files = {
        "hot": os.urandom(FILE_BYTES),
        ".prefetch.landmark": b"\x0f",
        "cold": os.urandom(5 << 20),
    }
    layer = chunked_layers.convert_layer(images.build_layer(files), chunked_layers.ESTARGZ)
    chunked_layers.push_layers(proxy.registry, "landmark", [layer])
    lazy_daemon.cri.pull_image(f"{proxy.address}/landmark")
    wait_for_completion(lazy_daemon.cri)
    digest = images.compute_digest(layer.blob)
    _, first_request, *_ = (x for x in proxy.blob_requests if x.digest == digest)
    assert first_request.start < 1000
    assert FILE_BYTES < first_request.end < FILE_BYTES + (1 << 20)
