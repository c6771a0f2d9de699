"""Seeded differential tests: where containerd and CRI-O agree on an image, cri-shim agrees too.

The generator avoids the differences that docs/images.md lists: an implicit directory over a lower
layer's symlink, and a directory that one layer both deletes and creates.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from testing.images import ARCHITECTURE, build_busybox_layer, compute_digest
from testing.registry import MANIFEST_MEDIA_TYPE, OCI_MEDIA_TYPE_PREFIX
from testing.runtimes import Containerd, Crio, CriShim
from tests.integration.archive.tar_builder import (
    END_OF_ARCHIVE,
    GNU_MAGIC,
    USTAR_MAGIC,
    build_member,
    build_pax_header,
    pad_to_block,
)

pytestmark = [pytest.mark.slow, pytest.mark.needs("containerd", "crio", "pinns", "conmon")]

SEEDS = range(int(os.environ.get("PEER_SEED_COUNT", "3")))
SUBTREE_COUNT = 60
# Under the peers, find reports an error for each whiteout in a directory that no other layer has.
DESCRIBE_FILES = """
    exec 2> /dev/null
    find /tree -type d -exec stat -c '%n %f %u:%g' {} +
    find /tree ! -type d -exec stat -c '%n %f %u:%g %s %h %t:%T %N' {} +
    find /tree -type f -exec stat -c '%n %Y' {} +
    find /tree -type f -exec md5sum {} + | while read -r sum path; do echo "$path $sum"; done
"""
DESCRIBE_PROCESS = """
    echo "user $(id -u):$(id -g)"; echo "groups $(id -G)"; echo "directory $(pwd)"
    tr '\\0' '\\n' < /proc/$$/environ | grep '^[A-C]' | sort | sed 's/^/environment /'
