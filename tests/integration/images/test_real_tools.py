"""Images, archives and signatures created by buildah, umoci and skopeo, and a real registry."""

import base64
import gzip
import json
import os
import shutil
import stat
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from cri_shim.errors import ImageNotFound, InvalidRequest, PullFailed
from cri_shim.images.importer import import_archive
from testing.images import compute_digest
from testing.node import (
    create_temporary_directory,
    find_free_port,
    is_port_listening,
    require_executable,
    run_command,
    wait_until,
)
from testing.registry import MANIFEST_MEDIA_TYPE
from tests.integration.images.fakes import (
    NET_RAW_CAPABILITY,
    build_archive,
    build_entry,
    build_symlink,
)
from tests.integration.images.helpers import build_docker_archive

LONG_NAME = "long-" * 40


def populate_first_layer(root):
    for name in (
        "tmp",
        "bin",
        "dev",
        "gone/deep",
        "swap/old",
        f"{LONG_NAME}/{LONG_NAME}",
        "shared",
    ):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for name in ("bin/su", "bin/ping", "gone/deep/f", "swap/old/f", "café ☕", "becomes-directory"):
        (root / name).write_bytes(os.urandom(999))
    (root / LONG_NAME / LONG_NAME / "large").write_bytes(os.urandom(3 << 20) + bytes(2 << 20))
    os.chown(root / "bin/su", 3_000_000, 70_000)
    (root / "bin/su").chmod(0o6755)
    os.chown(root / "shared", 5, 6)
    (root / "shared").chmod(0o2775)
    (root / "shared/roots").touch()
    os.chown(root / "shared/roots", 0, 0)
    os.setxattr(root / "bin/ping", "security.capability", NET_RAW_CAPABILITY)
    os.setxattr(root / "bin", "user.note", b"\0\xff")
    os.link(root / "bin/ping", root / "bin/ping6")
    (root / "far").symlink_to(f"/{LONG_NAME}/{LONG_NAME}")
    os.lchown(root / "far", 9, 9)
    os.mknod(root / "dev/null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    os.mknod(root / "dev/disk", stat.S_IFBLK | 0o640, os.makedev(259, 300))
    os.mkfifo(root / "dev/pipe")
    os.utime(root / "bin/su", (1e9, 1e9))


def populate_second_layer(root):
    shutil.rmtree(root / "gone")
    shutil.rmtree(root / "swap")
    (root / "swap/new").mkdir(parents=True)
    (root / "becomes-directory").unlink()
    (root / "becomes-directory").mkdir()
    (root / "tmp/new").write_text("new")
    (root / "bin/su").chmod(0o700)


def build_with_umoci(directory):
    image = f"{directory}/layout:v1"
    run_command("umoci", "init", "--layout", directory / "layout")
    run_command("umoci", "new", "--image", image)
    for index, populate in enumerate((populate_first_layer, populate_second_layer)):
        run_command("umoci", "unpack", "--image", image, bundle := directory / f"bundle{index}")
        populate(bundle / "rootfs")
        run_command("umoci", "repack", "--image", image, bundle)
    (directory / "note").write_text("inserted without its parents")
    run_command("umoci", "insert", "--image", image, directory / "note", "/tmp/note")
    return image


def build_with_buildah(directory):
    buildah = [
        "buildah",
        "--root",
        directory / "root",
        "--runroot",
        directory / "run",
        "--storage-driver",
        "vfs",
    ]
    base = "scratch"
    for populate in (populate_first_layer, populate_second_layer):
        container = run_command(*buildah, "from", base).strip()
        populate(Path(run_command(*buildah, "mount", container).strip()))
        run_command(*buildah, "commit", "--quiet", container, base := populate.__name__)
    run_command(*buildah, "push", "--quiet", base, f"oci:{directory}/layout:v1")
    return f"{directory}/layout:v1"


def describe_tree(root):
    """Return the metadata, content digest and first hard link of each file below `root`."""
    contents = {}
    inodes = {}
    for path in sorted(root.rglob("*")):
        status = path.lstat()
        name = str(path.relative_to(root))
        attributes = os.listxattr(path, follow_symlinks=False)
        contents[name] = (
            *(status.st_mode, status.st_uid, status.st_gid, status.st_rdev, status.st_mtime_ns),
            {key: os.getxattr(path, key, follow_symlinks=False) for key in attributes},
            path.is_symlink() and os.readlink(path),
            stat.S_ISREG(status.st_mode) and compute_digest(path.read_bytes()),
            stat.S_ISREG(status.st_mode) and inodes.setdefault(status.st_ino, name),
        )
    return contents


@pytest.fixture(scope="module", params=[build_with_umoci, build_with_buildah])
def built_image(request, node):
    """An OCI layout's LAYOUT:TAG, and the tree that umoci unpacks it to."""
    image = request.param(directory := create_temporary_directory(request.param.__name__))
    run_command("umoci", "unpack", "--image", image, directory / "expected")
    tree = describe_tree(directory / "expected/rootfs")
    assert len(tree) > 15
    return image, tree


def run_skopeo(*arguments):
    return run_command("skopeo", "--insecure-policy", *arguments)


def create_signed_token(pem):
    """A token for the repository x, as docker-registry's token servers issue them."""

    def encode_segment(data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    certificate = x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.DER)
    header = {"typ": "JWT", "alg": "ES256", "x5c": [base64.b64encode(certificate).decode()]}
    access = [{"type": "repository", "name": "x", "actions": ["pull", "push"]}]
    claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 999, "access": access}
    text = f"{encode_segment(header)}.{encode_segment(claims)}"
    key = serialization.load_pem_private_key(pem, None)
    integers = utils.decode_dss_signature(key.sign(text.encode(), ec.ECDSA(hashes.SHA256())))
    return f"{text}.{encode_segment(b''.join(integer.to_bytes(32) for integer in integers))}"


