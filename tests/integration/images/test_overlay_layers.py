"""Random layers give the same tree as umoci, which applies them in sequence."""

import asyncio
import os
import random
import stat

import pytest

from testing.node import run_command
from tests.integration.images.fakes import (
    build_archive,
    build_directory,
    build_entry,
    build_hard_link,
    build_symlink,
)

SEEDS = range(int(os.environ.get("LAYER_SEED_COUNT", "3")))
SUBTREE_COUNT = 25


def generate_entries(rng, subtree, path_types):
    """Return random entries below `subtree`, and update `path_types` (path to type)."""
    entries = []
    modified_paths = set()

    def remove_subtree(path):
        for removed_path in [other for other in path_types if f"{other}/".startswith(f"{path}/")]:
            del path_types[removed_path]

    for _ in range(rng.randint(1, 4)):
        components = [subtree, *rng.choices("ab", k=rng.randint(1, 3))]
        path = "/".join(components)
        parents = ["/".join(components[:length]) for length in range(1, len(components))]
        has_modified_child = any(f"{other}/".startswith(f"{path}/") for other in modified_paths)
        if has_modified_child or any(path_types.get(other) == "file" for other in parents):
            continue
        files = sorted(
            other
            for other in path_types
            if path_types[other] == "file" and not other.startswith(path)
        )
        operation = rng.choice(
            ["file", "file", "directory", "whiteout", "opaque", "link", "via symlink"]
        )
        if operation == "whiteout" and path in path_types:
            entries.append(build_entry(f"{parents[-1]}/.wh.{components[-1]}"))
            remove_subtree(path)
        elif operation == "opaque" and path_types.get(path) == "directory":
            entries.append(build_entry(f"{path}/.wh..wh..opq"))
            remove_subtree(path)
            path_types[path] = "directory"
        elif operation == "directory":
            entries.append(
                build_directory(path, rng.choice([0o700, 0o751, 0o1777]), uid=rng.randrange(3))
            )
            path_types[path] = "directory"
        elif operation == "via symlink":
            entries.append(
                build_entry(f"{subtree}/link/{'/'.join(components[1:])}.f", rng.randbytes(4))
            )
            continue
        else:
            is_link = operation == "link" and files
            entries.append(
                build_hard_link(path, rng.choice(files))
                if is_link
                else build_entry(path, rng.randbytes(4))
            )
            remove_subtree(path)
            path_types[path] = "file"
        path_types.update(dict.fromkeys(parents, "directory"))
        modified_paths.add(path)
    return entries


def describe_tree(root):
    def describe_file(path, status):
        is_regular = stat.S_ISREG(status.st_mode)
        return oct(status.st_mode), status.st_uid, is_regular and path.read_bytes()

    return {
        str(path.relative_to(root)): describe_file(path, path.lstat()) for path in root.rglob("*")
    }


def unpack_with_umoci(directory, layers):
    image = f"{directory}/layout:v1"
    run_command("umoci", "init", "--layout", directory / "layout")
    run_command("umoci", "new", "--image", image)
    for layer in layers:
        (directory / "layer.tar").write_bytes(layer)
        run_command("umoci", "raw", "add-layer", "--image", image, directory / "layer.tar")
    run_command("umoci", "raw", "unpack", "--image", image, directory / "expected")
    return directory / "expected"


@pytest.mark.needs("umoci")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
async def test_random_layers_match_umoci(harness, fake_registry, tmp_path, seed):
    rng = random.Random(seed)
    subtrees = {f"c{index}": {} for index in range(SUBTREE_COUNT)}
    base = [
        entry
        for subtree in subtrees
        for entry in (
            build_directory(f"{subtree}/real", 0o711),
            build_symlink(f"{subtree}/link", "real"),
        )
    ]
    layers = [build_archive(*base)] + [
        build_archive(
            *(
                entry
                for subtree, path_types in subtrees.items()
                for entry in generate_entries(rng, subtree, path_types)
            )
        )
        for _ in range(5)
    ]
    expected = await asyncio.to_thread(unpack_with_umoci, tmp_path, layers)
    assert describe_tree(
        await harness.pull_and_mount(fake_registry.push_image("x", *layers))
    ) == describe_tree(expected)