"""
USER_DATABASES = build_member(
    "etc/passwd", data=b"root:x:0:0::/:/bin/sh\napp:x:7:8::/home/app:/bin/sh\n"
) + build_member("etc/group", data=b"root:x:0:\nstaff:x:8:\nextra:x:9:app\n")
CONFIG_VALUES = {
    "User": [None, "app:", ":9", "7:extra", "app:8:9", "+7", "007", "1234", "app:1234", ":"],
    "Env": [None, ["A=1", "A=2"], ["A=", "B==", "C=\udc80"], ["A=1", "A"], ["=1"], [None], ["B"]],
    "WorkingDir": [None, "/new/../other/", "//new//", "relative", "/../etc", "/a b"],
    "StopSignal": ["", "usr1", "015", "+9", "SIGRTMIN+3", "SIGCLD", "0", "99", "SIGUNKNOWN"],
    "Volumes": [{"": {}}, {"relative": None}, {"/a/": {}, "/a": {}}, {"[/a]": {}}, {"/../a": {}}],
    "Entrypoint": [[], [""]],
}
# Each is a list of layers, and each layer is a list of members.
UNUSUAL_LAYERS = {
    "opaque root": [
        [build_member("tree/old")],
        [build_member(".wh..wh..opq"), build_member("tree/new")],
    ],
    "directory over a symlink to a file": [
        [build_member("tree/file", data=b"data"), build_member("tree/link", b"2", link="file")],
        [build_member("tree/link/new")],
    ],
}


@pytest.fixture(scope="module")
def run_on_all(registry):
    """Return a function that runs a script in an image under cri-shim, containerd and CRI-O.

    Each result is the set of output lines, or the error of a runtime that rejects the image.
    """
    with ExitStack() as stack, ThreadPoolExecutor() as executor:
        clients = [
            stack.enter_context(runtime_type(registry.address, network="cni")).cri
            for runtime_type in (CriShim, Containerd, Crio)
        ]
        pods = [client.run_host_network_pod() for client in clients]

        def run_script(client, pod, image, script):
            try:
                client.pull_image(image)
                command = ["/bin/sh", "-c", script]
                return set(client.run_and_get_output(pod, command, image=image).splitlines())
            except (grpc.RpcError, RuntimeError) as error:
                return error

        yield lambda image, script: list(
            executor.map(lambda client, pod: run_script(client, pod, image, script), clients, pods)
        )


def push_image(registry, layers, config):
    """Push busybox and the uncompressed `layers` with `config`, and return the reference."""
    layers = [build_busybox_layer(), USER_DATABASES, *layers]
    rootfs = {"type": "layers", "diff_ids": list(map(compute_digest, layers))}
    document = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs, "config": config}
    data = json.dumps(document).encode()
    name = f"generated:{compute_digest(data)[-12:]}"
    manifest = {
        "config": registry.push_blob("generated", data, f"{OCI_MEDIA_TYPE_PREFIX}.config.v1+json"),
        "layers": [
            registry.push_blob("generated", layer, f"{OCI_MEDIA_TYPE_PREFIX}.layer.v1.tar")
            for layer in layers
        ],
    }
    registry.put_manifest(name, MANIFEST_MEDIA_TYPE, manifest)
    return f"{registry.address}/{name}"


def encode_member(rng, path, entry_type, data=b"", **fields):
    """Return a member for `path` with random attributes, path spelling and header format."""
    path = rng.choice(["", "./", "/", "../", "./../", "x/../", "//"]) + path
    fields |= {
        "mode": rng.choice([0, 0o644, 0o755, 0o4711, 0o2775, 0o1777, 0o100600, b" 750 "]),
        "uid": rng.choice([0, 7, 1 << 22, (1 << 32) + 3, b"7\0 text"]),
        "gid": rng.choice([0, 8, b""]),
        "mtime": rng.choice([0, 86_399, 1_700_000_000, -1, 1 << 40]),
        "magic": rng.choice([USTAR_MAGIC, GNU_MAGIC]),
        "is_checksum_signed": rng.random() < 0.3,
    }
    extension = b""
    match rng.choice(["plain", "V7", "prefix", "star", "GNU long", "PAX", "PAX twice", "global"]):
        case "V7" if entry_type != b"3":
            fields["magic"] = b""
        case "prefix" if path.isascii():  # Go drops any other prefix from a GNU header
            fields["prefix"], path = path.rsplit("/", 1)
        case "star":
            fields |= {"magic": USTAR_MAGIC, "trailer": b"tar\0"}
            fields["prefix"], path = path.rsplit("/", 1)
        case "GNU long":
            extension = build_member("", b"L", path.encode()) + build_pax_header({"path": "other"})
            path = "truncated"
        case "PAX":
            extension = build_pax_header({"path": path, "uid": 11, "gid": "", "mtime": "5.25"})
            path = "truncated"
        case "PAX twice":
            extension = build_pax_header({"uid": 12}) + build_pax_header({"gid": 13})
        case "global":
            extension = build_pax_header({"uid": 14}, b"g", f"global-{rng.getrandbits(64)}")
    return extension + build_member(path, entry_type, data, **fields)


def encode_sparse_file(rng, path):
    """Return a file with four bytes at offset 600, in a random PAX sparse format."""
    data = rng.randbytes(4)
    records = [("name", path), ("numblocks", 1), (rng.choice(["size", "realsize"]), 9000)]
    match rng.choice(["0.0", "0.1", "1.0"]):
        case "0.0":
            records += [("offset", 600), ("numbytes", 4)]
        case "0.1":
            records += [("map", "600,4")]
        case "1.0":
            records += [("major", 1), ("minor", 0)]
            data = pad_to_block(b"1\n600\n4\n") + data
    header = build_pax_header([(f"GNU.sparse.{key}", value) for key, value in records])
    return header + build_member("GNUSparseFile.0/file", data=data)


def generate_file(rng, path, file_paths):
    """Return members that create `path`. `file_paths` collects the targets for hard links."""
    members = []
    file_type = rng.choice(["file", "link", "symlink", "device", "directory", "sparse"])
    # The next member replaces this one. The peers give a replaced directory's mtime to
    # its replacement, or fail if that is a dangling symlink.
    if rng.random() < 0.15:
        replaced_types = [b"0", b"5", b"6"] if file_type == "directory" else [b"0", b"6"]
        # CRI-O rejects a repeated path unless it is spelled differently.
        members.append(build_member(f"../../{path}", rng.choice(replaced_types)))
    match file_type:
        case "link" if file_paths:
            target = rng.choice(["", "/", "./"]) + rng.choice(file_paths)
            members.append(encode_member(rng, path, b"1", link=target))
        case "symlink":
            target = rng.choice(["a", "/etc", "../../../../x", "b/"])
            members.append(encode_member(rng, path, b"2", link=target, size=7))
        case "device":
            members.append(encode_member(rng, path, b"3", device=(1, 300)))
        case "directory":
            members.append(encode_member(rng, path, b"5"))
            members.append(encode_member(rng, f"{path}/{rng.choice('xy')}", b"0"))
        case "sparse":
            members.append(encode_sparse_file(rng, path))
        case _:
            data = rng.randbytes(rng.choice([0, 5, 512]))
            members.append(encode_member(rng, path, rng.choice([b"0", b"\0"]), data))
            file_paths.append(path)
    return members


def generate_members(rng, subtree):
    """Return random members of one layer below `subtree`, which both peers accept."""
    members = []
    file_paths = []
    for parent in (subtree, f"{subtree}/directory"):
        if rng.random() < 0.7:
            members.append(encode_member(rng, parent, b"5", size=rng.choice([0, 512])))
        if rng.random() < 0.2:
            members.append(encode_member(rng, f"{parent}/.wh..wh..opq", b"0"))
        for name in rng.sample(["a", "b", "é"], rng.randrange(4)):
            path = f"{parent}/{name}"
            if rng.random() < 0.15:
                members.append(encode_member(rng, f"{parent}/.wh.{name}", rng.choice([b"0", b"5"])))
                continue
            members += generate_file(rng, path, file_paths)
    return members


def assert_agrees_with_peers(actual, containerd_lines, crio_lines):
    """Assert that `actual` equals the peers' lines, for each first word on which they agree."""
    assert isinstance(actual, set), str(actual)
    disputed_keys = {line.split()[0] for line in containerd_lines ^ crio_lines}
    differences = [
        f"{line} is {'unexpected' if line in actual else 'missing'}"
        for line in sorted(actual ^ containerd_lines)
        if line.split()[0] not in disputed_keys
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_layers_match_the_peers(registry, run_on_all, seed):
    rng = random.Random(seed)
    layers = [
        b"".join(
            member
            for index in range(SUBTREE_COUNT)
            for member in generate_members(rng, f"tree/{index}")
        )
        + trailer
        for trailer in rng.sample([b"", bytes(512), END_OF_ARCHIVE, END_OF_ARCHIVE + b"text"], 3)
    ]
    actual, *peer_results = run_on_all(push_image(registry, layers, {}), DESCRIBE_FILES)
    for result in peer_results:
        assert isinstance(result, set), str(result)
        assert len(result) > SUBTREE_COUNT
    assert_agrees_with_peers(actual, *peer_results)


@pytest.mark.parametrize("case", UNUSUAL_LAYERS)
def test_unusual_layers_match_the_peers(registry, run_on_all, case):
    layers = list(map(b"".join, UNUSUAL_LAYERS[case]))
    actual, *peer_results = run_on_all(push_image(registry, layers, {}), DESCRIBE_FILES)
    for result in peer_results:
        assert isinstance(result, set), str(result)
    assert_agrees_with_peers(actual, *peer_results)


@pytest.mark.parametrize(
    ("key", "value"),
    [(key, value) for key, values in CONFIG_VALUES.items() for value in values],
    ids=ascii,
)
def test_config_value_matches_the_peers(registry, run_on_all, key, value):
    rng = random.Random(f"{key} {value!a}")
    config = {rng.choice([key, key.lower(), key.upper()]): value}
    actual, *peer_results = run_on_all(push_image(registry, [], config), DESCRIBE_PROCESS)
    if errors := [result for result in peer_results if not isinstance(result, set)]:
        pytest.skip(f"a peer rejects {config!a}: {' '.join(str(errors[0]).split())[:200]}")
    assert_agrees_with_peers(actual, *peer_results)