@contextmanager
def run_token_registry(directory, server_tls, token_server):
    """docker-registry with TLS, and tokens for ann:secret."""
    pem = server_tls[1]
    port = find_free_port()
    login = "Basic " + base64.b64encode(b"ann:secret").decode()
    reply = json.dumps({"token": create_signed_token(pem.read_bytes())}).encode()
    token_server.fault_hook = lambda request: (
        request.send_reply(200, reply)
        if request.headers["Authorization"] == login
        else request.send_reply(401)
    )
    token_config = {
        "realm": token_server.url,
        "service": "test",
        "issuer": "test",
        "rootcertbundle": f"{directory}/crt",
    }
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": f"{directory}/store"}},
        "http": {"addr": f"127.0.0.1:{port}", "tls": {"certificate": str(pem), "key": str(pem)}},
        "auth": {"token": token_config},
    }
    (directory / "registry.yml").write_text(json.dumps(config))
    command = [require_executable("docker-registry"), "serve", directory / "registry.yml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_port_listening(port), "the registry")
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize("options", ["--format=v2s2", "--dest-compress-format=zstd:chunked"])
async def test_pulled_image_matches_umoci(
    harness, built_image, server_tls, start_fake_registry, tmp_path, options
):
    image, expected = built_image
    if "umoci" in image:  # skopeo hangs when it chunks an archive that lacks its last padding
        options = options.removesuffix(":chunked")
    with run_token_registry(
        tmp_path, server_tls, start_fake_registry(tls=server_tls[0])
    ) as address:
        name = f"{address}/x:v1"
        # From plain layers, since skopeo leaves those that are compressed as they are.
        run_skopeo("copy", "--dest-decompress", f"oci:{image}", f"dir:{tmp_path}/plain")
        access = "--dest-creds=ann:secret", "--dest-tls-verify=false"
        run_skopeo("copy", *access, options, f"dir:{tmp_path}/plain", f"docker://{name}")
        harness.write_hosts_toml(address, f'ca = "{server_tls[1]}"')
        assert "401" in str(await harness.assert_pull_fails(name))
        await harness.pull_image(name, auth={"username": "ann", "password": "secret"})
    assert describe_tree(await harness.mount_image(name)) == expected


@pytest.mark.parametrize("archive_type", ["oci-archive", "docker-archive"])
async def test_imported_archive_matches_umoci(harness, built_image, tmp_path, archive_type):
    image, expected = built_image
    run_skopeo("copy", f"oci:{image}", f"{archive_type}:{tmp_path}/saved:example.org/app:1")
    (tmp_path / "saved.gz").write_bytes(gzip.compress((tmp_path / "saved").read_bytes(), 1))
    for file in ("saved", "saved.gz"):
        [imported] = await import_archive(harness.images.puller, tmp_path / file)
        assert (await harness.get_image_status("example.org/app:1")).id == imported.id
    assert describe_tree(await harness.mount_image("example.org/app:1")) == expected


async def test_preloaded_layout_is_pinned_and_can_be_named(harness, built_image):
    (preload := harness.config.pull.preload_dir).mkdir()
    (preload / "a-note.txt").write_text("not an archive")
    (preload / "layout").symlink_to(built_image[0].removesuffix(":v1"))
    await harness.restart()
    [image] = await harness.wait_until(lambda: list(harness.images.image_store))
    assert (await harness.get_image_status(image.id)).pinned
    await import_archive(harness.images.puller, preload / "layout", name="app")
    assert (await harness.get_image_status(image.id)).repo_tags == ["docker.io/library/app:v1"]


async def test_symlink_loop_does_not_stop_preloading(harness):
    (preload := harness.config.pull.preload_dir).mkdir()
    (preload / "a").symlink_to("a")
    (preload / "b").write_bytes(build_docker_archive("l", build_entry("l")))
    with pytest.raises(InvalidRequest, match="Too many levels"):
        await import_archive(harness.images.puller, preload / "a")
    await harness.restart()
    await harness.wait_until(lambda: list(harness.images.image_store))


async def test_docker_archive_with_an_empty_index_is_imported(harness, tmp_path):
    index = build_entry("index.json", b'{"schemaVersion": 2, "manifests": null}')
    (tmp_path / "saved").write_bytes(build_docker_archive("l", build_entry("l"), index))
    [imported] = await import_archive(harness.images.puller, tmp_path / "saved")
    assert imported.names == ("docker.io/library/a:1",)


async def test_import_of_several_images_is_atomic(harness, tmp_path):
    layers = {name: build_archive(build_entry(name)) for name in ("one", "two")}

    def write_archive(second):
        manifest = [
            {"Config": "one.json", "Layers": ["one"], "RepoTags": ["a:1", "a:moved"]},
            {"Config": "two.json", "Layers": [second], "RepoTags": ["a:2", "a:moved"]},
        ]
        files = layers | {"manifest.json": json.dumps(manifest).encode()}
        for name, tar in layers.items():
            files[f"{name}.json"] = json.dumps(
                {"rootfs": {"diff_ids": [compute_digest(tar)]}}
            ).encode()
        (tmp_path / "saved").write_bytes(
            build_archive(*(build_entry(*file) for file in files.items()))
        )
        return tmp_path / "saved"

    with pytest.raises(ImageNotFound, match="lost is missing"):
        await import_archive(harness.images.puller, write_archive("lost"))
    await harness.wait_until(lambda: not harness.list_layer_directories())
    assert await harness.list_images() == []
    await import_archive(harness.images.puller, write_archive("two"))
    for _ in range(2):
        contents = [
            os.listdir(await harness.mount_image(name)) for name in ("a:1", "a:2", "a:moved")
        ]
        assert contents == [["one"], ["two"], ["two"]]
        assert (await harness.get_image_status("a:1")).repo_tags == ["docker.io/library/a:1"]
        await harness.restart()


BAD_IMPORTS = {
    "tar archive": b"text\n" * 999,
    "neither index.json nor manifest.json": build_archive(build_entry("file")),
    "diff ID mismatch": build_docker_archive(
        "l", build_entry("l", build_archive(build_entry("f")))
    ),
    "../../../../state.db is missing": build_docker_archive("../../../../state.db"),
    "l is missing": build_docker_archive("l", build_symlink("l", "../../../../state.db")),
    "not a regular file": build_docker_archive("l", build_entry("l", entry_type=b"6")),
}
IMPORT_ERROR_TYPES = {
    "neither index.json nor manifest.json": InvalidRequest,
    "../../../../state.db is missing": ImageNotFound,
    "l is missing": ImageNotFound,
}


@pytest.mark.parametrize("cause", BAD_IMPORTS)
async def test_invalid_archive_is_rejected(harness, tmp_path, cause):
    (tmp_path / "saved").write_bytes(BAD_IMPORTS[cause])
    with pytest.raises(
        IMPORT_ERROR_TYPES.get(cause, PullFailed),
        match=f"cannot import {tmp_path}/saved: .*{cause}",
    ):
        await import_archive(harness.images.puller, tmp_path / "saved")
    await harness.wait_until(lambda: not harness.list_layer_directories())
    assert await harness.list_images() == []


@pytest.mark.parametrize("bundle", ["--new-bundle-format=false", "--new-bundle-format=true"])
async def test_policy_requires_a_trusted_cosign_signature(
    harness, registry, tmp_path, monkeypatch, bundle
):
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    for key in ("trusted", "untrusted"):
        run_command("cosign", "generate-key-pair", "--output-key-prefix", tmp_path / key)
    public = tmp_path / "trusted.pub"
    public.write_bytes(b"\xef\xbb\xbf" + public.read_bytes().replace(b"\n", b"\r\n"))
    prefix = f"signed{os.urandom(4).hex()}"

    def push_signed_image(name, *keys):
        reference = registry.push_image(prefix + name, [build_archive(build_entry(prefix + name))])
        for key in keys:
            offline = "--use-signing-config=false", "--tlog-upload=false"
            run_command(
                "cosign", "sign", *offline, bundle, "--key", f"{tmp_path}/{key}.key", reference
            )
        return reference

    await harness.pull_image(unsigned := push_signed_image("/unsigned"))
    scope = f"{registry.address}/{prefix}"
    harness.apply_config(f'[pull.signature_keys]\n"{scope}" = ["{public}"]\n"{scope}/free" = []')
    for name in (
        push_signed_image("/good", "untrusted", "trusted"),
        push_signed_image("/free"),
        push_signed_image("-not"),
    ):
        await harness.pull_image(name)
    # The registry now offers the good image's signatures for another image.
    forged = registry.push_image_manifest(
        f"{prefix}/good:forged", [build_archive(build_entry("forged"))]
    )["digest"]
    tags = (
        registry.storage_directory
        / f"docker/registry/v2/repositories/{prefix}/good/_manifests/tags"
    )
    for tag in list(tags.glob("sha256-*")):
        shutil.copytree(tag, tags / (forged.replace(":", "-") + tag.suffix))
    for name, cause in {
        unsigned: "no signature",
        push_signed_image("/foreign", "untrusted"): "trusted key",
        f"{scope}/good:forged": "another image",
    }.items():
        error = await harness.assert_pull_fails(name)
        assert (error.code, str(error).partition(":")[0]) == (
            "UNKNOWN",
            "SignatureValidationFailed",
        )
        assert cause in str(error)


@pytest.mark.parametrize("bundle", ["true", "false"])
@pytest.mark.slow
async def test_unreadable_attachments_do_not_hide_a_signature(
    harness, registry, tmp_path, monkeypatch, bundle
):
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    run_command("cosign", "generate-key-pair", "--output-key-prefix", key := tmp_path / "key")
    harness.apply_config(f'pull.signature_keys."*" = ["{key}.pub"]')
    name = os.urandom(4).hex()
    image = registry.push_image_manifest(name, [build_archive(build_entry(name))])
    reference = f"{registry.address}/{name}"
    tag = f"{name}:{image['digest'].replace(':', '-')}"
    # A bill of materials is attested in the same form as a signature, and can be this large.
    large = registry.push_blob(
        name, bytes(9 << 20), "application/vnd.dev.sigstore.bundle.v0.3+json"
    )
    config = registry.push_blob(name, b"{}", "application/vnd.oci.image.config.v1+json")
    attachment = {"config": config, "layers": [large]}
    if bundle == "true":
        registry.push_index(
            tag, [registry.put_manifest(f"{name}:bill", MANIFEST_MEDIA_TYPE, attachment)]
        )
    else:
        registry.put_manifest(f"{tag}.sig", MANIFEST_MEDIA_TYPE, attachment)
    message = str(await harness.assert_pull_fails(reference))
    assert message.startswith("SignatureValidationFailed")
    assert "too large" in message
    options = f"--use-signing-config=false --tlog-upload=false --new-bundle-format={bundle}"
    run_command("cosign", "sign", *options.split(), "--key", f"{key}.key", reference)
    await harness.pull_image(reference)


KEYS = {
    "rsa": "RSA -pkeyopt rsa_keygen_bits:2048",
    "ed25519": "ED25519",
    "p384": "EC -pkeyopt ec_paramgen_curve:P-384",
    "p521": "EC -pkeyopt ec_paramgen_curve:P-521",
}


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["true", "false"])
@pytest.mark.parametrize("key_type", KEYS)
async def test_each_key_type_verifies(harness, registry, tmp_path, monkeypatch, key_type, bundle):
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    key = tmp_path / key_type
    run_command("openssl", "genpkey", "-algorithm", *KEYS[key_type].split(), "-out", key)
    run_command("cosign", "import-key-pair", "--key", key, "--output-key-prefix", key)
    harness.apply_config(f'pull.signature_keys."*" = ["{key}.pub"]')
    reference = registry.push_image(name := os.urandom(4).hex(), [build_archive(build_entry(name))])
    options = f"--use-signing-config=false --tlog-upload=false --new-bundle-format={bundle}"
    run_command("cosign", "sign", *options.split(), "--key", f"{key}.key", reference)
    await harness.pull_image(reference)
    run_command("openssl", "genpkey", "-algorithm", *KEYS[key_type].split(), "-out", key)
    run_command("openssl", "pkey", "-in", key, "-pubout", "-out", f"{key}.pub")
    assert "no signature is by a trusted key" in str(await harness.assert_pull_fails(reference))
