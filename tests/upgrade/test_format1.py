"""Records of format 1 open whole.

Commit b3abb29 wrote format1_*.json: the rows of its state.db and its keeper's record files, with
bytes as {"$base64": ...}. Never regenerate or edit them. If a test here fails after a rename, pin
the stored name.
"""

import base64
import json
import marshal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack

from cri_shim.keeper.protocol import ContainerProcessState

DIRECTORY = Path(__file__).parent


def load_fixture(network):
    def decode_bytes(fields):
        return base64.b64decode(fields["$base64"]) if "$base64" in fields else fields

    return json.loads((DIRECTORY / f"format1_{network}.json").read_text(), object_hook=decode_bytes)


def get_values(fixture, record_type):
    return [row["value"] for row in fixture["rows"] if row["kind"] == record_type]


def write_fixture(fixture, daemon):
    daemon.root.mkdir()
    with closing(sqlite3.connect(daemon.root / "state.db")) as database, database:
        database.executescript(f"{fixture['schema']}; PRAGMA user_version = 1")
        rows = [(row["kind"], row["key"], msgpack.encode(row["value"])) for row in fixture["rows"]]
        database.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
    for _, directory, *_ in get_values(fixture, "layer"):
        (daemon.root / "images/layers" / directory / "fs").mkdir(parents=True)
    for container in get_values(fixture, "container"):
        (daemon.root / "containers" / container["id"]).mkdir(parents=True)
    for record in fixture["keeper_records"]:
        (directory := daemon.state / "keeper/containers" / record["id"]).mkdir(parents=True)
        (directory / "record").write_bytes(marshal.dumps(record, 4))
        (daemon.state / "keeper/lock").touch()


def omit_new_fields(loaded, stored):
    """`loaded` without the keys and trailing array elements that later releases have added."""
    if isinstance(stored, dict) and isinstance(loaded, dict):
        return {key: omit_new_fields(loaded[key], stored[key]) for key in stored if key in loaded}
    if isinstance(stored, list) and isinstance(loaded, list):
        return list(map(omit_new_fields, loaded, stored, strict=False))
    return loaded


@pytest.fixture
def start_on_fixture(daemon):
    def start_daemon(network, **settings):
        fixture = load_fixture(network)
        shim = daemon(network=network, start=False, **settings)
        write_fixture(fixture, shim)
        return fixture, shim.start().cri

    return start_daemon


@pytest.mark.parametrize("network", ["bridge", "cni"])
def test_every_stored_field_is_loaded_with_its_value(start_on_fixture, network, tmp_path):
    trace_path = tmp_path / "trace"
    environment = {"PYTHONPATH": str(DIRECTORY / "decode_trace"), "DECODE_TRACE": str(trace_path)}
    fixture, cri = start_on_fixture(network, env=environment)
    for image in get_values(fixture, "image"):  # an image's config is read on request
        cri.ImageStatus(image={"image": image["id"]}, verbose=True)
    trace = dict(map(bytes.fromhex, line.split()) for line in trace_path.read_text().splitlines())
    for row in fixture["rows"]:
        data = msgpack.encode(row["value"])
        assert data in trace, f"the daemon did not load the record of kind {row['kind']!r}"
        assert omit_new_fields(msgpack.decode(trace[data]), row["value"]) == row["value"]


def test_pods_containers_and_images_are_reported(start_on_fixture):
    fixture, cri = start_on_fixture("bridge")
    (stored_pod,) = get_values(fixture, "pod")
    (pod,) = cri.ListPodSandbox().items
    assert (pod.id, pod.created_at) == (stored_pod["id"], stored_pod["created_at"])
    statuses = {c.metadata.name: cri.wait_for_exit(c.id) for c in cri.ListContainers().containers}
    # Only the first of these exits is in state.db. The rest are in the keeper's records.
    assert {name: (status.exit_code, status.reason) for name, status in statuses.items()} == {
        "exited": (7, "Error"),
        "oom": (137, "OOMKilled"),
        "terminal": (137, "Error"),
        "failed": (128, "StartError"),
    }
    assert "/missing" in statuses["failed"].message
    for record in fixture["keeper_records"]:
        assert cri.get_container_status(record["id"]).finished_at == record["finished_at"]
    tags = sorted(tag for image in cri.ListImages().images for tag in image.repo_tags)
    assert tags == ["example.com/team/app:1", "example.com/team/volume:1"]
    # A layer is an array, so this checks the order of its fields.
    (usage,) = cri.ImageFsInfo().image_filesystems
    totals = {"used_bytes": usage.used_bytes.value, "inodes_used": usage.inodes_used.value}
    assert totals == fixture["image_filesystem"]


def test_every_field_of_a_keeper_record_reaches_a_declared_attribute():
    for fields in load_fixture("bridge")["keeper_records"]:
        for name in fields:
            record = ContainerProcessState(fields | {name: (marker := object())})
            values = [
                getattr(record, attribute) for attribute in ContainerProcessState.__annotations__
            ]
            assert marker in values, f"no attribute receives the stored field {name!r}"
